"""The schedule modes: which settings are possible, and the actions that they give."""

from dataclasses import dataclass
from functools import lru_cache
from math import floor, isfinite

from autostrategy.errors import StrategyError
from autostrategy.schedule import orders, recipes
from autostrategy.schedule.action import Action
from autostrategy.schedule.simulator import simulate
from autostrategy.utils.garbage_collection import collector_paused

_FIXED = {
    "FThenB": recipes.forward_then_backward,
    "1F1B": recipes.one_forward_one_backward,
    "Eager1F1B": recipes.interleaved,
    "VPP": recipes.interleaved,
}
_ZERO_BUBBLE = ("ZBH1", "ZBVPP")
_INTERLEAVED = ("VPP", "ZBVPP")
MODES = (*_FIXED, *_ZERO_BUBBLE)


@dataclass(frozen=True)
class Schedule:
    """How `stages` ranks run a chain of `stages * virtual` chunks. One stage is gradient merge.

    Only the zero-bubble modes read the last two fields. `memory_limit_times` caps the activations that
    a rank holds, as a multiple of what 1F1B's first rank holds; unless it is positive, ZBH1 holds
    no more than 1F1B, and ZBVPP no more than VPP does on whole groups of `stages` micro-batches.
    `runtimes` are the relative costs of a forward, an input gradient and a weight gradient.
    `overlap` is carried for the runtime and changes no action.
    """

    mode: str = "1F1B"
    stages: int = 1
    virtual: int = 1
    split_backward: bool = False
    overlap: bool = False
    memory_limit_times: float = -1
    runtimes: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        # A list, as a config file gives, would make the schedule unhashable.
        object.__setattr__(self, "runtimes", tuple(self.runtimes))
        _validate(self)

    @property
    def chunks(self) -> int:
        return self.stages * self.virtual

    @property
    def splits(self) -> bool:
        """Whether weight gradients are actions of their own, rather than part of "backward"."""
        return self.split_backward or self.mode in _ZERO_BUBBLE

    def owner(self, chunk: int) -> int:
        """The pipeline rank that runs `chunk`."""
        return chunk % self.stages

    def actions(self, micro_batches: int, training: bool = True) -> tuple[tuple[Action, ...], ...]:
        """Each pipeline rank's actions for one batch, free of deadlock even if every send blocks."""
        if micro_batches < 1:
            raise StrategyError(
                f"a batch needs at least 1 micro-batch, not {micro_batches}; "
                "set pipeline.accumulate_steps and gradient_merge.k_steps to 1 or more"
            )
        return _build(self, micro_batches, training)


@lru_cache(maxsize=32)
@collector_paused()
def _build(schedule: Schedule, micro_batches: int, training: bool) -> tuple[tuple[Action, ...], ...]:
    shape = schedule.stages, schedule.virtual, micro_batches
    if not training:
        lists = recipes.forward_only(*shape)
    elif schedule.mode in _ZERO_BUBBLE:
        lists = recipes.zero_bubble(*shape, schedule.runtimes, _limit(schedule, micro_batches))
    else:
        lists = _FIXED[schedule.mode](*shape, schedule.splits)
    simulate(lists, lambda action: 0.0)
    return tuple(map(tuple, lists))


def _limit(schedule: Schedule, micro_batches: int) -> int:
    """The chunk-micro-batches that a rank may hold. A 1F1B stage is as large as `virtual` chunks."""
    stages, virtual, times = schedule.stages, schedule.virtual, schedule.memory_limit_times
    if times > 0 and stages > 1:
        # The floor of one micro-batch keeps a cap that suits full batches from refusing a short one.
        return max(virtual, floor(min(times, micro_batches) * min(stages, micro_batches) * virtual + 1e-9))
    return stages if virtual == 1 else orders.interleaved_peak(stages, virtual)


def _validate(schedule: Schedule) -> None:
    mode, stages, virtual = schedule.mode, schedule.stages, schedule.virtual
    if mode not in MODES:
        raise StrategyError(f"pipeline.schedule_mode: unknown mode {mode!r}; choose from {', '.join(MODES)}")
    if stages < 1 or virtual < 1:
        raise StrategyError(
            f"{stages} stages x {virtual} chunks per stage is no pipeline; "
            "set mesh.pp and pipeline.vpp_degree to 1 or more"
        )
    plain = "ZBH1" if mode in _ZERO_BUBBLE else "1F1B"
    if mode in _INTERLEAVED and stages == 1:
        raise StrategyError(
            f"pipeline.schedule_mode {mode} interleaves chunks over at least 2 stages, but there is 1; set "
            f"mesh.pp to 2 or more, or pipeline.schedule_mode to {plain} and pipeline.vpp_degree to 1"
        )
    if mode in _INTERLEAVED and virtual == 1:
        raise StrategyError(
            f"pipeline.schedule_mode {mode} needs at least 2 chunks per stage, but {stages} stages x "
            f"pipeline.vpp_degree 1 = {stages} chunks gives each 1; set pipeline.vpp_degree to 2 or more, "
            f"or pipeline.schedule_mode to {plain}"
        )
    if mode not in _INTERLEAVED and virtual > 1:
        other = f"pipeline.schedule_mode to {'ZBVPP' if mode in _ZERO_BUBBLE else 'VPP'}"
        raise StrategyError(
            f"pipeline.schedule_mode {mode} runs 1 chunk per stage, but mesh.pp {stages} x "
            f"pipeline.vpp_degree {virtual} = {schedule.chunks} chunks; set pipeline.vpp_degree to 1, "
            f"or {other}{' and mesh.pp to 2 or more' if stages == 1 else ''}"
        )
    if mode not in _ZERO_BUBBLE:
        return
    runtimes = schedule.runtimes
    if len(runtimes) != 3 or not all(isfinite(t) and t >= 0 for t in runtimes) or not any(runtimes):
        raise StrategyError(
            f"{mode} needs the runtimes of a forward, an input gradient and a weight gradient, "
            f"none negative and not all 0, but got {runtimes}"
        )
    times = schedule.memory_limit_times
    if 0 < times * stages < 1 - 1e-9 and stages > 1:
        raise StrategyError(
            f"pipeline.memory_limit_times {times:g} x the {stages} micro-batches that 1F1B holds = "
            f"{times * stages:g}, but a rank must hold at least 1; raise it to 1/{stages} or more"
        )
