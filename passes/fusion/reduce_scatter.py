"""Paddle's name for something that tensor parallelism does here without a fusion."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh


@register_pass("fuse_allreduce_split_to_reducescatter_pass")
class FuseAllReduceSplit(Pass):
    phase = "fuse"

    def enabled(self, mesh: Mesh) -> bool:
        return False  # fused_passes_list decides

    def apply(self, graph: Graph, context: Context) -> Graph:
        context.note(
            f"{context.where('fused_passes.fused_passes_list')}: {self.name} has no effect: "
            "with mesh.sp, sp_optimization.enable puts a reduce-scatter in place of an all-reduce and a split"
        )
        return graph
