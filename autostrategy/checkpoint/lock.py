"""One job at a time writes to a folder, and a second is told who the first is."""

import fcntl
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autostrategy.checkpoint import manifest, rotation
from autostrategy.checkpoint.collective_io import on_first
from autostrategy.comm import Group
from autostrategy.errors import CheckpointError

_LONGEST = 400  # characters of a holder's description
_held: dict[Path, int] = {}  # the descriptor of each lock file that this process holds


@contextmanager
def locked(group: Group, folder: Path) -> Iterator[None]:
    """Make `folder` and keep other jobs out of it. Every rank must enter, and may enter again within."""
    with ExitStack() as stack:
        on_first(group, f"making and locking {folder}", lambda: stack.enter_context(_holding(folder)))
        yield


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    # The job that holds a save_dir also replaces and deletes the checkpoints in it.
    if rotation.is_member(folder) and (folder.parent / manifest.LOCK).exists():
        folder = folder.parent
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / manifest.LOCK
    if path in _held:
        yield
        return
    try:
        _take(path, folder)
        yield
    finally:
        if (descriptor := _held.pop(path, None)) is not None:
            with suppress(OSError):
                if _is_at(descriptor, path):
                    path.unlink()
            os.close(descriptor)


def _take(path: Path, folder: Path) -> None:
    while True:
        is_anothers = path.exists() and not os.access(path, os.W_OK)
        descriptor = os.open(path, (os.O_RDONLY if is_anothers else os.O_RDWR) | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = _holder(descriptor)
            os.close(descriptor)
            raise CheckpointError(
                f"{folder} is in use by {holder}; wait for that job or end it, or save to another folder"
            ) from None
        except OSError:
            pass  # this file system has no locks
        if _is_at(descriptor, path):
            break
        os.close(descriptor)  # its holder removed it between our opening and locking it
    _held[path] = descriptor
    since, command = time.strftime("%Y-%m-%d %H:%M:%S %Z"), shlex.join(sys.orig_argv)
    with suppress(OSError):  # the lock holds without it
        os.ftruncate(descriptor, 0)
        os.write(descriptor, os.fsencode(f"process {os.getpid()} on {socket.gethostname()} since {since} ({command})"))


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _holder(descriptor: int) -> str:
    text = os.pread(descriptor, _LONGEST + 1, 0).decode(errors="replace")
    shown = repr(text[:_LONGEST])[1:-1] + ("...)" if len(text) > _LONGEST else "")
    return shown or "another job, which has just started"


def _let_go_in_fork() -> None:
    """A fork shares the lock, so a data loader's worker would keep it after its parent's death."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_let_go_in_fork)
