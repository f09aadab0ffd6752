"""Running a user's batch on a session, and turning its results into logs."""

from typing import Any

import numpy as np

from autostrategy.annotations import eager_loops
from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.calling import TERM
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.compiler.batch.denominators import ADDEND, COUNT
from autostrategy.engine import gradients, script
from autostrategy.engine.autotune.choose import settle
from autostrategy.engine.batch import Batch
from autostrategy.engine.binding import Binder, by_position
from autostrategy.engine.data import samples
from autostrategy.engine.data.batches import check_counts
from autostrategy.engine.data.source import Bind
from autostrategy.engine.metrics import Metrics
from autostrategy.engine.session import Session
from autostrategy.engine.signature import Signature

Logs = dict[str, Any]
_OWN_LOGS = ("epoch", "step", "lr", "batch_size", "fetches", "outputs")


def _announce(session: Session, mode: str, batch: Batch) -> None:
    """The user's first batch may settle the strategy, or end a script."""
    session.model.examples = batch.examples
    eager_loops.forget_data()
    if mode == "train":
        script.before_update(session, batch)
        settle(session, batch)


def run_batch(session: Session, mode: str, batch: Batch, outputs: bool = False) -> dict[str, np.ndarray]:
    """`Session.run` for a batch of the user's."""
    _announce(session, mode, batch)
    return session.run(mode, batch, outputs)


def returned(session: Session, array: np.ndarray) -> Any:
    """A result as the strategy's `return_numpy` asks for it."""
    if session.strategy.return_numpy:
        return array
    with modes.eager():
        return tensors.from_numpy(array)


def _term_name(output: str, metrics: Metrics) -> str:
    name = output.removeprefix(TERM)
    return f"loss_{name}" if name in _OWN_LOGS or name in metrics.names else name


class Runner:
    """An engine's session, with the metrics and the signature that its batches keep up to date."""

    def __init__(self, session: Session, metrics: Metrics) -> None:
        self.session, self.metrics = session, metrics
        self.signature = Signature("train" if session.optimizer else "predict")
        self.terms: list[str] = []  # of the last batch's loss, by their names in its logs
        # For each of those and the loss, in "eval" mode: its addends, each with what it is a mean over, if known.
        self.addends: dict[str, list[tuple[float, float | None]]] = {}
        model = session.model
        self._binder = Binder(model, model.caller, session.note) if isinstance(model, LayerModel) else None

    def batch(self, inputs: Any, labels: Any = None) -> Batch:
        """From the arguments of `step`. Until the next one, traces take their example values from it."""
        batch = self._binder.given(inputs, labels) if self._binder else Batch.of(inputs, labels)
        self.session.model.examples = batch.examples
        return batch

    def binding(self, split: int | None) -> Bind:
        """What makes batches of a dataset's collated samples, whose first `split` fields are inputs."""
        check_counts(sample_split=split)
        binder = self._binder
        return lambda fields, is_stacked, samples: (
            binder.collated(fields, split, is_stacked, samples) if binder else by_position(fields, split)
        )

    def needs_outputs(self, mode: str) -> bool:
        return bool(self.metrics) or mode == "predict"

    def step(self, batch: Batch) -> float:
        """One update, without metrics or logs. Returns the loss."""
        results = run_batch(self.session, "train", batch)
        self.signature.record("train", batch)
        return float(results["loss"].item())

    def backward(self, batch: Batch) -> float:
        _announce(self.session, "train", batch)
        results = gradients.backward(self.session, batch)
        self.signature.record("train", batch)
        return float(results["loss"].item())

    def run(self, mode: str, batch: Batch) -> Logs:
        session = self.session
        batch = batch.without_labels() if mode == "predict" else batch
        results = run_batch(session, mode, batch, self.needs_outputs(mode))
        self.signature.record(mode, batch)
        outputs = [array for name, array in results.items() if name.startswith("output")]
        logs: Logs = {"loss": float(results["loss"].item())} if "loss" in results else {}
        terms = {
            _term_name(name, self.metrics): array
            for name, array in results.items()
            if name.startswith(TERM) and array.size == 1
        }
        self.terms, self.addends = list(terms), {}
        for key in (key.removeprefix(ADDEND) for key in results if key.startswith(ADDEND)):
            name, count = key.partition(":")[2], results.get(COUNT + key)
            addend = results[ADDEND + key].item(), None if count is None else count.item()
            self.addends.setdefault(name if name == "loss" else _term_name(name, self.metrics), []).append(addend)
        logs |= {name: float(array.item()) for name, array in terms.items()}
        if mode == "predict":
            logs["outputs"] = {f"out{index}": returned(session, array) for index, array in enumerate(outputs)}
        elif self.metrics:
            logs |= self.metrics.update(outputs, self._whole_labels(batch))
        fetches = {name[6:]: returned(session, array) for name, array in results.items() if name.startswith("fetch:")}
        return logs | {"fetches": fetches, "batch_size": session.samples}

    def _whole_labels(self, batch: Batch) -> list[np.ndarray]:
        if self.session.strategy.split_data and batch.is_whole:
            return batch.labels
        with modes.eager():
            shares = samples.gathered_columns(self.session.axes.group("dp"), batch.labels, "the gather of the labels")
        return [np.concatenate(parts) if parts[0].ndim else parts[0] for parts in zip(*shares)]
