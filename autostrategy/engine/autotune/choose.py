"""`auto_mode: full` and `tuning`: choosing the strategy once the first batch is known."""

from typing import Any

from autostrategy.backend import modes
from autostrategy.compiler.settings import TUNED
from autostrategy.cost.model import CostModel
from autostrategy.engine.autotune.trials import Trials
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.planner import explain, microbenchmarks
from autostrategy.planner.candidates import Candidate, Problem
from autostrategy.planner.machine import cost_model_for
from autostrategy.planner.search import Search
from autostrategy.planner.space import completed
from autostrategy.strategy import Strategy
from autostrategy.utils.sizes import show_bytes, show_seconds

_TIMED = 4


def search(session: Session, batch: Batch, world_size: int, cost_model: CostModel) -> Search:
    batch.check_rows()
    session.trace_with(batch)
    problem = Problem(session.model, session.optimizer, session.passes, batch.specs, cost_model)
    return Search(problem, session.strategy, world_size)


def announcement(best: Candidate, cost_model: CostModel) -> str:
    return (
        f"the planner chose {explain.describe(best)}: {show_seconds(best.seconds)} an update and a peak of "
        f"{show_bytes(best.figures.peak_bytes)}, {cost_model.label}"
    )


def settle(session: Session, batch: Batch) -> None:
    """Let the planner and tuning choose what the strategy still leaves to them. Every rank must call it."""
    if not session.is_settled:
        with modes.eager():
            session.use_strategy(_choose(session, batch))


def _choose(session: Session, batch: Batch) -> Strategy:
    """Every rank gets the same answer."""
    given, everyone = session.strategy, session.join()
    cost_model = cost_model_for(given, everyone.size)
    if cost_model.is_local and everyone.size > cost_model.cluster.devices:
        cost_model.cluster.between_hosts = microbenchmarks.link(everyone)  # type: ignore[assignment]
    # All ranks search, as tracing runs the user's code, but hosts differ in their calibrations.
    found = search(session, batch, everyone.size, cost_model)
    fitting = list(filter(found.fits, found.run()))
    own = [(each.chosen, explain.describe(each), each.seconds) for each in _varied(fitting, given)]
    candidates: list[Any] = everyone.exchange(own, "the planner's choice")[0]
    for note in found.notes:
        session.note(note)
    chosen = candidates[0][0] if given.auto_mode == "full" else {}
    if given.auto_mode == "full":
        session.note(announcement(fitting[0], cost_model))
    if given.tuning.enable:
        winner = Trials(session, everyone, batch, found.problem.traces).fastest(candidates)
        chosen = winner if given.tuning.run_after_tuning else chosen
    return completed(given, chosen)


def _varied(fitting: list[Candidate], given: Strategy) -> list[Candidate]:
    """The best of each kind, since near copies of one strategy would all take the same time."""
    if not given.tuning.enable:
        return fitting[:1]
    is_narrow = given.auto_mode == "semi" and bool(set(TUNED) & set(given.changed()))
    kinds: dict[Any, Candidate] = {}
    for each in [each for each in fitting if each.chosen] or fitting:
        sharding = each.strategy.sharding
        kinds.setdefault((each.mesh, sharding.enable and sharding.stage, each.strategy.recompute.enable), each)
    timed = list(kinds.values())[: None if is_narrow else _TIMED]
    # Tuning must not make a run slower than it would have been.
    written = [each for each in fitting if not each.chosen and given.auto_mode == "semi" and not is_narrow]
    return timed + [each for each in written if not any(each is other for other in timed)]
