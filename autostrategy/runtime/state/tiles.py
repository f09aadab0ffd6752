"""Passing over a bucket's slots tile by tile, wherever they are kept."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import world
from autostrategy.graph.storage import TILE, Offload
from autostrategy.runtime.slots import OffloadedSlot
from autostrategy.runtime.state.buckets import BucketState

READING, WRITING = "swap reads", "swap writes"  # threads
_DEVICE_TILE = 1 << 26  # an accelerator pays for each launch


def iter_tiles(
    bucket_state: BucketState,
    changed: Collection[str],
    kind: Callable[[str], Any] | None = None,
    wanted: Collection[str] = (),
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Parts of the weights that this rank updates: a name, and that part of the slots that are `wanted`, or of all.

    The caller changes the slots named in `changed` in place. Neighbours of one `kind` may share a part.
    """
    slots = {name: bucket_state.slot(name) for name in wanted or bucket_state.specs}
    away = {name: slot for name, slot in slots.items() if isinstance(slot, OffloadedSlot)}
    staging = bucket_state.storage.staging or Offload()
    if not away:
        for member, start, stop in bucket_state.bucket.runs(bucket_state.start, bucket_state.stop, kind):
            for low, high in tiles(start, stop):
                yield member.name, {name: slot.read(low, high) for name, slot in slots.items()}
        return
    for start, stop, staged in _staged(
        away, changed, tiles(bucket_state.start, bucket_state.stop, staging.tile), staging
    ):
        for member, low, high in bucket_state.bucket.runs(start, stop, kind):
            parts = {name: tensors.window(tile, low - start, high - start) for name, tile in staged.items()}
            yield member.name, parts | {name: slot.read(low, high) for name, slot in slots.items() if name not in away}


def tiles(start: int, stop: int, length: int | None = None) -> list[tuple[int, int]]:
    length = length or (TILE if modes.device() == "cpu" else _DEVICE_TILE)
    return [(low, min(low + length, stop)) for low in range(start, stop, length)]


def _staged(
    slots: dict[str, OffloadedSlot], changed: Collection[str], ranges: list[tuple[int, int]], staging: Offload
) -> Iterator[tuple[int, int, dict[str, Tensor]]]:
    """Each range in turn, in a ring of buffers that are filled before it is yielded and written back after."""
    length = ranges[0][1] - ranges[0][0]
    ring = [
        {name: tensors.empty([length], slot.dtype) for name, slot in slots.items()} for _ in ranges[: staging.buffers]
    ]
    pending: dict[int, Future[None]] = {}  # the transfer that each buffer is in

    def buffer(index: int) -> dict[str, Tensor]:
        start, stop = ranges[index]
        return {name: tensors.window(flat, 0, stop - start) for name, flat in ring[index % len(ring)].items()}

    def load(index: int) -> None:
        for name, tile in buffer(index).items():
            slots[name].read_into(ranges[index][0], tile)

    def save(index: int) -> None:
        for name, tile in buffer(index).items():
            if name in changed:
                slots[name].write(ranges[index][0], tile)

    def settle(index: int) -> None:
        if transfer := pending.pop(index % len(ring), None):
            transfer.result()

    def start(work: Callable[[int], None], index: int, thread: str | None) -> None:
        settle(index)
        if thread:
            pending[index % len(ring)] = world().thread(thread).submit(partial(work, index))
        else:
            work(index)

    try:
        for index, (low, high) in enumerate(ranges):
            if index == 0 or not staging.read_ahead:
                start(load, index, None)
            if staging.read_ahead and index + 1 < len(ranges):
                start(load, index + 1, READING)
            settle(index)
            yield low, high, buffer(index)
            start(save, index, WRITING if staging.write_behind else None)
        for index in range(len(ring)):
            settle(index)
    finally:
        wait(pending.values())
