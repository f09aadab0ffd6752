"""The code of each `Intrinsic`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op, Primitive
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.primitives.batch import WHOLE
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.primitives import batch, buckets, collectives, context, optimizer, python


def implementation(primitive: Primitive) -> Callable[..., Any]:
    return _INTRINSICS[primitive.run] if isinstance(primitive.run, Intrinsic) else primitive.run


def _start(ctx: ExecutionContext, op: Op, *args: Tensor) -> Future[Tensor]:
    primitive = op.impl.starts
    if primitive.fetches:
        return buckets.prefetch(ctx, op, *args)
    return ctx.start(primitive.thread, lambda there: implementation(primitive)(there, op, *args))


def _wait(ctx: ExecutionContext, op: Op, pending: Future[Tensor]) -> Tensor:
    if op.bucket is None:
        return pending.result()
    with buckets.counted(ctx, op, "fetch_wait"):
        return pending.result()


def _store(ctx: ExecutionContext, op: Op, buffer: Tensor, value: Tensor) -> None:
    if WHOLE in op.marks:  # the micro-batches that follow must read the old value too
        ctx.whole.stores[id(buffer)] = buffer, value
    elif ctx.micro_batch.real:
        tensors.store(buffer, value)


_INTRINSICS: dict[Intrinsic, Callable[..., Any]] = {
    Intrinsic.START: _start,
    Intrinsic.WAIT: _wait,
    Intrinsic.STORE: _store,
    **batch.INTRINSICS,
    **buckets.INTRINSICS,
    **collectives.INTRINSICS,
    **context.INTRINSICS,
    **optimizer.INTRINSICS,
    **python.INTRINSICS,
}
