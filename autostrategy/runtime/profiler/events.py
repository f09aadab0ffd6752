"""Counting and timing the movements of weights, and recording spans for a trace."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from autostrategy.comm import launched

_FETCHES = ("fetch_submit", "fetch_wait", "prefetch_submit", "all_gather")
_EVENTS = (*(f"{way}_{event}" for way in ("forward", "backward") for event in _FETCHES), "swap_read", "swap_write")
_NOTHING = nullcontext()


@dataclass
class Event:
    count: int = 0
    elements: int = 0
    seconds: float = 0.0


class Span(NamedTuple):
    name: str
    thread: str
    start: float
    stop: float
    details: dict[str, Any]


class Profiler:
    """`events` has this rank's totals by name. While the profiler is off it is empty, and no clock is read."""

    def __init__(self, enabled: bool = False, tracing: bool = False) -> None:
        self._enabled, self._tracing = enabled, enabled and tracing
        self._lock = threading.Lock()
        self._spans: list[Span] = []
        self.reset_events()

    def reset_events(self) -> None:
        self.events = {name: Event() for name in _EVENTS if self._enabled}

    def log_events(self) -> str:
        """The events as a table, which rank 0 also prints to standard error."""
        lines = [f"{'event':<26}{'count':>8}{'elements':>16}{'total ms':>12}{'mean ms':>10}"]
        for name, event in self.events.items():
            total = 1000 * event.seconds
            lines.append(
                f"{name:<26}{event.count:>8}{event.elements:>16,}{total:>12.2f}{total / (event.count or 1):>10.3f}"
            )
        table = "\n".join(lines) if self._enabled else "the profiler is off; set profiler.enable in the strategy"
        if launched()[0] == 0:
            print(table, file=sys.stderr)
        return table

    def counted(self, event: str, elements: int, **details: Any) -> AbstractContextManager[None]:
        return self._timed(event, {"elements": elements, **details}, True) if self._enabled else _NOTHING

    def traced(self, name: str, **details: Any) -> AbstractContextManager[None]:
        """A span for the trace alone."""
        return self._timed(name, details, False) if self._tracing else _NOTHING

    def take_spans(self) -> list[Span]:
        with self._lock:
            spans, self._spans = self._spans, []
        return spans

    @contextmanager
    def _timed(self, name: str, details: dict[str, Any], counts: bool) -> Iterator[None]:
        start = perf_counter()
        yield
        stop = perf_counter()
        with self._lock:
            if counts:
                event = self.events[name]
                event.count += 1
                event.elements += details["elements"]
                event.seconds += stop - start
            if self._tracing:
                self._spans.append(Span(name, threading.current_thread().name, start, stop, details))
