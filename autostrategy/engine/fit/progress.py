"""The progress bar: one line that redraws on a terminal, plain lines elsewhere."""

import os
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

from autostrategy.comm import launched
from autostrategy.utils.terminal import show_name

_BAR = 20
_REDRAW_SECONDS = 0.1


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class Progress:
    def __init__(self, title: str, steps: int | None, later_steps: int, log_freq: int, verbose: int) -> None:
        """`later_steps` follow this pass over the data, and count towards the time left."""
        self._title, self._steps, self._later, self._log_freq = title, steps, later_steps, max(log_freq, 1)
        self._silent = not verbose or launched()[0] != 0
        self._redraws = sys.stdout.isatty() or os.environ.get("AUTOSTRATEGY_TERMINAL") == "1"
        self._since = time.perf_counter()
        self._drawn_at = 0.0
        self._is_first = True
        self._timed_steps = self._timed_samples = 0
        self._unshown: str | None = None

    def advance(self, step: int, samples: int, values: Mapping[str, Any]) -> None:
        if self._silent:
            return
        now = time.perf_counter()
        self._timed_steps += 1
        self._timed_samples += samples
        elapsed = max(now - self._since, 1e-9)
        parts = [self._title, self._count(step), *(f"{show_name(name)} {value:.4f}" for name, value in values.items())]
        if not self._is_first:  # it may have compiled, and says nothing of the speed
            parts.append(f"{self._timed_samples / elapsed:.1f} samples/s")
            if self._steps:
                parts.append(f"{_clock((self._steps - step + self._later) * elapsed / self._timed_steps)} left")
        self._unshown = "  ".join(parts)
        if now - self._drawn_at > _REDRAW_SECONDS if self._redraws else self._is_first or step % self._log_freq == 0:
            self._drawn_at = now
            self._show()
        if self._is_first:
            self._is_first, self._since, self._timed_steps, self._timed_samples = False, now, 0, 0

    def _count(self, step: int) -> str:
        if not self._steps:
            return f"step {step}"
        filled = _BAR * step // self._steps
        bar = f"[{'=' * filled}{' ' * (_BAR - filled)}] " if self._redraws else ""
        return f"{bar}step {step}/{self._steps}"

    def _show(self) -> None:
        if self._unshown is not None and self._redraws:
            width = shutil.get_terminal_size((120, 24)).columns - 1
            print(f"\r{self._unshown[:width]}\x1b[K", end="", flush=True)
        elif self._unshown is not None:
            print(self._unshown, flush=True)
        self._unshown = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        """End the line, so that what is printed next, a traceback too, starts on its own."""
        self._show()
        if self._redraws and not self._is_first:
            print(flush=True)
