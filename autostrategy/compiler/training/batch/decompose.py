"""The pass that writes composite ops out."""

from typing import Any

from autostrategy.compiler.batch.spelling import decomposed
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh


@register_pass("spell_out")
class Decompose(Pass):
    phase = "batch"
    provides = ("plain_ops",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        return decomposed(graph, context.running)

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        return self.apply(graph, context)
