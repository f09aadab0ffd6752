"""Changing how the ranks of a group hold a tensor: whole, in shards, or as terms of a sum."""

import math
from collections.abc import Sequence

import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import Group
from autostrategy.graph import Shard


def _rows(shape: Sequence[int], shard: Shard) -> tuple[int, list[int]]:
    """A whole tensor as a matrix: its rows, and the widths of the sections in each."""
    rows, unit = math.prod(shape[: shard.dim]), math.prod(shape[shard.dim + 1 :])
    widths = [section * unit for section in shard.sections or (shape[shard.dim],)]
    return (rows * len(widths), widths[:1]) if len(set(widths)) == 1 else (rows, widths)


def _dealt(whole: Tensor, shard: Shard, parts: int) -> tuple[Tensor, list[int]]:
    """`whole` as [rows, rank, the rank's elements of a row], and the shape of one rank's part."""
    shape = list(whole.shape)
    shape[shard.dim] = -(-shape[shard.dim] // parts)
    whole = tensors.resized(whole, shard.dim, shape[shard.dim] * parts)
    rows, widths = _rows(whole.shape, shard)
    if len(widths) == 1:
        return whole.reshape([rows, parts, -1]), shape
    sections = paddle.split(whole.reshape([rows, -1]), widths, axis=1)
    return paddle.concat([section.contiguous().reshape([rows, parts, -1]) for section in sections], axis=2), shape


def all_reduce(group: Group, term: Tensor, what: str) -> Tensor:
    total = term.clone()
    group.all_reduce(total, what)
    return total


def all_gather(group: Group, part: Tensor, shard: Shard, length: int, what: str) -> Tensor:
    """`length` is that of the whole dimension, without padding."""
    shape = list(part.shape)
    shape[shard.dim] *= group.size
    rows, widths = _rows(shape, shard)
    parts = tensors.empty([math.prod(shape)], tensors.dtype_name(part.dtype))
    group.all_gather(parts, part.reshape([-1]), what)
    dealt = parts.reshape([group.size, rows, -1]).transpose([1, 0, 2]).contiguous()
    if len(widths) > 1:
        sections = paddle.split(dealt, [width // group.size for width in widths], axis=2)
        dealt = paddle.concat([section.contiguous().reshape([rows, -1]) for section in sections], axis=1)
    return tensors.resized(dealt.reshape(shape), shard.dim, length)


def reduce_scatter(group: Group, term: Tensor, shard: Shard, what: str) -> Tensor:
    dealt, shape = _dealt(term, shard, group.size)
    flat = paddle.concat([dealt[:, rank] for rank in range(group.size)]).reshape([-1])
    # A copy, as the view would keep the other ranks' slices alive.
    return group.reduce_scatter(flat, what).clone().reshape(shape)


def take_slice(group: Group, whole: Tensor, shard: Shard) -> Tensor:
    dealt, shape = _dealt(whole, shard, group.size)
    return dealt[:, group.rank].contiguous().clone().reshape(shape)
