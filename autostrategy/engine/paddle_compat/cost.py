"""What `cost` returns."""

from typing import Any

from autostrategy.engine.dry_run import DryRun


class Cost(tuple[float, int]):
    """An update's milliseconds and the largest peak in bytes, as Paddle's Engine gives them.

    `ranks` has all that `dry-run --json` says of each rank. `is_estimate` tells that nothing was measured on
    the hardware in question.
    """

    time_ms: float
    peak_bytes: int
    ranks: list[dict[str, Any]]
    is_estimate: bool

    @classmethod
    def of(cls, run: DryRun) -> "Cost":
        assert run.cost_model is not None and run.seconds is not None
        ranks = run.ranks()
        cost = cls((1000 * run.seconds, max(rank["peak_bytes"] for rank in ranks)))
        cost.time_ms, cost.peak_bytes = cost
        cost.ranks, cost.is_estimate = ranks, run.cost_model.is_estimate
        return cost
