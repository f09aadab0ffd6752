"""The pass: find the segments, run them again in backward, and keep their inputs as the strategy asks."""

from typing import Any

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op
from autostrategy.graph.annotation import RECOMPUTE
from autostrategy.strategy.memory import ActivationCheckpointingConfig

from .boundaries import Clock, bracketed
from .exemptions import kept_ops, recomputed
from .replay import Replay
from .saved_inputs import SavedInputPolicy, Stash, find_checkpoints
from .segments import find_segments

_OPTIONS = "activation_checkpointing"
_SECTIONS = ("recompute", _OPTIONS)


def _is_on(configs: tuple[Any, ...]) -> bool:
    recompute, options = configs
    return recompute.enable or options.to_dict() != ActivationCheckpointingConfig().to_dict()


@register_pass("recompute")
class Recompute(Pass):
    phase = "memory"
    sections = _SECTIONS
    requires = ("gradients",)
    provides = ("recomputation",)

    def enabled(self, mesh: Mesh) -> bool:
        return _is_on(self.configs)

    def apply(self, graph: Graph, context: Context) -> Graph:
        if not graph.training:
            return graph
        config, options = self.configs
        found = find_segments(graph, context, config.checkpoints, options.number_checkpoints)
        segments = recomputed(graph, found, config, context)
        replay = Replay(context.rewriter(graph), segments, kept_ops(graph, found, config, context))
        if replay.is_idle:
            context.note(f"recompute has no effect: {self._why_idle(graph, found, segments)}")
        graph = replay.graph
        checkpoints = find_checkpoints(graph, replay.segments)
        if options.synchronize_checkpoint_boundary and context.device == "cpu":
            context.no_effect(
                f"{_OPTIONS}.synchronize_checkpoint_boundary", "on a CPU each op ends before the next starts"
            )
        if options.profile or (options.synchronize_checkpoint_boundary and context.device != "cpu"):
            clock = context.decide("recompute clock", Clock) if options.profile else None
            graph = bracketed(context.rewriter(graph), replay.segments, clock)
        policy = self._policy(context)
        if policy == SavedInputPolicy():
            return graph
        rewriter = context.rewriter(graph)
        if not Stash(rewriter, checkpoints, policy).sliced and policy.parts > 1:
            context.no_effect(f"{_OPTIONS}.partition_activations", "no checkpoint is whole on every mp rank")
        return rewriter.finish()

    def _policy(self, context: Context) -> SavedInputPolicy:
        options = self.configs[1]
        if options.partition_activations and context.mesh.mp == 1:
            context.no_effect(f"{_OPTIONS}.partition_activations", "mesh.mp is 1, so no rank shares a checkpoint")
        if options.cpu_checkpointing and context.device == "cpu":
            context.no_effect(f"{_OPTIONS}.cpu_checkpointing", "on a CPU the checkpoints are in host memory already")
        return SavedInputPolicy(
            context.mesh.mp if options.partition_activations else 1,
            options.cpu_checkpointing and context.device != "cpu",
            options.contiguous_memory_optimization,
        )

    def _why_idle(self, graph: Graph, found: list[list[Op]], segments: dict[Op, int]) -> str:
        if not found:
            return "the model has no repeated blocks; set activation_checkpointing.number_checkpoints"
        if self.config.sr >= graph.schedule.virtual:
            return f"recompute.sr exempts {self.config.sr} of each rank's chunks, which has {graph.schedule.virtual}"
        if not segments:
            return "every segment is exempt"
        return "backward reads nothing of the segments but what they keep anyway; make them longer"


@register_pass("unused_recompute_marks")
class UnusedMarks(Pass):
    phase = "memory"
    sections = _SECTIONS

    def enabled(self, mesh: Mesh) -> bool:
        return not _is_on(self.configs)

    def apply(self, graph: Graph, context: Context) -> Graph:
        if graph.training and any(RECOMPUTE in op.marks for op in graph.ops):
            context.note("auto.recompute in the model has no effect, as recompute.enable is off")
        return graph
