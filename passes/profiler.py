"""The profiler's settings. The runtime does the counting, so the graph stays as it is."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph


@register_pass("profiler")
class Profile(Pass):
    phase = "schedule"
    sections = ("profiler",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        if not (graph.storage.shard_params or graph.storage.staging or self.config.trace_path):
            reason = "nothing is gathered or swapped; set profiler.trace_path for a trace of the schedule"
            context.no_effect("profiler.enable", reason)
        return graph
