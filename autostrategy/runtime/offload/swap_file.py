"""Swap files that never outlive their process."""

import fcntl
import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress
from errno import EIO, ENOSPC
from pathlib import Path

_PREFIX, _SUFFIX = "autostrategy-", ".swap"
# A signal or a crash runs no exit handler, but it does close the pipe that this shell is reading.
_JANITOR = 'trap "" HUP INT TERM; read line; rm -f -- "$0"'


class SwapFile:
    """Its owner holds a lock on it, which tells it from the leftovers of a machine that went down."""

    def __init__(self, folder: str, rank: int) -> None:
        home = Path(folder).expanduser().absolute()
        home.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(home)
        self._descriptor, self.path = _create(home, f"{_PREFIX}rank{rank}-")
        self.nbytes = 0
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _close, os.getpid(), self._descriptor, self.path, janitor)

    def extend(self, nbytes: int, sparse: bool) -> int:
        """Add zeros, and return where they start. Unless they are sparse, their room on the disk is taken now."""
        start, self.nbytes = self.nbytes, self.nbytes + nbytes
        if not sparse and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, start, nbytes)
        else:
            os.ftruncate(self._descriptor, self.nbytes)
        return start

    def check_room(self) -> None:
        """Raise unless the sparse parts would fit the disk as it is now."""
        if self.nbytes - 512 * os.fstat(self._descriptor).st_blocks > shutil.disk_usage(self.path).free:
            raise OSError(ENOSPC, os.strerror(ENOSPC))

    def read(self, offset: int, memory: memoryview) -> None:
        while len(memory):
            count = os.preadv(self._descriptor, [memory], offset)
            if not count:
                raise OSError(EIO, "the file was cut short")
            offset, memory = offset + count, memory[count:]

    def write(self, offset: int, memory: memoryview) -> None:
        while len(memory):
            count = os.pwrite(self._descriptor, memory, offset)
            offset, memory = offset + count, memory[count:]


def _create(folder: Path, prefix: str) -> tuple[int, str]:
    while True:
        descriptor, path = tempfile.mkstemp(_SUFFIX, prefix, folder)
        with suppress(OSError):  # where nobody can lock, nobody removes leftovers either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.exists(path):
            return descriptor, path
        os.close(descriptor)  # another job took it for a leftover before it was locked


def _remove_leftovers(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}rank*{_SUFFIX}"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _close(owner: int, descriptor: int, path: str, janitor: "subprocess.Popen[bytes]") -> None:
    if os.getpid() == owner:  # and not a data loader's fork
        with suppress(OSError):
            os.unlink(path)
        os.close(descriptor)
        janitor.kill()
        janitor.communicate()
