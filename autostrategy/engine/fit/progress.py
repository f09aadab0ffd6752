"""The progress bar: one line that redraws on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autostrategy.comm import launched
from autostrategy.utils.terminal import show_name

_BAR = 20
_REDRAW_SECONDS = 0.1
_FIGURES: dict[str, Callable[[float], str]] = {
    "grad_norm": "grad norm {:.4g}".format,
    "tokens_per_second": "{:.0f} tokens/s".format,
    "flops_per_second": lambda rate: f"{rate / 1e12:.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.1f} GFLOP/s",
    "mfu": "{:.1%} of peak".format,
}


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def _live_line() -> Live | None:
    """A line that redraws, if there is a terminal. A launched rank writes to a file, which the launcher copies."""
    if not sys.stdout.isatty() and os.environ.get("AUTOSTRATEGY_TERMINAL") != "1":
        return None
    console = Console(force_terminal=True, force_interactive=True, force_jupyter=False)
    if console.is_dumb_terminal:
        return None
    # No thread and no stand-ins for the streams, as data workers are forked from this process.
    return Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)


class Progress:
    def __init__(self, title: str, steps: int | None, later_steps: int, log_freq: int, verbose: int) -> None:
        """`later_steps` follow this pass over the data, and count towards the time left."""
        self._title, self._steps, self._later, self._log_freq = title, steps, later_steps, max(log_freq, 1)
        self._silent = not verbose or launched()[0] != 0
        self._live = None if self._silent else _live_line()
        self._since = time.perf_counter()
        self._drawn_at = 0.0
        self._is_first = True
        self._timed_steps = self._timed_samples = 0
        self._unshown: str | None = None
        self.figures: dict[str, float] = {}  # shown until there are newer ones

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
        parts += [show(self.figures[name]) for name, show in _FIGURES.items() if name in self.figures]
        self._unshown = "  ".join(parts)
        if now - self._drawn_at > _REDRAW_SECONDS if self._live else self._is_first or step % self._log_freq == 0:
            self._drawn_at = now
            self._show()
        if self._is_first:
            self._is_first, self._since, self._timed_steps, self._timed_samples = False, now, 0, 0

    def _count(self, step: int) -> str:
        if not self._steps:
            return f"step {step}"
        filled = _BAR * step // self._steps
        bar = f"[{'=' * filled}{' ' * (_BAR - filled)}] " if self._live else ""
        return f"{bar}step {step}/{self._steps}"

    def _show(self) -> None:
        if self._unshown is not None and self._live:
            if not self._live.is_started:
                self._live.start()
                self._live.console.show_cursor()  # a rank that is killed could not bring it back
            self._live.update(Text(self._unshown, no_wrap=True, overflow="crop"), refresh=True)
        elif self._unshown is not None:
            print(self._unshown, flush=True)
        self._unshown = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        """End the line, so that what is printed next, a traceback too, starts on its own."""
        self._show()
        if self._live:
            self._live.stop()
