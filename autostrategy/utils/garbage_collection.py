"""Keep the garbage collector out of the loops that build long schedules and large graphs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Ops, actions and spans form no cycles, yet rescanning them takes over a third of a long build."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
