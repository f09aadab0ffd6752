"""The pass that splits weights and activations over the mp ranks."""

from typing import NamedTuple

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op, Shard, Value
from autostrategy.graph.analysis import dce
from autostrategy.graph.annotation import ANNOTATION
from autostrategy.graph.primitives.collectives import ALL_REDUCE, REDUCE_SCATTER

from . import choosing
from .packing import repack
from .propagation import Propagator
from .regions import Choices
from .requests import asked_axes
from .sums import merge_backward_sums, merge_forward_sums, shared_weights
from .unfusing import fused_values, unfuse

_TABLES = "mp_optimization.replace_with_c_embedding"
_CLASSES = "mp_optimization.replace_with_parallel_cross_entropy"
_OVERLAP = "mp_optimization.allreduce_matmul_grad_overlapping"
_PROMOTION = "fused_linear_promotion.enable"
_PINNED = "split_weights"
_SHARED = "shared_weights"


class _Attempt(NamedTuple):
    choices: Choices
    idle: dict[str, str]  # the fields without effect, and why
    uneven: dict[Op, Op]  # as `choose_pairs` gives it


@register_pass("tensor_parallel")
class TensorParallel(Pass):
    phase = "placement"
    sections = ("mp_optimization", "sp_optimization", "fused_linear_promotion", "mesh.mp", "mesh.sp")
    after = ("split_sequence", "spread_experts")
    provides = ("split_weights",)

    def enabled(self, mesh: Mesh) -> bool:
        return True  # with one mp rank there are still annotations and settings to answer for

    def apply(self, graph: Graph, context: Context) -> Graph:
        asked, mesh, fuses = asked_axes(graph, context), context.mesh, self.configs[1].enable
        if not fuses and not mesh.sp:
            context.no_effect("sp_optimization.enable", "mesh.sp is off")
        if mesh.mp == 1:
            for field in (*self._switched_on(), *["mesh.sp"] * mesh.sp):
                context.no_effect(field, "mesh.mp is 1")
            return _without_annotations(graph)
        choices = self._choose(_with_live_annotations(graph), context, asked)
        names = context.decide(_SHARED, lambda: {graph.names[weight] for weight in shared_weights(choices)})
        shared = [value for value, name in graph.names.items() if name in names]
        result = repack(Propagator(choices, shared, context, fuses or not mesh.sp).run(), context)
        if mesh.sp and not any(op.impl in (ALL_REDUCE, REDUCE_SCATTER) for op in result.ops):
            context.no_effect("mesh.sp", "no layer is split by rows")
        return result

    def _switched_on(self) -> list[str]:
        switches = {
            _TABLES: self.config.replace_with_c_embedding,
            _CLASSES: self.config.replace_with_parallel_cross_entropy,
            _OVERLAP: self.config.allreduce_matmul_grad_overlapping,
            _PROMOTION: self.configs[2].enable,
        }
        return [field for field, is_on in switches.items() if is_on]

    def _choose(self, graph: Graph, context: Context, asked: dict[Value | Op, int | None]) -> Choices:
        pinned: dict[str, Shard] | None = context.decisions.get(_PINNED)
        if pinned is not None:
            asked = asked | {value: pinned[name].dim if name in pinned else None for value, name in graph.names.items()}
        choices, idle, uneven = self._best_attempt(graph, context.mesh.mp, asked)
        splits = context.decide(_PINNED, lambda: {graph.names[w]: split for w, split in choices.weights.items()})
        choices.weights = {value: splits[name] for value, name in graph.names.items() if name in splits}
        merge_forward_sums(choices)
        merge_backward_sums(choices)
        if pinned is None:
            for field, reason in idle.items():
                context.no_effect(field, reason)
            for text in choosing.left_whole(choices, uneven):
                context.note(f"{context.where('mesh.mp')}: {text}")
            if not choices.linear and not choices.weights and not choices.shardings:
                context.no_effect(
                    "mesh.mp", "the model has no linear layer to split, so its ranks repeat the same work"
                )
        return choices

    def _best_attempt(self, graph: Graph, parts: int, asked: dict[Value | Op, int | None]) -> _Attempt:
        """A fused projection is taken apart only if that gets it split, and nothing else is lost."""
        first = self._attempt(graph, parts, asked)
        fused = fused_values(first.choices)
        while fused:
            apart, pieces = unfuse(first.choices, fused, self.name)
            attempt = self._attempt(_with_live_annotations(apart), parts, asked)
            made_by, chosen = attempt.choices.graph.producers, attempt.choices.shardings
            gained = [value for value in fused if any(made_by.get(piece) in chosen for piece in pieces[value])]
            if gained == fused:
                return attempt if attempt.choices.weights.keys() >= first.choices.weights.keys() else first
            fused = gained
        return first

    def _attempt(self, graph: Graph, parts: int, asked: dict[Value | Op, int | None]) -> _Attempt:
        choices, idle, on = Choices(graph, parts, asked), {}, self._switched_on()
        if _TABLES in on and not choosing.choose_tables(choices):
            idle[_TABLES] = f"the batch indexes no embedding table with rows that can be split {parts} ways"
        if _CLASSES in on and not choosing.choose_classes(choices) and "loss" in graph.outputs:
            idle[_CLASSES] = f"no cross entropy reads a linear layer with classes that can be split {parts} ways"
        uneven = choosing.choose_pairs(choices)
        if _PROMOTION in on and not choosing.promote_biases(choices):
            idle[_PROMOTION] = "no layer that is split by rows adds a bias"
        for subject, axis in asked.items():
            value = subject.args[0] if isinstance(subject, Op) else subject
            if axis is not None and value in graph.users:
                choosing.pull(choices, value, Shard(axis))
        return _Attempt(choices, idle, uneven)


def _without_annotations(graph: Graph) -> Graph:
    ops = tuple(op for op in graph.ops if op.impl is not ANNOTATION)
    return graph if len(ops) == len(graph.ops) else graph.replace(ops=ops)


def _with_live_annotations(graph: Graph) -> Graph:
    """Without what only an annotation reads: a weight must not be split for an op that will never run."""
    live = dce(_without_annotations(graph))
    ops, read = set(live.ops), {*live.users, *(output.value for output in live.outputs.values())}
    return graph.replace(
        ops=tuple(op for op in graph.ops if op in ops or (op.impl is ANNOTATION and op.args[0] in read))
    )
