"""What the search must know of a model: the sizes that it takes, and what would change its result."""

import math
from dataclasses import replace

from autostrategy.backend.capture.ladder import View
from autostrategy.compiler.request import Request
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.blocks import repeated_blocks
from autostrategy.graph.experts import find_experts
from autostrategy.graph.experts.mixtures import ROUTERS
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.primitives.experts import CHOSEN
from autostrategy.graph.primitives.python import EAGER_REGION
from autostrategy.planner.analytic import WithoutAnnotations
from autostrategy.planner.candidates import Problem
from autostrategy.planner.space import Model, divisors
from autostrategy.strategy import Strategy

_MOST_EXPERT_OPS = 2500  # in a rank's forward pass
_PER_DP_RANK = ("dataset.num_shards", "gradient_scale", "split_data")


class ModelSummary:
    def __init__(self, problem: Problem, given: Strategy, world_size: int) -> None:
        self._problem, self._whole = problem, Request("train", problem.specs)
        self.unannotated = replace(problem, passes=(*problem.passes, WithoutAnnotations()))
        self.failures: dict[int, ModelError] = {}  # by the size of a micro-batch
        self.notes: list[str] = []
        # Stacked experts are traced once for all only where they are spread, so such a model is first traced that way.
        may_spread = world_size > 1 and (given.mesh.ep > 1 or "mesh.ep" not in given.assigned())
        is_spread = may_spread and any(len(weight.shape) == 3 for weight in problem.model.weights.values())
        # One sample hides what mixes samples, so it is the last resort.
        sizes = sorted(divisors(self._whole.samples), key=lambda size: size == 1)
        size, graph = next(((size, graph) for size in sizes if (graph := self.traced(size, is_spread))), (0, None))
        if graph is None:
            raise self.failures[self._whole.samples]
        self.request, self.ops = self._whole.sized(size), len(graph.ops)  # a small batch to estimate with
        may_route = any(op.kind in ROUTERS or op.impl is EAGER_REGION or op.impl is CHOSEN for op in graph.ops)
        spread = self.traced(size, is_spread=True) if may_spread and may_route else None
        experts = _expert_sizes(spread, world_size) if spread and given.mesh.ep == 1 else (given.mesh.ep,)
        self.ops += _expert_ops(spread) // experts[0] if spread and experts[0] > 1 else 0  # the graph has one for all
        largest = max(graph.names, key=lambda value: value.numel, default=None)
        self.has_vocabulary = any(op.kind == "embedding" and largest in op.inputs for op in graph.ops)
        model = Model(
            self._whole.samples, len(repeated_blocks(graph)), experts=experts, length=_longest_sequence(graph)
        )
        self.model = self._constrained(model, graph, given, world_size)

    def traced(self, size: int, is_spread: bool) -> Graph | None:
        """None for a size that a static program does not take."""
        key, traces = ("train", self._whole.sized(size).specs, View.OWN, is_spread), self._problem.traces
        if key not in traces and size not in self.failures:
            self._problem.model.spreads_experts = is_spread
            try:
                traces[key] = self._problem.model.trace(*key[:2])
            except ModelError as error:
                self.failures[size] = error
        return traces.get(key)

    def _needs_all_at_once(self, given: Strategy, ep: int) -> bool:
        """Whether micro-batches would run more than once."""
        merged = {"gradient_merge": {"enable": True, "k_steps": 2}, "whole_batch_loss": given.whole_batch_loss}
        compiler = self.unannotated.compiler(Strategy(merged | {"mesh": {"ep": ep}}), ep, [])
        share = 2 * self.request.samples
        request, _ = compiler.request("train", self.request.sized(share * ep).specs, [share] * ep)
        return request.split is None or compiler.plan(request).passes > 1

    def _constrained(self, model: Model, graph: Graph, given: Strategy, world_size: int) -> Model:
        mesh = given.mesh
        dp = mesh.dp or max(world_size // (mesh.mp * mesh.cp * (mesh.pp or given.pipeline.pp_degree)), 1)
        if self._needs_all_at_once(given, 1 if 1 in model.experts else model.experts[-1]):
            model = replace(model, splits=False)
            self.notes.append("the model relates the samples of a batch, so the planner adds no micro-batches")
        if any("batch_norm" in op.kind and not op.attrs.get("use_global_stats") for op in graph.ops):
            model = replace(model, dp=model.dp if given.sync_batch_norm else frozenset([1, dp]), splits=False)
            self.notes.append("batch norm takes the statistics of a micro-batch, so the planner adds no micro-batches")
        for field in filter(given.changed().__contains__, _PER_DP_RANK):
            model = replace(model, dp=frozenset([dp]))
            self.notes.append(f"{given.where(field)}: the result depends on the dp size, so the planner keeps it")
        return model


def _expert_ops(graph: Graph) -> int:
    return sum(mixture.family.size * len(mixture.experts[0].ops) for mixture in find_experts(graph).mixtures)


def _expert_sizes(graph: Graph, world_size: int) -> tuple[int, ...]:
    """A rank with very many experts takes long to compile, and spends its time launching small ops."""
    found = find_experts(graph)
    if not found.mixtures:
        return (1,)
    sizes = divisors(math.gcd(world_size, *(family.size for family in found.families)))
    ops = _expert_ops(graph)
    return tuple(size for size in sizes if ops <= _MOST_EXPERT_OPS * size) or (sizes[-1],)


def _longest_sequence(graph: Graph) -> int:
    scores = (op.result.shape[-2:] for op in graph.ops if op.kind == "softmax" and len(op.result.shape) > 2)
    fused = (op.result.shape[1:2] for op in graph.ops if has(op, Trait.HOST_STATE))
    return max(map(min, (*scores, *fused)), default=0)
