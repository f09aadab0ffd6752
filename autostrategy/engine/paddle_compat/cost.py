"""`Engine.cost`: a dry run's prediction, in the form that Paddle gives it."""

from typing import Any

from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.runner import Runner
from autostrategy.engine.signature import checked_mode
from autostrategy.errors import ModelError


class Cost(tuple[float, int]):
    """An update's milliseconds and the largest peak in bytes, as Paddle's Engine gives them.

    `ranks` has all that `dry-run --json` says of each rank. `is_estimate` tells that nothing was measured on
    the hardware in question.
    """

    time_ms: float
    peak_bytes: int
    ranks: list[dict[str, Any]]
    is_estimate: bool


def predicted_cost(runner: Runner, inputs: Any, labels: Any, mode: str | None, world_size: int | None) -> Cost:
    mode = checked_mode(mode or runner.signature.mode)
    if isinstance(runner.session.model, ProgramModel):
        raise ModelError("this engine has a static program and no model; use the dry_run of auto.parallelize")
    batch = runner.signature.blank(mode) if inputs is None else runner.batch(inputs, labels)
    batch = batch.without_labels() if mode == "predict" else batch
    run = DryRun(runner.session, batch, world_size or None, None, None, mode, timed=True)
    assert run.cost_model is not None and run.seconds is not None
    ranks = run.ranks()
    cost = Cost((1000 * run.seconds, max(rank["peak_bytes"] for rank in ranks)))
    cost.time_ms, cost.peak_bytes = cost
    cost.ranks, cost.is_estimate = ranks, run.cost_model.is_estimate
    return cost
