"""Compiling one strategy, and predicting what it costs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.pass_manager import Pass
from autostrategy.cost.estimator import RankEstimate
from autostrategy.cost.model import CostModel
from autostrategy.cost.preview import Preview
from autostrategy.cost.timing import Times, Timing
from autostrategy.graph import Graph, Mesh
from autostrategy.strategy import Strategy


@dataclass(frozen=True)
class Candidate:
    strategy: Strategy
    chosen: Mapping[str, Any]  # the fields that the planner set
    mesh: Mesh
    micro_batches: int
    micro_batch_size: int
    seconds: float
    times: Times  # of the busiest stage
    figures: RankEstimate  # of the fullest stage
    host_bytes: int  # what a rank offloads to host memory
    notes: Sequence[str]


@dataclass
class Problem:
    """A model with its optimizer and the shapes of its batch, on some hardware."""

    model: Model
    optimizer: Optimizer | None
    passes: Sequence[Pass]
    specs: tuple[Spec, ...]
    cost_model: CostModel
    traces: dict[Hashable, Graph] = field(default_factory=dict)

    def compiler(self, strategy: Strategy, world_size: int, notes: list[str]) -> Compiler:
        device = self.cost_model.cluster.device
        return Compiler(
            self.model, self.optimizer, strategy, world_size, device, notes.append, self.passes, self.traces
        )

    def price(self, strategy: Strategy, world_size: int, chosen: Mapping[str, Any]) -> Candidate:
        notes: list[str] = []
        preview = Preview(self.compiler(strategy, world_size, notes), "train", self.specs)
        estimator, stages, micro_batches = preview.estimator(0), range(preview.mesh.pp), preview.micro_batches[0]
        timing = Timing(estimator, self.cost_model)
        in_host = "cpu" in (strategy.offload.optimizer.device, strategy.offload.param.device)
        return Candidate(
            strategy,
            chosen,
            preview.mesh,
            len(micro_batches),
            micro_batches[0].size,
            timing.seconds,
            min(timing.stages, key=lambda times: times.idle),
            max((estimator.figures(stage, timing.timeline) for stage in stages), key=lambda each: each.peak_bytes),
            max(map(estimator.offloaded_bytes, stages)) if in_host else 0,
            list(dict.fromkeys(notes)),
        )
