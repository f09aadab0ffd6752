"""Summing an input gradient over the mp ranks while the weight gradient is computed."""

from itertools import accumulate
from typing import Any

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value

from .collectives import SUMS

_THREAD = "input gradients"


def _starting(primitive: Primitive) -> Primitive:
    def run(ctx: Any, op: Op, term: Any) -> Any:
        axes = ctx.axes
        return axes.world.thread(_THREAD).submit(lambda: SUMS[primitive](axes.group("mp", _THREAD), op, term))

    return Primitive(f"start_{primitive.kind}", run, sent=primitive.sent, background=True)


_STARTS = {primitive: _starting(primitive) for primitive in SUMS}
_WAIT = Primitive("wait", lambda ctx, op, started: started.result(), view=True)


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
        rewriter = context.rewriter(graph)
        started: dict[Op, Value] = {}
        for op in rewriter:
            if op in started:
                rewriter.emit(_WAIT, [started[op]], op.outs)
            else:
                rewriter.keep(op)
            for later in (sums[value] for value in op.results if value in sums):
                started[later] = rewriter.emit(
                    _STARTS[later.impl], later.args, [later.result.like()], **later.attrs
                ).result
        return rewriter.finish()

    def _idle(self, graph: Graph, context: Context, reason: str) -> Graph:
        context.no_effect(self.sections[0], reason)
        return graph


def _sums_behind_weight_gradients(graph: Graph) -> dict[Value, Op]:
    """The sums that can start earlier, by their operand."""
    so_far = dict(zip(graph.ops, accumulate(op.role == "weight" for op in graph.ops)))
    found = {}
    for op in graph.ops:
        source = graph.producers.get(op.args[0]) if op.impl in SUMS and op.role == "backward" else None
        if source and (source.role, source.stage) == (op.role, op.stage) and so_far[source] < so_far[op]:
            found[op.args[0]] = op
    return found
