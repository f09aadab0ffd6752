"""Fewer and larger all-reduces, started while backward goes on."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph


@register_pass("dp_optimization")
class DataParallelOptimization(Pass):
    phase = "placement"
    sections = ("dp_optimization",)
    aliases = ("fuse_all_reduce",)
    provides = ("bucket_size",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        if context.mesh[context.mesh.copies] == 1:
            context.no_effect("dp_optimization.enable", "there is one data-parallel rank")
            return graph
        numel = max(int(self.config.fuse_grad_size_in_MB * 2**20) // 4, 1)
        if not self.config.fuse_all_reduce_ops:
            numel = 1
            if self.config.fuse_grad_size_in_MB != type(self.config)().fuse_grad_size_in_MB:
                context.no_effect("dp_optimization.fuse_grad_size_in_MB", "dp_optimization.fuse_all_reduce_ops is off")
        return graph.with_storage(bucket_numel=numel, overlap=self.config.overlap_comm_cacl)
