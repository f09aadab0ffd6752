"""Running the ops of `graph.primitives.collectives`."""

from collections.abc import Callable

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.runtime import collectives
from autostrategy.runtime.context import ExecutionContext


def _all_reduce(ctx: ExecutionContext, op: Op, term: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return collectives.all_reduce(ctx.group(axis), term, f"a sum over {axis}")


def _all_gather(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    axis, shard = op.attrs["axis"], op.attrs["_shard"]
    return collectives.all_gather(ctx.group(axis), part, shard, op.result.shape[shard.dim], f"a gather over {axis}")


def _reduce_scatter(ctx: ExecutionContext, op: Op, term: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return collectives.reduce_scatter(ctx.group(axis), term, op.attrs["_shard"], f"a sum over {axis}")


def _take_slice(ctx: ExecutionContext, op: Op, whole: Tensor) -> Tensor:
    return collectives.take_slice(ctx.group(op.attrs["axis"]), whole, op.attrs["_shard"])


def _on_first_rank(ctx: ExecutionContext, op: Op, whole: Tensor) -> Tensor:
    return tensors.full(whole.shape, 0, op.result.dtype) if ctx.axes.index(op.attrs["axis"]) else whole


INTRINSICS: dict[Intrinsic, Callable[..., Tensor]] = {
    Intrinsic.ALL_REDUCE: _all_reduce,
    Intrinsic.ALL_GATHER: _all_gather,
    Intrinsic.REDUCE_SCATTER: _reduce_scatter,
    Intrinsic.TAKE_SLICE: _take_slice,
    Intrinsic.ON_FIRST_RANK: _on_first_rank,
}
