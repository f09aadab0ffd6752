"""Timing candidates for real, on copies of the weights."""

import gc
import statistics
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from autostrategy.backend import host, modes
from autostrategy.backend.reference.model_copy import ModelCopy
from autostrategy.backend.reference.trainer import fresh
from autostrategy.backend.state import snapshots
from autostrategy.comm import Group
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.planner.explain import columns
from autostrategy.planner.space import completed
from autostrategy.utils.sizes import show_seconds
from autostrategy.utils.terminal import Lines

# A rank that fails leaves the others waiting for it, so a trial has less patience than the job.
_PATIENCE, _PATIENCE_PER_SECOND = 60, 20


class _Outcome(NamedTuple):
    steps: list[float]
    error: str = ""


class Trials:
    def __init__(self, session: Session, everyone: Group, batch: Batch, traces: dict[Hashable, Graph]) -> None:
        self._session, self._batch, self._traces = session, batch, traces
        self._config, self._everyone = session.strategy.tuning, everyone
        self._job = session.job.apart()

    def fastest(self, candidates: Sequence[tuple[dict[str, Any], str, float]]) -> dict[str, Any]:
        """Each candidate has its fields, their description and its predicted seconds. Returns the winner's fields."""
        generators = snapshots.generators()
        outcomes = [self._agreed(fields, predicted) for fields, _, predicted in candidates]
        snapshots.set_generators(generators)
        start = self._config.profile_start_step
        times = {index: statistics.median(each.steps[start:]) for index, each in enumerate(outcomes) if not each.error}
        best = min(times, key=times.__getitem__, default=None)
        rows = [("strategy", "predicted", "measured", "")]
        for index, ((_, name, predicted), (steps, error)) in enumerate(zip(candidates, outcomes)):
            remark = f"failed: {error}" if error else "fastest" if index == best else ""
            if self._config.debug:
                remark += f" steps: {', '.join(map(show_seconds, steps)) or 'none'}; fields: {candidates[index][0]}"
            rows.append((name, show_seconds(predicted), "" if error else show_seconds(times[index]), remark.strip()))
        table = columns(rows).split("\n")
        if best is None:
            place = self._session.strategy.where("tuning.enable")
            raise StrategyError(Lines.of([f"{place}: every candidate failed, and nothing was changed", *table]))
        self._session.note(Lines.of(["tuning timed these strategies", *table]))
        return candidates[best][0]

    def _agreed(self, fields: dict[str, Any], predicted: float) -> _Outcome:
        """The slowest rank's times, or the error of the rank that failed first."""
        self._everyone.barrier("the start of a trial")
        start = perf_counter()
        own = self._run(fields, predicted)
        took = perf_counter() - start
        gc.collect()
        host.trim()
        ranks = self._everyone.exchange((took, *own), "the outcome of a trial")
        if failed := [(took, f"rank {rank}: {error}") for rank, (took, _, error) in enumerate(ranks) if error]:
            self._job = self._session.job.apart()  # messages may be stuck in the old one
            return _Outcome([], min(failed)[1])
        return _Outcome([max(step) for step in zip(*(steps for _, steps, _ in ranks))])

    def _run(self, fields: dict[str, Any], predicted: float) -> _Outcome:
        session, steps, trial = self._session, [], None
        assert session.optimizer is not None
        strategy = completed(session.strategy, fields)
        strategy.profiler = {}  # type: ignore[assignment]
        strategy.timeout = min(strategy.timeout / 2, _PATIENCE + _PATIENCE_PER_SECOND * predicted)
        model = ModelCopy(session.model)
        try:
            trial = Session(model, fresh(session.optimizer.user), strategy, session.passes, self._job)
            trial.traces, trial.is_quiet = self._traces, True
            for _ in range(self._config.profile_end_step + 1):
                start = perf_counter()
                trial.run("train", self._batch)
                modes.synchronize()
                steps.append(perf_counter() - start)
                if trial.plan and (assumes := trial.plan.graph.assumes):
                    assumes.state.restore()  # the copy shares the model's Python objects, such as its counters
        except Exception as error:
            return _Outcome(steps, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        finally:
            if trial is not None and trial.placed:
                trial.placed.offload_store.close()
        return _Outcome(steps)
