"""What the search must know of a model: the sizes that it takes, and what would change its result."""

from dataclasses import replace

from autostrategy.backend.capture.ladder import View
from autostrategy.compiler.request import Request
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.blocks import repeated_blocks
from autostrategy.planner.analytic import WithoutAnnotations
from autostrategy.planner.candidates import Problem
from autostrategy.planner.space import Model, divisors
from autostrategy.strategy import Strategy

_PER_DP_RANK = ("dataset.num_shards", "gradient_scale", "split_data")


class ModelSummary:
    def __init__(self, problem: Problem, given: Strategy, world_size: int) -> None:
        self._problem, self._whole = problem, Request("train", problem.specs)
        self.unannotated = replace(problem, passes=(*problem.passes, WithoutAnnotations()))
        self.failures: dict[int, ModelError] = {}  # by the size of a micro-batch
        self.notes: list[str] = []
        # One sample hides what mixes samples, so it is the last resort.
        sizes = sorted(divisors(self._whole.samples), key=lambda size: size == 1)
        size, graph = next(((size, graph) for size in sizes if (graph := self.traced(size))), (0, None))
        if graph is None:
            raise self.failures[self._whole.samples]
        self.request, self.ops = self._whole.sized(size), len(graph.ops)  # a small batch to estimate with
        largest = max(graph.names, key=lambda value: value.numel, default=None)
        self.has_vocabulary = any(op.kind == "embedding" and largest in op.inputs for op in graph.ops)
        self.model = self._constrained(
            Model(self._whole.samples, len(repeated_blocks(graph))), graph, given, world_size
        )

    def traced(self, size: int) -> Graph | None:
        """None for a size that a static program does not take."""
        key, traces = ("train", self._whole.sized(size).specs, View.OWN), self._problem.traces
        if key not in traces and size not in self.failures:
            try:
                traces[key] = self._problem.model.trace(*key[:2])
            except ModelError as error:
                self.failures[size] = error
        return traces.get(key)

    def _needs_all_at_once(self, given: Strategy) -> bool:
        """Whether micro-batches would run more than once."""
        merged = {"gradient_merge": {"enable": True, "k_steps": 2}, "whole_batch_loss": given.whole_batch_loss}
        compiler, samples = self.unannotated.compiler(Strategy(merged), 1, []), 2 * self.request.samples
        request, _ = compiler.request("train", self.request.sized(samples).specs, [samples])
        return request.split is None or compiler.plan(request).passes > 1

    def _constrained(self, model: Model, graph: Graph, given: Strategy, world_size: int) -> Model:
        mesh = given.mesh
        dp = mesh.dp or max(world_size // (mesh.mp * (mesh.pp or given.pipeline.pp_degree)), 1)
        if self._needs_all_at_once(given):
            model = replace(model, splits=False)
            self.notes.append("the model relates the samples of a batch, so the planner adds no micro-batches")
        if any("batch_norm" in op.kind and not op.attrs.get("use_global_stats") for op in graph.ops):
            model = replace(model, dp=model.dp if given.sync_batch_norm else frozenset([1, dp]), splits=False)
            self.notes.append("batch norm takes the statistics of a micro-batch, so the planner adds no micro-batches")
        for field in filter(given.changed().__contains__, _PER_DP_RANK):
            model = replace(model, dp=frozenset([dp]))
            self.notes.append(f"{given.where(field)}: the result depends on the dp size, so the planner keeps it")
        return model
