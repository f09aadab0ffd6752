"""Seeding the model's own random ops. The pass manager seeds those that later passes add."""

from autostrategy.compiler.pass_manager import SEEDS, Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh
from autostrategy.graph.seeds import seeded


@register_pass("seed_random_ops")
class SeedRandomOps(Pass):
    phase = "batch"
    after = ("weighted_loss",)
    provides = (SEEDS,)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        return seeded(graph)
