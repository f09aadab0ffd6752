"""Summing an input gradient over the mp ranks while the weight gradient is computed."""

from itertools import accumulate

from autostrategy.compiler.overlap import start_early
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op, Value
from autostrategy.graph.primitives.collectives import ALL_REDUCE, REDUCE_SCATTER


@register_pass("overlap_input_gradients")
class OverlapInputGradients(Pass):
    phase = "fuse"
    sections = ("mp_optimization.allreduce_matmul_grad_overlapping",)

    def enabled(self, mesh: Mesh) -> bool:
        return self.config and mesh.mp > 1

    def apply(self, graph: Graph, context: Context) -> Graph:
        if not graph.training:
            return graph
        if graph.schedule.splits:
            return self._idle(graph, context, "this pipeline schedule computes weight gradients at another time")
        sums = _sums_behind_weight_gradients(graph)
        if not sums:
            return self._idle(graph, context, "no weight gradient lies between an input gradient and its sum")
        after = {op: [sums[value] for value in op.results if value in sums] for op in graph.ops}
        return start_early(context.rewriter(graph), after)

    def _idle(self, graph: Graph, context: Context, reason: str) -> Graph:
        context.no_effect(self.sections[0], reason)
        return graph


def _sums_behind_weight_gradients(graph: Graph) -> dict[Value, Op]:
    """The sums that can start earlier, by their operand."""
    so_far = dict(zip(graph.ops, accumulate(op.role == "weight" for op in graph.ops)))
    found = {}
    for op in graph.ops:
        source = (
            graph.producers.get(op.args[0])
            if op.impl in (ALL_REDUCE, REDUCE_SCATTER) and op.role == "backward"
            else None
        )
        if source and (source.role, source.stage) == (op.role, op.stage) and so_far[source] < so_far[op]:
            found[op.args[0]] = op
    return found
