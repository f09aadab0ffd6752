"""Rough time and memory for thousands of layouts, from one compiled graph of each tensor-parallel shape.

They only say which layouts are worth compiling. Whatever is reported comes from a layout's own plan.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from operator import sub
from typing import Any, NamedTuple

from autostrategy.compiler.pass_manager import Context, Pass
from autostrategy.compiler.plan import Plan
from autostrategy.cost.estimator import Estimator
from autostrategy.cost.model import CostModel, sent_by
from autostrategy.cost.timing import Meter
from autostrategy.graph import Graph, Mesh, Op, annotation, blocks
from autostrategy.graph.analysis import from_batch
from autostrategy.graph.ir import REPLAYED
from autostrategy.graph.mesh import EXPERT, EXPERT_REPLICA, EXPERT_SHARD, REPLICA, SHARD
from autostrategy.graph.storage import with_shards
from autostrategy.planner.space import Layout

_BUCKETS, _LARGEST_BUCKET = 32, 1 << 28  # about what sharding makes
_UNHIDDEN = 0.1  # the least share of overlapped traffic that still shows


class WithoutAnnotations(Pass):
    """They name ranks of the whole mesh, which an analytic estimate does not have."""

    phase = "batch"

    def apply(self, graph: Graph, context: Context) -> Graph:
        def unmarked(item: Any) -> Any:
            marks = {key: value for key, value in item.marks.items() if key not in (annotation.SHARD, annotation.MESH)}
            return item if len(marks) == len(item.marks) else replace(item, marks=marks)

        ops = tuple(unmarked(op) for op in graph.ops if op.impl is not annotation.ANNOTATION)
        return graph.replace(ops=ops, variables={name: unmarked(each) for name, each in graph.variables.items()})


class Line(NamedTuple):
    """A layout's figures without recompute, and what each recomputed segment of a chunk changes."""

    seconds: float
    nbytes: float
    more_seconds: float
    fewer_bytes: float
    replay_bytes: float
    most_saved: float
    segments: int  # in a chunk

    def at(self, redone: int) -> tuple[float, float]:
        saved = min(redone * self.fewer_bytes - self.replay_bytes, self.most_saved)
        return self.seconds + redone * self.more_seconds, self.nbytes - max(saved, 0)


class _State(NamedTuple):
    """The bytes of some weights on one unsharded stage."""

    params: float
    grads: float
    optimizer: float


def _is_exchange(op: Op) -> bool:
    return op.mesh_axis == EXPERT and bool(op.primitive and op.primitive.pairwise)


class AnalyticEstimate:
    def __init__(self, plan: Plan, mesh: Mesh, samples: int, cost_model: CostModel) -> None:
        """`plan` is of `samples` on one unsharded stage, and recomputes if the search may."""
        graph, self._cost_model, self._ep = (plan.priced if mesh.ep > 1 else plan).graph, cost_model, mesh.ep
        meter, active = Meter(cost_model, graph, mesh), from_batch(graph)
        varying = frozenset(active - {value for op in graph.ops if op.role == "weight" for value in op.results})
        self._fixed: dict[str, float] = defaultdict(float)
        self._per_sample: dict[str, float] = defaultdict(float)
        self._exchanged = sum(sent_by(op, graph, mesh) for op in graph.ops if _is_exchange(op)) / samples
        # What depends on the dp and ep sizes is priced for each layout.
        for op in (op for op in graph.ops if not _is_exchange(op) and not (op.bucket and op.mesh_axis == mesh.copies)):
            part = "replay" if REPLAYED in op.marks else op.role
            whole, fixed = sum(meter(op)), sum(meter(op, varying))
            self._fixed[part] += fixed
            self._per_sample[part] += (whole - fixed) / samples
        self.segments = 1 + max((int(op.marks[REPLAYED]) for op in graph.ops if REPLAYED in op.marks), default=-1)
        read = {v for op in graph.ops if op.role != "forward" and REPLAYED not in op.marks for v in op.inputs}
        dropped = (
            v
            for op in graph.ops
            if REPLAYED in op.marks and not (op.primitive and op.primitive.view)
            for v in op.results
        )
        self._dropped = sum(value.nbytes for value in dropped if value in read) / samples
        figures = (estimator := Estimator([plan], mesh)).figures(0)
        self._experts = _State(*estimator.state_bytes(bucket for bucket in graph.buckets if bucket.has_experts))
        self._others = _State(
            *map(sub, (figures.param_bytes, figures.grad_bytes, figures.optimizer_bytes), self._experts)
        )
        self._kept = figures.activation_bytes / samples
        self._largest = max((v.value.nbytes for v in graph.variables.values() if v.is_weight), default=0)
        persistent = figures.param_bytes + figures.grad_bytes + figures.optimizer_bytes
        passing = (
            figures.peak_bytes - persistent - figures.activation_bytes - self._dropped * samples / (self.segments or 1)
        )
        self._passing_fixed = min(max(passing, 0), self._largest)
        self._passing = max(passing - self._passing_fixed, 0) / samples
        widths = blocks.crossing(graph, blocks.forward_ops(graph))
        self._boundary = min(filter(None, widths[len(widths) // 4 : -len(widths) // 4]), default=0) / samples

    def line(self, layout: Layout, share: int) -> Line:
        count = min(layout.micro_batches, share)
        size, pp = ceil(share / count), layout.mesh.pp
        part = {name: (fixed + size * self._per_sample[name]) / pp for name, fixed in self._fixed.items()}
        part["forward"] += self._exchanging(layout.mesh, size) / pp
        micro = sum(part.get(role, 0) for role in ("forward", "backward", "weight"))
        rounds = count + (pp - 1) / layout.virtual
        filled = 2 * part.get("weight", 0) * (pp - 1) / layout.virtual if layout.mode.startswith("ZB") else 0
        seconds = rounds * micro - filled * min(count / pp, 1) + part["update"] / layout.degree
        if count < pp:  # interleaving cannot fill a pipeline that has too few micro-batches
            seconds = max(seconds, pp * (micro - part.get("weight", 0)))
        seconds += self._traffic(layout, count, size, micro) + self._offload(layout, count)
        held = size * _in_flight(layout, count) / pp
        nbytes = (
            self._resident(layout) + held * (self._kept + self._dropped) + self._passing_fixed + size * self._passing
        )
        segments = ceil(self.segments / layout.chunks)
        each = 1 / (segments or 1)
        replay = size * self._dropped / (self.segments or 1)
        more = rounds * part.get("replay", 0) * each
        dropped = held * self._dropped
        # A lone micro-batch replays a segment once the later ones are done with, and so in their room.
        return Line(seconds, nbytes, more, dropped * each, replay * (pp > 1), dropped - replay, segments)

    def _exchanging(self, mesh: Mesh, size: int) -> float:
        """The seconds in which a micro-batch's tokens travel to their experts and back, on all stages."""
        share = (1 - 1 / mesh.ep) / (1 - 1 / self._ep) if mesh.ep > 1 else 0
        return self._cost_model.sending(size * self._exchanged * share, mesh.line(0, EXPERT), pairwise=True)

    def _states(self, layout: Layout) -> list[tuple[_State, Sequence[int], Sequence[int]]]:
        """That of a stage's experts and of its other weights, with the ranks that shard each and replicate it."""
        mesh = with_shards(layout.mesh, layout.degree)
        kinds = (self._others, 1, SHARD, REPLICA), (self._experts, self._ep / mesh.ep, EXPERT_SHARD, EXPERT_REPLICA)
        return [
            (_State(*(nbytes * times / mesh.pp for nbytes in state)), mesh.line(0, shard), mesh.line(0, replica))
            for state, times, shard, replica in kinds
            if state.params
        ]

    def _traffic(self, layout: Layout, count: int, size: int, micro: float) -> float:
        cost_model, mesh, scatter, gather, once = self._cost_model, layout.mesh, 0.0, 0.0, 0.0
        for state, shard, replica in self._states(layout):
            scatter += cost_model.sending(state.grads * (1 - 1 / len(shard)), shard)
            gather += cost_model.sending(state.params * (1 - 1 / len(shard)), shard)
            once += cost_model.sending(2 * state.grads / len(shard) * (1 - 1 / len(replica)), replica)
        once += scatter * (layout.stage == 1)
        each = scatter * (layout.stage > 1) + 2 * gather * (layout.stage == 3)
        if cost_model.overlaps:
            shows = max(_UNHIDDEN, cost_model.cluster.interference)
            each = max(each - micro, shows * each)
            once = max(once - micro / 2, shows * once)
        sending = cost_model.sending(size * self._boundary, mesh.line(0, "pp")[:: max(mesh.pp - 1, 1)])
        sends = 2 * (mesh.pp - 1) + (0 if cost_model.overlaps else 2 * count * layout.virtual)
        return count * each + once + gather * (layout.stage in (1, 2)) + sends * sending

    def _offload(self, layout: Layout, count: int) -> float:
        seconds = 0.0
        for state, shard, _ in self._states(layout) if layout.is_offloaded else ():
            optimizer = 2 * state.optimizer + (count + 2) * state.grads * (layout.stage > 1)
            moved = (optimizer, layout.optimizer_in), ((2 * count + 2) * state.params, layout.params_in)
            seconds += sum(self._cost_model.offloading(n / len(shard), to == "nvme") for n, to in moved if to != "none")
        return seconds

    def _resident(self, layout: Layout) -> float:
        stage, stays, weights_stay = layout.stage, layout.optimizer_in == "none", layout.params_in == "none"
        states, nbytes = self._states(layout), 0.0
        for state, shard, _ in states:
            nbytes += state.params * (weights_stay / len(shard) if stage == 3 else 1)
            nbytes += state.grads * (stays / len(shard) if stage > 1 else 1) + state.optimizer * stays / len(shard)
        bucket = max(self._largest, min(sum(state.params for state, *_ in states) / _BUCKETS, _LARGEST_BUCKET))
        return nbytes + bucket * max(stage - 1, 0) * (1 + self._cost_model.overlaps)


def _in_flight(layout: Layout, count: int) -> float:
    """The micro-batches whose activations the first stage holds."""
    pp = layout.mesh.pp
    most = {"FThenB": count, "Eager1F1B": 2 * pp - 1}.get(
        layout.mode, pp + (pp - 1) / layout.virtual * (layout.virtual > 1)
    )
    return min(most, count)
