"""Running the ops of `graph.primitives.context`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.mesh import CONTEXT
from autostrategy.graph.primitives.context import Places
from autostrategy.runtime.context import ExecutionContext


class _Axis(NamedTuple):
    dim: int
    places: Places | None  # heads divide evenly, and mp may have left fewer of them than the graph had


def _positions(op: Op) -> _Axis:
    return _Axis(op.attrs["dim"], op.attrs["_places"])


def _only(op: Op) -> _Axis:
    return _positions(op) if "dim" in op.attrs else _Axis(op.attrs["heads"], None)


def _sizes(shape: Sequence[int], dim: int) -> tuple[int, int]:
    return math.prod(shape[:dim]), math.prod(shape[dim + 1 :])


def _zeros(like: Tensor, dim: int, length: int) -> Tensor:
    return tensors.full([*like.shape[:dim], length, *like.shape[dim + 1 :]], 0, tensors.dtype_name(like.dtype))


def _among_zeros(tensor: Tensor, dim: int, before: int, after: int) -> Tensor:
    parts = [_zeros(tensor, dim, before)] * bool(before) + [tensor] + [_zeros(tensor, dim, after)] * bool(after)
    return paddle.concat(parts, dim) if before or after else tensor


def _by_rank(op: Op, whole: Tensor, axis: _Axis, ranks: int) -> Tensor:
    """Padded, as [what lies before the axis, and a rank's slots along it; the ranks; what lies after]."""
    dim, places = axis
    if places and (extra := -(-places.total // ranks) * ranks - places.length):
        if op.attrs.get("_is_gradient"):
            whole = _among_zeros(whole, dim, places.start, extra - places.start)
        else:
            nearest = (np.arange(places.length + extra) - places.start).clip(0, places.length - 1)
            whole = tensors.take(whole, tensors.from_numpy(nearest), dim)
    return whole.reshape([-1, ranks, _sizes(whole.shape, dim)[1]])


def _joined(by_rank: Tensor, part: Sequence[int], axis: _Axis) -> Tensor:
    """The reverse of `_by_rank`. `part` is the shape of what each rank has."""
    (dim, places), shape = axis, list(part)
    shape[dim] *= by_rank.shape[1]
    whole = by_rank.reshape(shape)
    if places and places.length != shape[dim]:
        return paddle.slice(whole, [dim], [places.start], [places.start + places.length]).contiguous()
    return whole


def _turned(tensor: Tensor) -> Tensor:
    return tensor.transpose([1, 0, 2]).contiguous()


def _from_ranks(flat: Tensor, part: Sequence[int], axis: _Axis) -> Tensor:
    inner = _sizes(part, axis.dim)[1]
    return _joined(_turned(flat.reshape([-1, math.prod(part) // inner, inner])), part, axis)


def _deal(ctx: ExecutionContext, op: Op, whole: Tensor) -> Tensor:
    rank, by_rank = ctx.axes.index(CONTEXT), _by_rank(op, whole, _only(op), ctx.axes.mesh.cp)
    return paddle.slice(by_rank, [1], [rank], [rank + 1]).contiguous().clone().reshape(op.result.shape)


def _undeal(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    rank, axis = ctx.axes.index(CONTEXT), _only(op)
    own = part.reshape([-1, 1, _sizes(part.shape, axis.dim)[1]])
    return _joined(_among_zeros(own, 1, rank, ctx.axes.mesh.cp - rank - 1), part.shape, axis)


def _join(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    group = ctx.group(CONTEXT)
    flat = tensors.empty([group.size * math.prod(part.shape)], op.result.dtype)
    group.all_gather(flat, part.reshape([-1]), "a gather over cp")
    return _from_ranks(flat, part.shape, _only(op))


def _sum_and_deal(ctx: ExecutionContext, op: Op, term: Tensor) -> Tensor:
    group = ctx.group(CONTEXT)
    by_rank = _by_rank(op, term, _only(op), group.size)
    flat = (_turned(by_rank) if by_rank.shape[0] > 1 else by_rank.clone()).reshape([-1])
    return group.reduce_scatter(flat, "a sum over cp").clone().reshape(op.result.shape)


def _redeal(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    group, axes = ctx.group(CONTEXT), (_Axis(op.attrs["heads"], None), _positions(op))
    dealt, joined = axes if op.attrs["to"] == "heads" else axes[::-1]
    flat = _turned(_by_rank(op, part, dealt, group.size)).reshape([-1])
    shape = [op.result.shape[dim] if dim == dealt.dim else size for dim, size in enumerate(part.shape)]
    flat = group.all_to_all(flat, np.full((group.size, group.size), math.prod(shape)), "an exchange over cp")
    return _from_ranks(flat, shape, joined)


def _zero_padding(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    dim, (count, _, start), slots = op.attrs["dim"], op.attrs["_places"], part.shape[op.attrs["dim"]]
    own = range(ctx.axes.index(CONTEXT), start + count, ctx.axes.mesh.cp)
    first, stop = len(range(own.start, start, own.step)), len(own)
    if first >= stop:
        return _zeros(part, dim, slots)
    real = part if stop - first == slots else paddle.slice(part, [dim], [first], [stop]).contiguous()
    return _among_zeros(real, dim, first, slots - stop)


INTRINSICS: dict[Intrinsic, Callable[..., Tensor]] = {
    Intrinsic.DEAL: _deal,
    Intrinsic.UNDEAL: _undeal,
    Intrinsic.JOIN: _join,
    Intrinsic.SUM_AND_DEAL: _sum_and_deal,
    Intrinsic.REDEAL: _redeal,
    Intrinsic.ZERO_PADDING: _zero_padding,
}
