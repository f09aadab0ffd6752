"""Master weights for a model whose own weights are float16 or bfloat16."""

from autostrategy.backend.state.multi_precision import asks_for_masters
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh
from autostrategy.graph.dtypes import LOW_PRECISION


@register_pass("master_weights")
class MasterWeights(Pass):
    phase = "numerics"
    provides = ("master_weights",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        has_low = any(v.is_weight and v.value.dtype in LOW_PRECISION for v in graph.variables.values())
        if has_low and context.optimizer and any(asks_for_masters(each.user) for each in context.optimizer.members):
            return graph.with_storage(masters=True)
        return graph
