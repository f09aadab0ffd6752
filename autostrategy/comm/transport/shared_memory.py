"""The operations between CPU ranks of one host, through shared memory.

Data moves in rounds: each member fills its own slot, all meet, and each reads the others'. Rounds alternate between two
sets of slots, so a set is written again only after a meeting that all its readers have reached. Meetings are the only
waits, which leaves timeouts and lost peers to them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle

from autostrategy.backend import process_groups
from autostrategy.comm.transport.parts import longest_parts, parts_of
from autostrategy.comm.transport.reduce import elements, reduce_into

_LINE = 64
# One set of slots. Smaller ones cost more in meetings than they gain from the cache.
_SET_BYTES = 4 << 20
# Up to this size, one round in which everyone reads everything beats a scatter and a gather.
_SMALL_BYTES = 1 << 16


def segment_bytes(size: int) -> int:
    """A slot divides into whole cache lines for each member."""
    return 2 * size * size * max(_SET_BYTES // (size * size * _LINE), _LINE) * _LINE


def _spans(count: int, length: int) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, count, length))


def _packed(tensors: Sequence[paddle.Tensor], room: int) -> Iterator[list[tuple[slice, np.ndarray]]]:
    """The tensors' bytes end to end, a slot at a time: each part with its place in the slot."""
    parts: list[tuple[slice, np.ndarray]] = []
    used = 0
    for rest in map(process_groups.as_bytes, tensors):
        while rest.size:
            if used == room:
                yield parts
                parts, used = [], 0
            part, rest = rest[: room - used], rest[room - used :]
            parts.append((slice(used, used + part.size), part))
            used += part.size
    yield parts


class SharedMemoryTransport:
    """Every operation holds at least one meeting, by calling `meet`, which the channel sets."""

    meet: Callable[[], object]

    def __init__(self, memory: np.ndarray, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._slots, self._spare = memory.reshape(2, size, -1)
        self._room = self._slots.shape[1]
        self._others = [(rank + step) % size for step in range(1, size)]

    def all_reduce(self, tensor: paddle.Tensor, op: str) -> None:
        dtype = process_groups.dtype_name(tensor)
        values = elements(process_groups.as_bytes(tensor), dtype)
        even = values.size - values.size % self._size if self._size > 2 and values.nbytes > _SMALL_BYTES else 0
        if even:
            slices = values[:even].reshape(self._size, -1)
            self._scatter(slices, dtype, op)
            self._gather(slices.view(np.uint8))
        self._reduce_everywhere(values[even:], dtype, op)

    def reduce_scatter(self, flat: paddle.Tensor, own: paddle.Tensor) -> None:
        dtype = process_groups.dtype_name(flat)
        self._scatter(elements(process_groups.as_bytes(flat), dtype).reshape(self._size, -1), dtype, "sum")

    def all_gather(self, out: paddle.Tensor, shard: paddle.Tensor) -> None:
        slices = process_groups.as_bytes(out).reshape(self._size, -1)
        if shard.data_ptr() != out.data_ptr() + self._rank * slices.shape[1]:
            slices[self._rank] = process_groups.as_bytes(shard)
        self._gather(slices)

    def all_to_all(self, out: paddle.Tensor, flat: paddle.Tensor, sizes: np.ndarray) -> None:
        leaving, arriving = parts_of(out, flat, sizes, self._rank)
        room = self._room // len(self._others)  # for each reader, in the order of the writer's others
        for span in _spans(longest_parts(sizes).max() * flat.element_size(), room):
            for step, other in enumerate(self._others):
                piece, start = leaving[other][span], step * room
                self._slots[self._rank, start : start + piece.size] = piece
            slots = self._round()
            for step, other in enumerate(reversed(self._others)):
                piece, start = arriving[other][span], step * room
                piece[:] = slots[other, start : start + piece.size]

    def broadcast(self, tensor: paddle.Tensor, root: int) -> None:
        self.broadcast_bytes(process_groups.as_bytes(tensor), root)

    def broadcast_bytes(self, memory: np.ndarray, root: int) -> None:
        for span in _spans(memory.size, self._room):
            piece = memory[span]
            if root == self._rank:
                self._slots[root, : piece.size] = piece
            slots = self._round()
            if root != self._rank:
                piece[:] = slots[root, : piece.size]

    def send(self, tensors: Sequence[paddle.Tensor], target: int) -> None:
        for parts in _packed(tensors, self._room):
            for place, part in parts:
                self._slots[self._rank, place] = part
            self._round()

    def recv(self, tensors: Sequence[paddle.Tensor], source: int) -> None:
        for parts in _packed(tensors, self._room):
            slots = self._round()
            for place, part in parts:
                part[:] = slots[source, place]

    def _round(self) -> np.ndarray:
        """The slots that the members have filled."""
        self.meet()
        self._slots, self._spare = self._spare, self._slots
        return self._spare

    def _reduce_everywhere(self, values: np.ndarray, dtype: str, op: str) -> None:
        """Every member reduces all the values in the same order, and so gets the same bits."""
        for span in _spans(values.size, self._room // values.itemsize):
            piece = values[span]
            self._slots[self._rank, : piece.nbytes] = piece.view(np.uint8)
            parts = list(elements(self._round()[:, : piece.nbytes], dtype))
            if self._rank < 2:  # the first two are read before anything is written
                parts[self._rank] = piece
            reduce_into(piece, parts, dtype, op)

    def _scatter(self, slices: np.ndarray, dtype: str, op: str) -> None:
        """Each member reduces its own slice."""
        shape = self._size, self._size, -1  # writer, reader, values
        for span in _spans(slices.shape[1], self._room // self._size // slices.itemsize):
            own, outgoing = slices[self._rank, span], elements(self._slots, dtype).reshape(shape)
            for other in self._others:
                outgoing[self._rank, other, : own.size] = slices[other, span]
            incoming = elements(self._round(), dtype).reshape(shape)
            reduce_into(own, [own, *(incoming[other, self._rank, : own.size] for other in self._others)], dtype, op)

    def _gather(self, slices: np.ndarray) -> None:
        for span in _spans(slices.shape[1], self._room):
            own = slices[self._rank, span]
            self._slots[self._rank, : own.size] = own
            slots = self._round()
            for other in self._others:
                slices[other, span] = slots[other, : own.size]
