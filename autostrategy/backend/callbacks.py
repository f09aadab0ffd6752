"""Fitting Paddle's callbacks, which were written for `paddle.Model`, to an engine."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import paddle
from paddle.distributed.auto_parallel.static.callbacks import ModelCheckpointAuto

from autostrategy.backend.state import snapshots
from autostrategy.errors import ModelError

# What Paddle's callbacks count as training goes on, and so must get back on a resume.
_PROGRESS = {
    paddle.callbacks.EarlyStopping: ("wait_epoch", "best_value", "stopped_epoch"),
    paddle.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter", "epoch"),
    paddle.callbacks.VisualDL: ("train_step",),
}


class Host(Protocol):
    """What Paddle's callbacks expect of their `model`."""

    stop_training: bool

    @property
    def _optimizer(self) -> Any: ...


def _as_in_paddles_engine(callback: Any) -> Any:
    """There a ModelCheckpoint's folders are named epoch0, epoch1 and so on, which scripts go on to load."""
    is_plain = type(callback) is paddle.callbacks.ModelCheckpoint
    return ModelCheckpointAuto(callback.save_freq, callback.save_dir) if is_plain else callback


class Callbacks:
    def __init__(self, callbacks: Any, host: Host, **params: Any) -> None:
        self._callbacks: Sequence[Any] = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        self._callbacks = [_as_in_paddles_engine(callback) for callback in self._callbacks if callback is not None]
        for callback in self._callbacks:
            if not isinstance(callback, paddle.callbacks.Callback):
                raise ModelError(f"{callback!r} is not a callback; derive it from paddle.callbacks.Callback")
            callback.set_model(host)
            callback.set_params(params | {"acc_step": 1})  # a batch is always one update
            if isinstance(callback, paddle.callbacks.EarlyStopping):
                callback.save_dir = params.get("save_dir") or getattr(callback, "save_dir", None)
            if isinstance(callback, paddle.callbacks.ModelCheckpoint):
                # It would save on rank 0 alone, but every rank holds a part of the state.
                callback._is_save = lambda callback=callback: bool(callback.save_dir)

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def _counting(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        return {
            f"{kind.__name__}{number}": (callback, names)
            for kind, names in _PROGRESS.items()
            for number, callback in enumerate(each for each in self._callbacks if isinstance(each, kind))
        }

    def state(self) -> dict[str, Any]:
        return {key: snapshots.numbers_of(*found) for key, found in self._counting().items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, (callback, _) in self._counting().items():
            snapshots.set_numbers(callback, state.get(key, {}))

    @property
    def tick_schedule(self) -> bool:
        """Whether one of them advances the learning rate."""
        return any(isinstance(callback, paddle.callbacks.LRScheduler) for callback in self._callbacks)

    @property
    def show_progress(self) -> bool:
        """Whether one of them does."""
        return any(isinstance(callback, paddle.callbacks.ProgBarLogger) for callback in self._callbacks)

    def __call__(self, event: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, f"on_{event}")(*args)
