"""A rank lives no longer than its launcher, and ends when it is told to."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

    from autostrategy.launch.watchdog import Process

# Variables that only a launcher sets, for its ranks. One that a user may set by hand, such as RANK, would tie a
# script to the shell that started it. Slurm ends the tasks of a step by itself.
_PADDLE_MARK = "PADDLE_BACKUP_ENV_PATH"
_OTHER_MARKS = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_NODE_RANK", "MPI_LOCALRANKID")
_PADDLE_LAUNCHERS = {"paddle.distributed.launch", "paddle.distributed.fleet.launch", "fleetrun"}

_is_watched = False


def follow_launcher() -> None:
    """If a launcher started this process, see that it ends with that launcher. Other processes are left alone."""
    global _is_watched
    if _is_watched or "PADDLE_TRAINER_ID" not in os.environ or sys.platform != "linux":
        return
    from autostrategy.launch.watchdog import Process, Watchdog

    launcher, wrappers = _find_launcher()
    if launcher:
        notice = f"autostrategy: rank {os.environ['PADDLE_TRAINER_ID']} was ended because its launcher had gone\n"
        # Wrappers go first, or they would run their next command.
        Watchdog(launcher, [*wrappers, Process.of(os.getpid())], notice).detach()
        _is_watched = True


def restore_sigterm() -> None:
    """Remove Paddle's handler, which allocates to print a stack trace, and so deadlocks if it interrupts malloc.

    Python does not know of that handler, so a script's own is told apart and kept.
    """
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _find_launcher() -> tuple[Process | None, list[Process]]:
    """The launcher, if there is one, and the wrappers between it and this process, outermost first."""
    import multiprocessing

    import psutil

    from autostrategy.launch.watchdog import GONE, Process

    if parent := multiprocessing.parent_process():  # as under paddle.distributed.spawn
        return Process.of(parent.pid or 0), []
    mark = next((name for name in (_PADDLE_MARK, *_OTHER_MARKS) if name in os.environ), None)
    chain = [psutil.Process()]
    starter = None
    with contextlib.suppress(psutil.NoSuchProcess):
        for ancestor in chain[0].parents():
            with contextlib.suppress(psutil.AccessDenied):  # sudo, or init
                if _PADDLE_LAUNCHERS & {Path(word).name for word in ancestor.cmdline()}:
                    return Process.of(ancestor.pid), [Process.of(each.pid) for each in chain[:0:-1]]
                if mark and ancestor.environ().get(mark) != os.environ[mark]:
                    starter = ancestor
                    break
                chain += [ancestor] if mark else []
    wrappers = [Process.of(each.pid) for each in chain[:0:-1]]
    if mark == _PADDLE_MARK and _is_orphan(chain[-1], starter):
        return GONE, wrappers
    return (Process.of(starter.pid) if starter else None), wrappers


def _is_orphan(top: psutil.Process, parent: psutil.Process | None) -> bool:
    """Whether Paddle's launcher started `top` and died before this process could look for it.

    It gives each rank a session, and a log that it keeps open itself.
    """
    log = {path for descriptor, path in _open_files(top) if descriptor == 1 and Path(path).match("workerlog.*")}
    # In a container with process ids of its own, the launcher is out of sight.
    if not log or top.pid == 1 or os.getsid(0) != top.pid or not top.ppid():
        return False
    return parent is None or log.isdisjoint(path for _, path in _open_files(parent))


def _open_files(process: psutil.Process) -> list[tuple[int, str]]:
    import psutil

    try:
        return [(file.fd, file.path) for file in process.open_files()]
    except psutil.Error:
        return []
