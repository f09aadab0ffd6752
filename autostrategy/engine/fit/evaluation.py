"""The loops of evaluate and predict, and the logs of all loops."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autostrategy.backend.callbacks import Callbacks, Host
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.fit.progress import Progress
from autostrategy.engine.runner import Logs, Runner


@dataclass
class History:
    """The logs at the end of each epoch, by name."""

    epoch: list[int] = field(default_factory=list)
    history: dict[str, list[Any]] = field(default_factory=dict)

    def record(self, epoch: int, logs: Logs) -> None:
        self.epoch.append(epoch)
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)


def shown(logs: Logs, runner: Runner, fetches: Collection[str] = ()) -> Logs:
    """The logs that are single numbers."""
    chosen = {name: logs[name] for name in ("loss", *runner.terms, *runner.metrics.names) if name in logs}
    chosen |= {name: value for name, value in logs["fetches"].items() if name in fetches}
    arrays = {name: np.asarray(value) for name, value in chosen.items()}
    return {
        name: float(array.item()) for name, array in arrays.items() if array.size == 1 and array.dtype.kind in "biuf"
    }


def callbacks_for(
    host: Host, callbacks: Any, runner: Runner, batches: Batches, batch_size: int | None, verbose: int, **params: Any
) -> Callbacks:
    names = ["loss", *runner.metrics.names]
    return Callbacks(
        callbacks, host, batch_size=batch_size, steps=batches.steps, verbose=verbose, metrics=names, **params
    )


class _Mean:
    """Of a loss over batches. Each addend counts by what it is a mean over, such as tokens, or else by samples."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, bool], np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._by_samples, self._lengths = np.zeros(2), set[int]()

    def add(self, loss: float, addends: Sequence[tuple[float, float | None]], samples: int) -> float:
        """Returns the mean so far."""
        self._by_samples += loss * samples, samples
        self._lengths.add(len(addends))
        for number, (value, count) in enumerate(addends):
            weight = samples if count is None else count
            self._sums[number, count is not None] += (value * weight, weight) if weight else 0
        sums = [self._addend(number) for number in range(len(addends))]
        if len(self._lengths) > 1 or not sums or not all(weight for _, weight in sums):
            sums = [self._by_samples]
        return float(sum(total / weight for total, weight in sums))

    def _addend(self, number: int) -> np.ndarray:
        """A batch without a divisor has had nothing to count if its addend is 0. Otherwise there is no common one."""
        counted, others = self._sums[number, True], self._sums[number, False]
        return others if not counted[1] else np.zeros(2) if others[0] else counted


def evaluate(
    runner: Runner,
    batches: Batches,
    notify: Callbacks,
    log_freq: int,
    verbose: int,
    after_batch: Callable[[], None] = lambda: None,
) -> Logs:
    progress = Progress("evaluate", batches.steps, 0, log_freq, 0 if notify.show_progress else verbose)
    metrics = runner.metrics
    metrics.reset()
    notify("eval_begin", {"steps": batches.steps, "metrics": ["loss", *metrics.names]})
    logs: Logs = {}
    means: dict[str, _Mean] = defaultdict(_Mean)
    with progress, batches.opened() as items:
        for step, batch in enumerate(items):
            notify("eval_batch_begin", step, logs)
            logs = runner.run("eval", batch) | {"step": step + 1}
            for name in ("loss", *runner.terms) if "loss" in logs else ():
                logs[name] = means[name].add(logs[name], runner.addends.get(name, ()), logs["batch_size"])
            progress.advance(step + 1, logs["batch_size"], shown(logs, runner))
            notify("eval_batch_end", step, logs)
            after_batch()
    notify("eval_end", logs)
    metrics.reset()
    return logs


def predict(runner: Runner, batches: Batches, notify: Callbacks, verbose: int) -> list[Any]:
    progress = Progress("predict", batches.steps, 0, 10, 0 if notify.show_progress else verbose)
    notify("predict_begin", {"steps": batches.steps})
    logs: Logs = {}
    outputs = []
    with progress, batches.opened() as items:
        for step, batch in enumerate(items):
            notify("predict_batch_begin", step, logs)
            logs = runner.run("predict", batch) | {"step": step + 1}
            outputs.append(list(logs["outputs"].values()))
            progress.advance(step + 1, logs["batch_size"], {})
            notify("predict_batch_end", step, logs)
    notify("predict_end", logs)
    return outputs
