"""Gathering keys and values again for backward, so that no rank keeps those of the whole sequence for every layer."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op, Value
from autostrategy.graph.analysis import flops
from autostrategy.graph.ir import map_args
from autostrategy.graph.primitives.context import JOIN


@register_pass("regather_keys")
class RegatherKeys(Pass):
    phase = "memory"
    requires = ("gradients",)
    after = ("recomputation",)

    def enabled(self, mesh: Mesh) -> bool:
        return mesh.cp > 1

    def apply(self, graph: Graph, context: Context) -> Graph:
        makers: dict[Value, Op] = {}
        for op in (op for op in graph.ops if op.role == "forward"):
            restates = op.inputs and all(value in makers for value in op.inputs) and not (op.effect or flops(op))
            if restates or (op.impl is JOIN and op.attrs.get("again")):
                makers.update(dict.fromkeys(op.results, op))
        if not graph.training or not makers:
            return graph
        rewriter, copies = context.rewriter(graph), dict[Value, Value]()

        def again(value: Value, stage: int) -> Value:
            if value not in makers or makers[value].stage != stage:
                return value
            if value not in copies:
                op = makers[value]
                copy = op.reading(lambda each: again(each, stage))
                copies.update(
                    zip(op.results, rewriter.keep(copy, outs=map_args(op.outs, Value.like), role="backward").results)
                )
            return copies[value]

        for op in rewriter:
            is_reader = op.role != "forward" and not makers.keys().isdisjoint(op.inputs)
            rewriter.keep(op.reading(lambda value, op=op: again(value, op.stage)) if is_reader else op)  # type: ignore[misc]
        return rewriter.finish()
