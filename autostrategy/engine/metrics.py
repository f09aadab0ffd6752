"""Metrics, computed on the whole batch's outputs so that every layout gives the one-device value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.state import snapshots
from autostrategy.errors import ModelError


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Metrics:
    def __init__(self, metrics: Any) -> None:
        self._metrics = _as_list(metrics)
        for metric in self._metrics:
            if not isinstance(metric, paddle.metric.Metric):
                raise ModelError(f"{metric!r} is not a metric; derive it from paddle.metric.Metric")
        self.names = [name for metric in self._metrics for name in _as_list(metric.name())]

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    def state(self) -> dict[str, Any]:
        """What each has counted so far, as far as that is numbers."""
        return {str(metric.name()): snapshots.numbers_of(metric, vars(metric)) for metric in self._metrics}

    def restore(self, state: Mapping[str, Any]) -> None:
        with modes.eager():
            for metric in self._metrics:
                snapshots.set_numbers(metric, state.get(str(metric.name()), {}))

    def update(self, outputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> dict[str, Any]:
        """Count a batch in, and return the values so far."""
        with modes.eager():
            given = [
                list(map(tensors.from_numpy, array)) if array.dtype.hasobject else tensors.from_numpy(array)
                for array in (*outputs, *labels)
            ]
            for metric in self._metrics:
                computed = _as_list(metric.compute(*given))
                metric.update(*(item.numpy() if isinstance(item, paddle.Tensor) else item for item in computed))
            values = [value for metric in self._metrics for value in _as_list(metric.accumulate())]
        return dict(zip(self.names, values))
