"""A lock that spares processes from filling one cache entry at once. A holder that stops cannot block the others."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_HEARTBEAT_SECONDS = 0.25
# A holder that is silent this long is stopped, frozen or in a debugger.
_PATIENCE_SECONDS = 3


@contextlib.contextmanager
def cache_lock(candidates: Sequence[Path], timeout: float) -> Iterator[None]:
    """Hold the first of these lock files that can be made, or go on without, which costs only the work done twice.

    The wait ends after `timeout` seconds even if the holder still runs.
    """
    with contextlib.ExitStack() as stack:
        for path in candidates:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                if _acquire(descriptor, timeout):
                    stack.enter_context(_held(descriptor, path))
                break
        yield


def _acquire(descriptor: int, timeout: float) -> bool:
    start = heard = time.monotonic()
    heartbeat = None
    while time.monotonic() < min(heard + _PATIENCE_SECONDS, start + timeout):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
        # Only a change counts, since hosts that share a folder may differ in their clocks.
        if (latest := os.fstat(descriptor).st_mtime_ns) != heartbeat:
            heartbeat, heard = latest, time.monotonic()
    return False


@contextlib.contextmanager
def _held(descriptor: int, path: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_HEARTBEAT_SECONDS):
                os.utime(descriptor)

    thread = threading.Thread(target=beat, name="autostrategy-cache-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not release it while a forked child lives
            path.unlink()
