"""What the eager regions of a plan cost, and what its guards assume."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from autostrategy.compiler.plan import Routine
from autostrategy.cost.estimator import Estimator
from autostrategy.cost.model import CostModel, work_of
from autostrategy.cost.timing import Meter
from autostrategy.graph import Graph, Op
from autostrategy.graph.analysis import flops
from autostrategy.graph.primitives.python import region_of, regions_of

_HOST_CODE = "the time of its Python and host code"
_KEPT = "the memory that it keeps for backward"
_SIZES = "sizes that depend on the data, which count as all rows of its largest input"


@dataclass(frozen=True)
class RegionEstimate:
    """For all calls of one function."""

    line: str
    cause: str
    calls: int  # in one forward pass
    flops_share: float  # of the forward pass
    time_share: float  # of the computing in forward and backward
    not_estimated: list[str]


class Assumed(NamedTuple):
    line: str
    value: bool | int
    checked: str  # when

    def __str__(self) -> str:
        return f"assumes that the tensor's value is {self.value}, which is checked {self.checked}"


def _flops_shares(traced: Graph) -> dict[str | None, float]:
    """By the region's site, with None for compiled ops. Where there are no products, each op counts as one."""
    has_products = any(map(flops, traced.ops))
    return _shares([(op, flops(op) if has_products else 1.0) for op in traced.ops])


def _shares(amounts: list[tuple[Op, float]]) -> dict[str | None, float]:
    sums: dict[str | None, float] = defaultdict(float)
    for op, amount in amounts:
        sums[region.site if (region := region_of(op)) else None] += amount
    total = sum(sums.values()) or 1.0
    return defaultdict(float, {site: amount / total for site, amount in sums.items()})


def compiled_flops(traced: Graph) -> float:
    return _flops_shares(traced)[None] if regions_of(traced) else 1.0


def _time_shares(estimator: Estimator, cost_model: CostModel | None) -> dict[str | None, float]:
    graph, mesh = estimator.plans[0].graph, estimator.mesh
    meter = cost_model and Meter(cost_model, graph, mesh)

    @cache
    def priced(routine: Routine) -> list[tuple[Op, float]]:
        return [(op, meter(op)[0] if meter else work_of(op, graph, mesh)) for op in routine.ops]

    computing = (action for actions in estimator.actions for action in actions if action.peer is None)
    return _shares([each for action in computing for each in priced(estimator.routine(action))])


def region_estimates(traced: Graph, estimator: Estimator, cost_model: CostModel | None) -> Iterator[RegionEstimate]:
    calls: dict[str, dict[Any, list[Op]]] = defaultdict(dict)
    for region, ops in regions_of(traced).items():
        calls[region.site][region] = ops
    if not calls:
        return
    by_flops, by_time = _flops_shares(traced), _time_shares(estimator, cost_model)
    for site, regions in calls.items():
        values = (value for ops in regions.values() for op in ops for value in (*op.args[0], *op.outs[0]))
        is_open = not all(value.is_static for value in values)
        unknown = [_HOST_CODE, *[_KEPT] * traced.training, *[_SIZES] * is_open]
        line, cause = next(iter(regions)).cause
        yield RegionEstimate(line or "the model", cause, len(regions), by_flops[site], by_time[site], unknown)


def assumed(traced: Graph) -> list[Assumed]:
    """One for each line and answer, however many layers pass it."""
    guards = traced.assumes.guards if traced.assumes else ()
    found = (
        Assumed(guard.stack.line, guard.value, "before each batch" if guard.graph else "while each batch runs")
        for guard in guards
    )
    return list(dict.fromkeys(found))
