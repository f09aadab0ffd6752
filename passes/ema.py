"""A moving average of the weights. The runtime keeps it among the optimizer's moments."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, name_patterns
from autostrategy.graph.storage import Averaging


@register_pass("ema")
class MovingAverage(Pass):
    phase = "placement"
    sections = ("ema",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        keys = context.model.keys if context.model else {name: name for name in graph.variables}
        excluded = name_patterns.select(self.config.exclude, keys, context.where("ema.exclude"), "key of state_dict()")
        averaging = Averaging(self.config.decay, self.config.decay_type, frozenset(keys[key] for key in excluded))
        return graph.with_storage(averaging=averaging)
