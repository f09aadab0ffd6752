"""Running the ops of `graph.primitives.batch`."""

from collections.abc import Callable
from typing import Any

from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.runtime import sample_rows
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.trial import blank


def _join_now(ctx: ExecutionContext, op: Op, tensor: Tensor) -> Tensor:
    """The dp ranks are at the same place in their only micro-batches."""
    whole, micro_batch = ctx.whole, ctx.micro_batch
    if not ctx.is_lost:
        whole.post(op, micro_batch, tensor)
    whole.join([op], micro_batch.group)
    if ctx.is_lost:
        return blank(op.result)
    joined = whole.read(op, micro_batch)
    whole.forget(op, micro_batch)
    return joined


def _post(ctx: ExecutionContext, op: Op, tensor: Tensor) -> tuple[()]:
    ctx.whole.post(op.attrs["_of"], ctx.micro_batch, tensor)
    return ()


def _read(ctx: ExecutionContext, op: Op) -> Tensor:
    return ctx.whole.read(op.attrs["_of"], ctx.micro_batch)


def _own_rows(ctx: ExecutionContext, op: Op, whole: Tensor) -> Tensor:
    rows, micro_batch = op.attrs["_rows"], ctx.micro_batch
    if rows.widths:
        return sample_rows.taken(whole, rows, ctx.offset, micro_batch.size)
    start, count = ctx.whole.span(op.attrs["_number"], micro_batch)
    own = sample_rows.taken(whole, rows, start, count * micro_batch.real)
    return own if micro_batch.real else sample_rows.spread(own, rows, 0, count)


def _spread_rows(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    rows = op.attrs["_rows"]
    return sample_rows.spread(part, rows, ctx.offset, op.result.shape[rows.axis] // sum(rows.widths))


def _scale_gradients(ctx: ExecutionContext, op: Op, gradient: Tensor) -> tuple[()]:
    ctx.training.correction = gradient.item() / ctx.training.loss_scale / op.attrs["_guess"]
    return ()


INTRINSICS: dict[Intrinsic, Callable[..., Any]] = {
    Intrinsic.BATCH_SUM: _join_now,
    Intrinsic.BATCH_GATHER: _join_now,
    Intrinsic.POST: _post,
    Intrinsic.READ: _read,
    Intrinsic.OWN_ROWS: _own_rows,
    Intrinsic.SPREAD_ROWS: _spread_rows,
    Intrinsic.SCALE_GRADIENTS: _scale_gradients,
}
