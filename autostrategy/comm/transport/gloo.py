"""The operations on gloo, which has no reduce-scatter or all-to-all, adds float16 wrongly and exits on some dtypes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import paddle

from autostrategy.backend import process_groups
from autostrategy.comm.transport.parts import longest_parts, parts_of
from autostrategy.comm.transport.reduce import elements, reduce_into

_SUMMED_BY_GLOO = frozenset({"float32", "float64", "int32", "int64"})
# Up to this size, one round in which everyone gets everything beats the many rounds of a ring.
_SMALL_BYTES = 4096
# The ring's scratch. Smaller pieces cost more in hand-overs than they gain from the cache.
_PIECE_BYTES = 4 << 20
# gloo's 30 s also limit a single transfer, so a long one goes in parts.
_TRANSFER_BYTES = 32 << 20


class Neighbour(NamedTuple):
    """A process group, and the index of the neighbour in it."""

    group: process_groups.ProcessGroup
    peer: int


def _pieces(array: np.ndarray, length: int) -> Iterator[np.ndarray]:
    return (array[start : start + length] for start in range(0, array.size, length))


def _message(array: np.ndarray) -> paddle.Tensor:
    return process_groups.as_tensor(array.view(np.uint8))


class GlooTransport:
    def __init__(
        self,
        process_group: process_groups.ProcessGroup,
        rank: int,
        size: int,
        connect_edges: Callable[[], tuple[Neighbour, Neighbour]],
    ) -> None:
        self._group, self._rank, self._size = process_group, rank, size
        self._connect_edges = connect_edges
        # gloo matches a send with a receive by the number of calls that each end has made on the process
        # group. Pairing ranks off keeps those equal; an odd ring cannot, and needs a group for each edge.
        self._ring: tuple[Neighbour, Neighbour] | None = None
        if size % 2 == 0:
            self._ring = (
                Neighbour(process_group, (rank - 1) % size),
                Neighbour(process_group, (rank + 1) % size),
            )

    def all_reduce(self, tensor: paddle.Tensor, op: str) -> None:
        dtype = process_groups.dtype_name(tensor)
        values = elements(process_groups.as_bytes(tensor), dtype)
        # Its sum is as fast as our ring or faster. Its maximum can lose a NaN.
        if op == "sum" and dtype in _SUMMED_BY_GLOO:
            self._group.all_reduce(tensor, process_groups.REDUCE_OPS[op], True)
            return
        even = values.size - values.size % self._size if values.nbytes > _SMALL_BYTES else 0
        if even:
            slices = values[:even].reshape(self._size, -1)
            self._reduce_round_ring(slices, dtype, op)
            self._gather(values[:even], slices[self._rank])
        if even < values.size:
            self._reduce_everywhere(values[even:], dtype, op)

    def reduce_scatter(self, flat: paddle.Tensor, own: paddle.Tensor) -> None:
        dtype = process_groups.dtype_name(flat)
        values = elements(process_groups.as_bytes(flat), dtype)
        if values.nbytes > _SMALL_BYTES:
            self._reduce_round_ring(values.reshape(self._size, -1), dtype, "sum")
        else:
            self._reduce_everywhere(values, dtype, "sum")

    def all_gather(self, out: paddle.Tensor, shard: paddle.Tensor) -> None:
        self._gather(process_groups.as_bytes(out), process_groups.as_bytes(shard))

    def all_to_all(self, out: paddle.Tensor, flat: paddle.Tensor, sizes: np.ndarray) -> None:
        """Each member scatters in turn, with its parts padded to one length."""
        leaving, arriving = parts_of(out, flat, sizes, self._rank)
        room = _TRANSFER_BYTES // self._size
        for root, longest in enumerate(longest_parts(sizes) * flat.element_size()):
            for start in range(0, longest, room):
                dealt = np.empty((self._size, min(room, longest - start)), np.uint8)
                for member, part in enumerate(leaving if root == self._rank else ()):
                    piece = part[start : start + room * (member != root)]  # its own part stays, and may be longer
                    dealt[member, : piece.size] = piece
                own = np.empty_like(dealt[0])
                self._group.scatter_tensor(_message(own), _message(dealt.reshape(-1)), root, True)
                if root != self._rank:
                    piece = arriving[root][start : start + room]
                    piece[:] = own[: piece.size]

    def broadcast(self, tensor: paddle.Tensor, root: int) -> None:
        self.broadcast_bytes(process_groups.as_bytes(tensor), root)

    def broadcast_bytes(self, memory: np.ndarray, root: int) -> None:
        for piece in _pieces(memory, _TRANSFER_BYTES):
            self._group.broadcast(_message(piece), root, True)

    def send(self, tensors: Sequence[paddle.Tensor], target: int) -> None:
        for tensor in tensors:
            for piece in _pieces(process_groups.as_bytes(tensor), _TRANSFER_BYTES):
                self._group.send(_message(piece), target, True)

    def recv(self, tensors: Sequence[paddle.Tensor], source: int) -> None:
        for tensor in tensors:
            for piece in _pieces(process_groups.as_bytes(tensor), _TRANSFER_BYTES):
                self._group.recv(_message(piece), source, True)

    def _gather(self, out: np.ndarray, shard: np.ndarray) -> None:
        self._group.all_gather_into_tensor(_message(out), _message(shard), True)

    def _reduce_everywhere(self, values: np.ndarray, dtype: str, op: str) -> None:
        """Every rank reduces all the values in the same order, and so gets the same bits."""
        gathered = np.empty(self._size * values.size, values.dtype)
        self._gather(gathered, values)
        reduce_into(values, list(gathered.reshape(self._size, -1)), dtype, op)

    def _reduce_round_ring(self, slices: np.ndarray, dtype: str, op: str) -> None:
        """Pass partial results to the right until each rank holds the whole reduction of its own slice."""
        self._ring = self._ring or self._connect_edges()
        left, right = self._ring
        length = _PIECE_BYTES // slices.itemsize
        scratch = np.empty(min(length, slices.shape[1]), slices.dtype)
        for step in range(1, self._size):
            outgoing, incoming = slices[self._rank - step], slices[(self._rank - step - 1) % self._size]
            for sent, kept in zip(_pieces(outgoing, length), _pieces(incoming, length)):
                received = scratch[: kept.size]
                # A send blocks until it is received, so neighbours take turns.
                if self._rank % 2 == 0:
                    right.group.send(_message(sent), right.peer, True)
                left.group.recv(_message(received), left.peer, True)
                if self._rank % 2 == 1:
                    right.group.send(_message(sent), right.peer, True)
                reduce_into(kept, [kept, received], dtype, op)
