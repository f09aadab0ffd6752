"""Finding the code that takes numbers from Python's or NumPy's global generator."""

import random
from types import FrameType
from typing import Any

import numpy as np

from autostrategy.backend.capture.breaks import Stack


def _generators() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), *rest


class Draws:
    def __init__(self) -> None:
        self.regions: set[Any] = set()  # that have drawn
        self.by_compiled_code = False
        self.stack: Stack | None = None  # of the first draw by compiled code, if its lines were followed
        self._last = _generators()

    def blame(self, region: Any) -> None:
        """Put what has been drawn since the last call down to `region`, or to compiled code if that is None."""
        before, self._last = self._last, _generators()
        if before != self._last and region is not None:
            self.regions.add(region)
        elif before != self._last:
            self.by_compiled_code = True

    def look(self, frame: FrameType, outermost: FrameType | None) -> None:
        """Compiled code has just run a line of `frame`."""
        if self.stack is None and self._last != _generators():
            self.stack = Stack.here(outermost, frame)
