"""The operations of a backend that has them all, such as NCCL."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from autostrategy.backend import process_groups

# Any other backend has its operations composed.
COMPLETE_BACKENDS = frozenset({"nccl"})


class NcclTransport:
    def __init__(self, process_group: process_groups.ProcessGroup, rank: int) -> None:
        self._group, self._rank = process_group, rank

    def all_reduce(self, tensor: paddle.Tensor, op: str) -> None:
        # A sum of booleans is their "or", and NCCL would count them as bytes.
        op = "max" if tensor.dtype == paddle.bool else op
        self._group.all_reduce(tensor, process_groups.REDUCE_OPS[op], True)

    def reduce_scatter(self, flat: paddle.Tensor, own: paddle.Tensor) -> None:
        op = "max" if flat.dtype == paddle.bool else "sum"
        self._group.reduce_scatter_tensor(own, flat, process_groups.REDUCE_OPS[op], True)

    def all_gather(self, out: paddle.Tensor, shard: paddle.Tensor) -> None:
        self._group.all_gather_into_tensor(out, shard, True)

    def broadcast(self, tensor: paddle.Tensor, root: int) -> None:
        self._group.broadcast(tensor, root, True)

    def broadcast_bytes(self, memory: np.ndarray, root: int) -> None:
        tensor = process_groups.to_device(memory)
        self.broadcast(tensor, root)
        if root != self._rank:
            memory[:] = tensor.numpy()

    def send(self, tensors: Sequence[paddle.Tensor], target: int) -> None:
        for tensor in tensors:
            self._group.send(tensor, target, True)

    def recv(self, tensors: Sequence[paddle.Tensor], source: int) -> None:
        for tensor in tensors:
            self._group.recv(tensor, source, True)
