"""The Strategy: all sections together, the rules between them, and loading."""

import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import groupby
from typing import Any, Literal

from pydantic import PrivateAttr

from autostrategy import limits
from autostrategy.errors import StrategyError
from autostrategy.strategy import formats, paddle_object, sources
from autostrategy.strategy.compression import CompressionTrainingConfig
from autostrategy.strategy.execution import (
    AmpConfig,
    EmaConfig,
    FusedLinearPromotionConfig,
    FusedPassesConfig,
    PlannerConfig,
    ProfilerConfig,
    QATConfig,
    TuningConfig,
)
from autostrategy.strategy.memory import ActivationCheckpointingConfig, OffloadConfig, RecomputeConfig
from autostrategy.strategy.parallelism import (
    DatasetConfig,
    DPOptimizationConfig,
    GradientMergeConfig,
    MeshConfig,
    MPOptimizationConfig,
    PipelineConfig,
    ShardingConfig,
    SPOptimizationConfig,
)
from autostrategy.strategy.parsing import dump
from autostrategy.strategy.section import Rules, Section, defaults_of, subsection
from autostrategy.strategy.tree import Node, Place, Problems, from_python, located
from autostrategy.strategy.values import inert, setting, show
from autostrategy.utils.terminal import printable


class Strategy(Section):
    """How to spread, shrink and speed up training, from a YAML or JSON file, a dict or another Strategy.

    The file or dict may also be a config of DeepSpeed, Accelerate, gpt-neox or a Paddle library; see `notes`.
    """

    _notes: tuple[str, ...] = PrivateAttr(())

    auto_mode: Literal["semi", "full"] = setting(
        "semi", "semi follows this strategy and the model's annotations; full lets the planner choose what is unset."
    )
    gradient_scale: bool = setting(True, "Average gradients over the data-parallel ranks; false sums them.")
    gradient_scale_using_allreduce_avg: bool = inert(
        False, "each micro-batch's loss is weighted already, so gradients are only summed"
    )
    use_cache: bool = inert(True, "compiled programs are always kept and used again")
    return_numpy: bool = setting(True, "Return fetched values as NumPy arrays rather than tensors.")
    all_ranks: bool = inert(False, "every rank compiles the whole graph")
    split_data: bool = setting(True, "Split each batch over the ranks; false if each brings its own share.")
    whole_batch_loss: bool = setting(
        True, "Compute the loss of the whole batch; false averages those of the micro-batches, as DataParallel does."
    )
    sync_batch_norm: bool = setting(False, "Give batch norm the statistics of all data-parallel ranks.")
    eager_regions: bool = setting(True, "Run eagerly the calls that cannot be compiled; false refuses such a model.")
    seed: int | None = setting(None, "Seed for dropout and other random ops.", ge=0, limit=limits.SEED)
    reinit: bool = inert(False, "training starts from the weights that the model holds")
    timeout: float = setting(
        1800.0, "Seconds that a rank waits for another before the job fails.", gt=0, limit=limits.SECONDS
    )
    passes: list[str] = setting(
        [], "Your own passes, by their registered names, to run in this order. They leave the fusions as they are."
    )

    mesh: MeshConfig = subsection(MeshConfig, "How the ranks are arranged.")
    amp: AmpConfig = subsection(AmpConfig, "Mixed precision and loss scaling.")
    sharding: ShardingConfig = subsection(ShardingConfig, "Training state split over data-parallel ranks.")
    gradient_merge: GradientMergeConfig = subsection(GradientMergeConfig, "Gradient accumulation.")
    recompute: RecomputeConfig = subsection(RecomputeConfig, "Activations computed twice to save memory.")
    activation_checkpointing: ActivationCheckpointingConfig = subsection(
        ActivationCheckpointingConfig, "How checkpoints are stored. Any change here turns recompute on."
    )
    offload: OffloadConfig = subsection(OffloadConfig, "Sharded state kept in host memory or on disk.")
    pipeline: PipelineConfig = subsection(PipelineConfig, "Pipeline parallelism.")
    fused_passes: FusedPassesConfig = subsection(FusedPassesConfig, "Op fusion.")
    fused_linear_promotion: FusedLinearPromotionConfig = subsection(
        FusedLinearPromotionConfig, "Bias fusion under tensor parallelism."
    )
    dp_optimization: DPOptimizationConfig = subsection(DPOptimizationConfig, "Data-parallel traffic.")
    mp_optimization: MPOptimizationConfig = subsection(MPOptimizationConfig, "Tensor-parallel traffic.")
    sp_optimization: SPOptimizationConfig = subsection(SPOptimizationConfig, "Sequence-parallel traffic.")
    ema: EmaConfig = subsection(EmaConfig, "A moving average of the weights, for evaluation and export.")
    qat: QATConfig = subsection(QATConfig, "Quantization-aware training.")
    compression_training: CompressionTrainingConfig = subsection(
        CompressionTrainingConfig, "Quantization, pruning and layer reduction on a schedule."
    )
    planner: PlannerConfig = subsection(PlannerConfig, "What auto_mode full, tuning and predictions assume.")
    tuning: TuningConfig = subsection(TuningConfig, "Choosing settings by timing them.")
    dataset: DatasetConfig = subsection(DatasetConfig, "Iterable datasets.")
    profiler: ProfilerConfig = subsection(ProfilerConfig, "Timing of parameter traffic.")

    def __init__(
        self,
        config: "str | os.PathLike[str] | Mapping[str, Any] | Strategy | None" = None,
        *,
        overrides: Iterable[str] = (),
    ) -> None:
        """Load `config`, apply `overrides` as `override` does, and only then check the rules."""
        super().__init__()
        self._notes = ()
        problems = Problems()
        trees = []
        if isinstance(config, Strategy):
            self.__setstate__(copy.deepcopy(config).__getstate__())
        elif isinstance(config, str | os.PathLike):
            path = sources.find(config)
            trees = sources.layers(sources.read(path, problems), path, problems)
            if trees[-1].value is None and not path.stat().st_size:  # as a failed `convert > FILE` leaves it
                self._notes = (located(Place(str(path)), sources.EMPTY),)
        elif isinstance(config, Mapping):
            trees = sources.layers(from_python(config, Place()), None, problems)
        elif paddle_object.is_paddles(config):
            settings = paddle_object.settings_of(config, self.to_dict())
            if not settings.pop("full_graph", True):
                problems.add(Place(), "full_graph", paddle_object.NEEDS_FULL_GRAPH)
            trees = [from_python(settings, Place())]
        elif config is not None:
            raise StrategyError(f"expected a path, a dict or a Strategy, got {show(config)}")
        if config is not None or overrides:
            self._load(self._converted(trees, problems) + sources.flags(overrides, problems), problems)

    @property
    def notes(self) -> tuple[str, ...]:
        """For another tool's config: what was not converted and why, and what the script must do."""
        return self._notes

    def check(self) -> None:
        """Raise StrategyError if fields contradict each other, or a list was given a bad item in place."""
        self._load([], Problems())

    def override(self, assignments: Iterable[str]) -> None:
        """Apply `a.b=value` strings, with values in YAML, then `check`. A failure changes nothing."""
        problems = Problems()
        trees = sources.flags(assignments, problems)
        for target in (copy.deepcopy(self), self):
            target._load(trees, problems)

    def to_yaml(self) -> str:
        """The fields that were set, as the text of a strategy file."""
        return dump(self._explicit())

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as plain data under dotted names."""
        values = self.to_dict()
        current = {path: reduce(dict.__getitem__, path.split("."), values) for path in defaults_of(Strategy)}
        return {path: value for path, value in current.items() if value != defaults_of(Strategy)[path]}

    def assigned(self, defaults: bool = False) -> dict[str, Any]:
        """The fields that were set, even to their defaults, as plain data under dotted names. Or else all."""
        tree, found = self.to_dict() if defaults else self._explicit(), {}
        for path in defaults_of(Strategy):
            with suppress(KeyError):
                found[path] = reduce(dict.__getitem__, path.split("."), tree)
        return found

    def where(self, field: str) -> str:
        """The dotted name `field`, after its file and line if it came from a file: a message's prefix."""
        place = self._known_places().get(field, Place())
        return field if place.line is None else located(place, field)

    def _rules(self) -> Rules:
        stages, degree = self.mesh.pp, self.pipeline.pp_degree
        if stages is not None and degree not in (1, stages):
            yield "mesh.pp", f"is {stages}, but pipeline.pp_degree is {degree}; set only one of them"
        mesh = self.mesh
        if mesh.dp and mesh.dp % mesh.ep:
            yield "mesh.ep", f"is {mesh.ep}, which does not divide mesh.dp, {mesh.dp}; experts are spread over dp ranks"
        if problem := limits.RANKS.problem((mesh.dp or mesh.ep) * mesh.cp * mesh.mp * (stages or degree)):
            yield "mesh", f"dp x {'cp x ' * (mesh.cp > 1)}mp x pp = {problem}; make an axis smaller"
        sharding = self.sharding
        if self.offload.param.device != "none" and not (sharding.enable and sharding.stage == 3):
            yield "offload.param.device", "needs sharded parameters; set sharding: {enable: true, stage: 3}"
        if self.offload.optimizer.device != "none" and not sharding.enable:
            yield "offload.optimizer.device", "needs sharded optimizer state; set sharding: {enable: true}"

    def _converted(self, layers: list[Node], problems: Problems) -> list[Node]:
        """`layers`, with each run of files in another tool's format as one tree of ours."""
        names: list[str | None] = []
        for layer in layers:
            names.append(formats.format_of(layer, Strategy.model_fields, names[-1] if names else None))
        trees = []
        for name, pairs in groupby(zip(names, layers), key=lambda pair: pair[0]):
            run = [layer for _, layer in pairs]
            if name:
                from autostrategy.strategy.convert import translate

                tree, notes = translate(name, run, Strategy, problems)
                problems.raise_any()  # our rules would only mislead about half a conversion
                run = [tree]
                self._notes += tuple(map(printable, notes))
            trees += run
        return trees

    def _load(self, trees: list[Node], problems: Problems) -> None:
        for tree in trees:
            self._apply(tree, problems)
        earlier = len(problems.found)
        self._recheck(problems)
        if len(problems.found) == earlier:  # rules may assume that values have their types
            self._check_rules(problems)
        problems.raise_any()

    def _check_rules(self, problems: Problems) -> None:
        # A refused value left a default behind, on which the rules that read it would be misleading.
        refused = [field for _, field, _ in problems.found]
        places = self._known_places()
        for section in self._walk():
            scope = [section._path] if section._path else ["mesh", "pipeline", "sharding", "offload"]
            if any(_overlap(field, part) for field in refused for part in scope):
                continue
            for name, message in section._rules():
                field = holder = section._dotted(name)
                while holder and holder not in places:  # a missing field is reported at its section
                    holder = holder.rpartition(".")[0]
                problems.add(places.get(holder, Place()), field, message)

    def _known_places(self) -> dict[str, Place]:
        return {section._dotted(name): place for section in self._walk() for name, place in section._places.items()}


def _overlap(field: str, section: str) -> bool:
    """Whether a problem at `field` may have kept a value from reaching `section`."""
    return field in ("", "_base_") or f"{field}.".startswith(f"{section}.") or section.startswith(f"{field}.")


def field_paths() -> list[str]:
    """The dotted name of every field that is not a section. A list or dict of groups counts as one."""
    return list(defaults_of(Strategy))
