"""Finishing a save in a thread while training goes on. A process has at most one under way."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from autostrategy.checkpoint.shards import Entry, raw, storage
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.comm import Group, World
from autostrategy.errors import CheckpointError
from autostrategy.utils.sizes import show_bytes


class PendingSave:
    """What `save(background=True)` returns."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Whether this rank has nothing left to wait for."""
        return self._thread is None or not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is whole, or raise its error, once. Every rank must call it."""
        if self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error


_last = PendingSave()


def wait() -> None:
    """For the save that is under way, if there is one."""
    _last.wait()


@contextmanager
def finishing() -> Iterator[None]:
    """No save is under way when the block ends. The block's own error counts for more than the save's."""
    try:
        yield
    except BaseException:
        with suppress(Exception):
            wait()
        raise
    wait()


def start(work: Callable[[Group], None], job: World, note: Callable[[str], None]) -> PendingSave:
    """`work` gets a group of all ranks that training does not use. It must not touch the device."""
    global _last
    twin = _twin(job)
    twin.timeout = job.timeout
    group, pending = twin.group(tuple(range(job.size))), PendingSave()

    def run() -> None:
        try:
            work(group)
        except BaseException as error:
            pending._error = error
            note(f"a save in the background failed: {error}")  # the script may end without waiting

    # Not a daemon, so that the end of the script waits for it.
    pending._thread = threading.Thread(target=run, name="autostrategy-save", daemon=False)
    pending._thread.start()
    _last = pending
    return pending


@cache
def _twin(job: World) -> World:
    return job.apart()


# Copying into fresh memory takes several times as long, so a session keeps its block from one save to the next.
_blocks: "WeakKeyDictionary[Stateful, np.ndarray]" = WeakKeyDictionary()


def free_copy(session: Stateful) -> None:
    _blocks.pop(session, None)


def copied(session: Stateful, entries: Sequence[Entry]) -> list[Entry]:
    """The entries as they are now, in host memory."""
    sizes = [(part.stop - part.start) * storage(part.dtype).itemsize for part, _ in entries]
    if session in _blocks and len(_blocks[session]) != sum(sizes):
        free_copy(session)
    try:
        block = _blocks[session] = _blocks[session] if session in _blocks else np.empty(sum(sizes), np.uint8)
    except MemoryError:
        raise CheckpointError(
            f"a save in the background needs {show_bytes(sum(sizes))} of host memory on this rank, which it cannot "
            "get; save in the foreground"
        ) from None
    copies: list[Entry] = []
    at = 0
    for part, pieces in entries:
        start = at
        for piece in map(raw, pieces()):
            block[at : at + len(piece)] = piece
            at += len(piece)
        copies.append((part, partial(list, [block[start:at]])))
    return copies
