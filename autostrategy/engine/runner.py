"""Running one batch of a Layer, and turning its results into logs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autostrategy.backend import modes
from autostrategy.backend.capture.model import Spec
from autostrategy.engine.base import EngineBase
from autostrategy.engine.batch import Batch
from autostrategy.engine.fit.evaluation import Logs
from autostrategy.engine.metrics import Metrics
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError

MODES = ("train", "eval", "predict")


def default_names(specs: Sequence[Spec]) -> list[str]:
    inputs = sum(not spec.is_label for spec in specs)
    return [f"input{index}" if index < inputs else f"label{index - inputs}" for index in range(len(specs))]


class Running(EngineBase):
    def __init__(self, session: Session, metrics: Any) -> None:
        super().__init__(session)
        self._metrics = Metrics(metrics)
        self._mode = "train" if session.optimizer else "predict"
        self._specs: dict[str, tuple[Spec, ...]] = {}  # of each mode's last batch, the newest last
        self._declared: dict[str, Spec] = {}  # by `prepare`, with -1 for an open size

    def to_mode(self, mode: str) -> None:
        """Choose the mode of `prepare`, `run` and `main_program`."""
        if mode not in MODES:
            raise ModelError(f"mode is {mode!r}; choose one of {', '.join(MODES)}")
        self._mode = mode

    def _saw(self, mode: str, batch: Batch) -> None:
        self._mode = mode
        self._specs.pop(mode, None)
        self._specs[mode] = batch.specs

    def _names(self, specs: Sequence[Spec]) -> list[str]:
        """What the arrays of a batch are called in feeds and in programs."""
        declared = list(self._declared.items())[: len(specs)]
        if [spec.is_label for _, spec in declared] == [spec.is_label for spec in specs]:
            return [name for name, _ in declared]
        return default_names(specs)

    def _run(self, mode: str, batch: Batch) -> Logs:
        session, measures = self._session, bool(self._metrics) and mode != "predict"
        batch = batch.without_labels() if mode == "predict" else batch
        results = session.run(mode, batch, outputs=measures or mode == "predict")
        self._saw(mode, batch)
        outputs = [array for name, array in results.items() if name.startswith("output")]
        logs: Logs = {"loss": float(results["loss"].item())} if "loss" in results else {}
        if measures:
            logs |= self._metrics.update(outputs, self._whole_labels(batch))
        if mode == "predict":
            logs["outputs"] = {f"out{index}": self._returned(array) for index, array in enumerate(outputs)}
        fetches = {name[6:]: self._returned(array) for name, array in results.items() if name.startswith("fetch:")}
        return logs | {"fetches": fetches, "batch_size": session.samples}

    def _whole_labels(self, batch: Batch) -> list[np.ndarray]:
        if self._session.strategy.split_data and batch.is_whole:
            return batch.labels
        with modes.eager():
            shares = self._session.axes.group("dp").gather_arrays(batch.labels, "the gather of the labels")
        return [np.concatenate(parts) for parts in zip(*shares)]
