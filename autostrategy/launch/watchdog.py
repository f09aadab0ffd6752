"""A small process that ends others when their launcher has gone.

A thread would not do: it cannot run while native code holds the interpreter's lock. Nor would the kernel's
parent-death signal, which stops at a wrapper shell. This file is also the watchdog's script, and imports only
the standard library so that it starts fast and stays small.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

# Between SIGTERM and SIGKILL, for a script's own handler.
GRACE_SECONDS = 5
_POLL_SECONDS = 0.2


class Process(NamedTuple):
    """The start time tells a process from a later owner of its id. It is empty for one that had already ended."""

    pid: int
    start: str

    @classmethod
    def of(cls, pid: int) -> Process:
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                state, *fields = stat.read().rpartition(b")")[2].decode().split()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return cls(pid, "")
        return cls(pid, "" if state == "Z" else fields[18])

    def is_alive(self) -> bool:
        return bool(self.start) and self == Process.of(self.pid)

    def send(self, number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


GONE = Process(0, "")


class Watchdog:
    """Once `launcher` has gone, ends the `targets` in order and prints `notice`. It exits with the last target."""

    def __init__(self, launcher: Process, targets: Sequence[Process], notice: str = "") -> None:
        self._line, theirs = socket.socketpair()
        processes = [f"{each.pid}:{each.start}" for each in (launcher, *targets)]
        with theirs:
            # In a session of its own, it outlives a signal to the launcher's process group.
            subprocess.run(
                [sys.executable, "-I", "-S", __file__, notice, *processes],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=None if notice else subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )

    def detach(self) -> None:
        """Leave the line to the kernel, which closes it as this process ends: the watchdog's cue to look."""
        self._line.detach()

    def join(self) -> None:
        """Wait for the watchdog to exit, after its last target has."""
        with self._line, contextlib.suppress(OSError):
            self._line.settimeout(2)
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)


def _watch(launcher: Process, targets: Sequence[Process], notice: str) -> None:
    pause = 0.001
    while launcher.is_alive():
        if not targets[-1].is_alive():
            return
        # The line closes just before its owner is gone, which spares the wait for the next look.
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS)
    if not targets[-1].is_alive():
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        for target in targets:
            target.send(number)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(target.is_alive() for target in targets) and time.monotonic() < deadline:
            time.sleep(0.01)
    # Last, and under an alarm, since the stream may be a full pipe that nobody reads.
    signal.alarm(1)
    with contextlib.suppress(OSError):
        os.write(2, notice.encode())


if __name__ == "__main__":
    # The fork leaves the rank with no child, which a script that waits for its children would wait for too.
    if os.fork():
        os._exit(0)
    _launcher, *_targets = (Process(int(pid), start) for pid, _, start in (arg.partition(":") for arg in sys.argv[2:]))
    _watch(_launcher, _targets, sys.argv[1])
