"""Collective operations of a set of ranks."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import process_groups, tensors
from autostrategy.backend.process_groups import nbytes, numel
from autostrategy.comm.channel import Channel


def describe(tensor: paddle.Tensor) -> str:
    """What the ranks must agree on about a tensor, which is checked to be contiguous."""
    if numel(tensor) and not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor, got shape {tensor.shape} with strides {tensor.strides}")
    return f"{numel(tensor)} {process_groups.dtype_name(tensor)}"


class Group:
    """Ranks that make the same calls in the same order. `rank` is this one's index among them.

    Tensors are contiguous and are written in place. `what` names the operation in errors, and must be the
    same on all members.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, channel: Channel | None, count: Callable[[int], None]):
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self._channel, self._count = channel, count

    def __repr__(self) -> str:
        return f"Group(ranks={self.ranks})"

    def barrier(self, what: str) -> None:
        if self._channel:
            self._channel.meet(what, "barrier")

    def all_reduce(self, tensor: paddle.Tensor, what: str, op: str = "sum") -> None:
        """Leave the same bits on every member."""
        if op not in process_groups.REDUCE_OPS:
            raise ValueError(f'op must be "sum" or "max", not {op!r}')
        details = f"all_reduce, {op} of {describe(tensor)}"
        if channel := self._channel_for(tensor, what, details):
            if channel.fits_meeting(tensor):
                channel.reduce_in_meeting(tensor, op, what, details)
            else:
                with channel.transfer(what, details) as transport:
                    transport.all_reduce(tensor, op)
            self._count(2 * nbytes(tensor) * (self.size - 1) // self.size)

    def reduce_scatter(self, flat: paddle.Tensor, what: str) -> paddle.Tensor:
        """Sum `flat`, and return the view of this member's slice of it. The other slices are clobbered."""
        if len(flat.shape) != 1 or numel(flat) % self.size:
            raise ValueError(f"expected a flat tensor that divides into {self.size}, got shape {flat.shape}")
        details = f"reduce_scatter of {describe(flat)}"
        channel = self._channel_for(flat, what, details)
        if not channel:
            return flat
        length = numel(flat) // self.size
        with channel.transfer(what, details) as transport:
            own = process_groups.view(flat, self.rank * length, (self.rank + 1) * length)
            transport.reduce_scatter(flat, own)
        self._count(nbytes(own) * (self.size - 1))
        return own

    def all_gather(self, out: paddle.Tensor, shard: paddle.Tensor, what: str) -> None:
        """Fill `out` with the members' shards in order. `shard` may be this member's own slice of `out`."""
        if out.dtype != shard.dtype or numel(out) != numel(shard) * self.size:
            raise ValueError(f"{self.size} shards of {describe(shard)} do not make {describe(out)}")
        details = f"all_gather of {describe(shard)} into {describe(out)}"
        if channel := self._channel_for(out, what, details):
            with channel.transfer(what, details) as transport:
                transport.all_gather(out, shard)
            self._count(nbytes(shard) * (self.size - 1))
        elif numel(out) and out.data_ptr() != shard.data_ptr():
            process_groups.copy_into(out, shard)

    def all_to_all(self, flat: paddle.Tensor, sizes: np.ndarray, what: str) -> paddle.Tensor:
        """Member i sends the next `sizes[i, j]` elements to member j. Returns those that arrive, by their senders."""
        # Paddle divides by a tensor's length, and takes an empty part for the whole.
        if sizes.shape != (self.size, self.size) or sizes.min() < 1 or numel(flat) != sizes[self.rank].sum():
            raise ValueError(f"{describe(flat)} cannot be sent in parts of {sizes.tolist()}")
        if not self._channel:
            return flat
        dtype = process_groups.dtype_name(flat)
        out = tensors.empty([int(sizes[:, self.rank].sum())], dtype)
        with self._channel.transfer(what, f"all_to_all of {sizes.sum()} {dtype}") as transport:
            transport.all_to_all(out, flat, sizes)
        self._count(int(numel(flat) - sizes[self.rank, self.rank]) * flat.element_size())
        return out

    def broadcast(self, tensor: paddle.Tensor, root_index: int, what: str) -> None:
        if not 0 <= root_index < self.size:
            raise ValueError(f"root_index counts within the group of {self.size}, so it cannot be {root_index}")
        details = f"broadcast of {describe(tensor)} from rank {self.ranks[root_index]}"
        if channel := self._channel_for(tensor, what, details):
            with channel.transfer(what, details) as transport:
                transport.broadcast(tensor, root_index)
            self._count_broadcast(nbytes(tensor), root_index)

    def exchange(self, value: Any, what: str) -> list[Any]:
        """Every member's value, as it comes back from JSON. For small values: all pass through one member."""
        body = json.dumps(value).encode()
        bodies = self._channel.meet(what, "exchange", body) if self._channel else [body]
        return [json.loads(body) for body in bodies]

    def gather_arrays(self, arrays: Sequence[np.ndarray], what: str) -> list[list[np.ndarray]]:
        """Copies of every member's arrays, which may differ in number, shape and dtype."""
        arrays = [np.array(array, order="C") for array in arrays]
        for array in arrays:
            if array.dtype.kind in "OV":
                raise ValueError(f"cannot send an array of dtype {array.dtype}")
        if not self._channel:
            return [arrays]
        with self._channel.lock:
            layouts = self.exchange([(array.dtype.str, array.shape) for array in arrays], what)
            gathered = [
                arrays if member == self.rank else [np.empty(shape, dtype) for dtype, shape in layout]
                for member, layout in enumerate(layouts)
            ]
            total = sum(array.nbytes for theirs in gathered for array in theirs)
            if total and self._channel.prefers_meeting(total):
                bodies = self._channel.meet(what, "gather_arrays", b"".join(array.tobytes() for array in arrays))
                for body, theirs in zip(map(io.BytesIO, bodies), gathered):
                    for array in theirs:
                        body.readinto(array.reshape(-1).view(np.uint8).data)
            elif total:
                with self._channel.transfer(what, "gather_arrays") as transport:
                    for member, theirs in enumerate(gathered):
                        for array in theirs:
                            if array.nbytes:
                                transport.broadcast_bytes(array.reshape(-1).view(np.uint8), member)
                                self._count_broadcast(array.nbytes, member)
        return gathered

    def _channel_for(self, tensor: paddle.Tensor, what: str, details: str) -> Channel | None:
        """The channel, if there is data to move. Members with none still meet, in case another has some."""
        if self._channel and not numel(tensor):
            self._channel.meet(what, details)
            return None
        return self._channel

    def _count_broadcast(self, size: int, root_index: int) -> None:
        # Round a ring, every member but the last passes the data on.
        if (self.rank + 1) % self.size != root_index:
            self._count(size)
