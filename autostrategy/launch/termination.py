"""Putting off SIGTERM until training has reached a point at which it can be saved."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STATUS = 128 + signal.SIGTERM


class Termination:
    """The signal's handler. Launchers repeat the signal, so a second one changes nothing."""

    def __init__(self) -> None:
        self.is_requested, self._process = False, os.getpid()

    def __call__(self, *_: object) -> None:
        self.is_requested = True
        if os.getpid() != self._process:  # a fork of the script's own ends as it would have
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def deferred(termination: Termination) -> Iterator[None]:
    """The process ends after the block if it was asked to within. A script's own handler is left in place."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, termination)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is termination:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if termination.is_requested:
        sys.exit(STATUS)


def leave_to_parent() -> None:
    """For a data worker, which gets the signal with its rank, and whose death would fail that rank's last update."""
    if isinstance(signal.getsignal(signal.SIGTERM), Termination):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
