"""The operations on an accelerator: NCCL's, or those of a plugin. The host only queues them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import process_groups, tensors
from autostrategy.comm import stream


class DeviceTransport:
    def __init__(self, process_group: process_groups.ProcessGroup, rank: int) -> None:
        self._group, self._rank = process_group, rank
        self.watch: Callable[[Any], None] = lambda task: None  # set for each operation, which it knows by name

    def _finish(self, *tasks: Any) -> None:
        for task in tasks:
            self.watch(task)
        stream.wait(tasks)

    def all_reduce(self, tensor: paddle.Tensor, op: str) -> None:
        # A sum of booleans is their "or", and NCCL would count them as bytes.
        op = "max" if tensor.dtype == paddle.bool else op
        self._finish(self._group.all_reduce(_real(tensor), process_groups.REDUCE_OPS[op], False))

    def reduce_scatter(self, flat: paddle.Tensor, own: paddle.Tensor) -> None:
        op = "max" if flat.dtype == paddle.bool else "sum"
        self._finish(self._group.reduce_scatter_tensor(_real(own), _real(flat), process_groups.REDUCE_OPS[op], False))

    def all_gather(self, out: paddle.Tensor, shard: paddle.Tensor) -> None:
        self._finish(self._group.all_gather_into_tensor(_real(out).reshape([-1]), _real(shard).reshape([-1]), False))

    def all_to_all(self, out: paddle.Tensor, flat: paddle.Tensor, sizes: np.ndarray) -> None:
        sizes = sizes * (1 + flat.is_complex())
        arriving, leaving = sizes[:, self._rank].tolist(), sizes[self._rank].tolist()
        self._finish(self._group.all_to_all_single(_real(out), _real(flat), arriving, leaving, False))

    def broadcast(self, tensor: paddle.Tensor, root: int) -> None:
        self._finish(self._group.broadcast(_real(tensor), root, False))

    def broadcast_bytes(self, memory: np.ndarray, root: int) -> None:
        tensor = tensors.from_numpy(memory)
        self.broadcast(tensor, root)
        if root != self._rank:
            memory[:] = tensors.to_numpy(tensor)

    def send(self, given: Sequence[paddle.Tensor], target: int) -> None:
        self._finish(*(self._group.send(_real(tensor), target, False) for tensor in given))

    def recv(self, given: Sequence[paddle.Tensor], source: int) -> None:
        self._finish(*(self._group.recv(_real(tensor), source, False) for tensor in given))


def _real(tensor: paddle.Tensor) -> paddle.Tensor:
    """NCCL has no complex types, so it gets a view of their parts."""
    return paddle.as_real(tensor).reshape([-1]) if tensor.is_complex() else tensor
