"""Running the ops of `graph.primitives.buckets`."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import Group
from autostrategy.graph import Op
from autostrategy.graph.dtypes import is_float
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.mesh import PIPELINE, WORLD
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.state.tiles import READING


def _accumulate(ctx: ExecutionContext, op: Op, grad: Tensor) -> None:
    target, is_first = ctx.gradient(op)
    (tensors.assign if is_first else tensors.add_into)(target, grad)


def _reduce(ctx: ExecutionContext, op: Op, work: Callable[[Group], None]) -> None:
    state, axis = ctx.bucket_state(op), op.attrs["axis"]
    if not op.impl.background:
        state.wait()
        work(ctx.axes.stages(ctx.state.layout.owners(state.bucket)) if axis == PIPELINE else ctx.group(axis))
        return
    before = state.reducing

    def in_background(there: ExecutionContext) -> None:
        if before is not None:
            before.result()  # it is done, as the thread keeps order, but it may have failed
        with ctx.state.profiler.traced(op.kind, bucket=state.bucket):
            work(there.group(axis))

    state.reducing = ctx.start(op.impl.thread, in_background)


def _all_reduce(ctx: ExecutionContext, op: Op) -> None:
    if ctx.is_last:
        _reduce(ctx, op, ctx.bucket_state(op).all_reduce)


def _reduce_scatter(ctx: ExecutionContext, op: Op) -> None:
    state = ctx.bucket_state(op)
    if ctx.is_last or not op.once:
        if state.storage.shard_grads:
            # Each reduction in flight holds a whole buffer, so let the one before end first.
            for other in ctx.state.buckets.values():
                other.wait()
        grads = [state.take_grads()]
        _reduce(ctx, op, lambda group: state.reduce_scatter(grads.pop(), group))


def counted(ctx: ExecutionContext, op: Op, event: str) -> AbstractContextManager[None]:
    way, bucket = "forward" if op.role == "forward" else "backward", op.attrs["bucket"]
    return ctx.state.profiler.counted(f"{way}_{event}", bucket.numel, bucket=bucket)


def _fetcher(ctx: ExecutionContext, op: Op, brought: Future[Tensor] | None) -> Callable[[], Tensor]:
    return brought.result if brought else ctx.bucket_state(op).fetcher()


def _filled(ctx: ExecutionContext, op: Op, whole: Tensor) -> Tensor:
    with counted(ctx, op, "all_gather"):
        return ctx.bucket_state(op).gather(whole, ctx.group(op.attrs["bucket"].shard_axis))


def _gather(ctx: ExecutionContext, op: Op, brought: Future[Tensor] | None = None) -> Tensor:
    with counted(ctx, op, "fetch_submit"):
        fetch = _fetcher(ctx, op, brought)
    with counted(ctx, op, "fetch_wait"):
        return _filled(ctx, op, fetch())


def prefetch(ctx: ExecutionContext, op: Op, brought: Future[Tensor] | None = None) -> Future[Tensor]:
    """The start of a gather. Its buffer is allocated here, by the thread that will free it."""
    with counted(ctx, op, "prefetch_submit"):
        fetch = _fetcher(ctx, op, brought)
        return ctx.start(op.impl.thread, lambda there: _filled(there, op, fetch()))


def _bring(ctx: ExecutionContext, op: Op) -> Future[Tensor]:
    return ctx.axes.world.thread(READING).submit(ctx.bucket_state(op).fetcher())


def _share(ctx: ExecutionContext, op: Op) -> None:
    state = ctx.bucket_state(op)
    if not ctx.training.skipped:
        slot = state.slot("param")
        state.gather(slot.read(0, slot.stop), ctx.group(op.attrs["bucket"].shard_axis))


def _average_buffers(ctx: ExecutionContext, op: Op) -> None:
    """Each rank's batch-norm statistics count by its samples. float64 leaves equal values as they are."""
    axes = ctx.axes
    buffers: list[Tensor] = [ctx.state.value(name) for name in op.attrs["buffers"]]
    shares = [ctx.rank_share * (axes.has_first_copy() and axes.stage == writer) for writer in op.attrs["_writers"]]
    parts = [tensors.to_numpy(b).ravel() * np.float64(s) if s else np.zeros(b.size) for b, s in zip(buffers, shares)]
    flat = tensors.from_numpy(np.concatenate(parts))
    ctx.group(WORLD).all_reduce(flat, "the average of the buffers")
    for buffer, mean in zip(buffers, np.split(tensors.to_numpy(flat), np.cumsum([part.size for part in parts]))):
        exact = is_float(tensors.dtype_name(buffer.dtype))
        tensors.assign(buffer, tensors.from_numpy(mean if exact else mean.round()))


INTRINSICS: dict[Intrinsic, Callable[..., Tensor]] = {
    Intrinsic.ACCUMULATE: _accumulate,
    Intrinsic.ALL_REDUCE_GRADS: _all_reduce,
    Intrinsic.REDUCE_SCATTER_GRADS: _reduce_scatter,
    Intrinsic.GATHER_WEIGHTS: _gather,
    Intrinsic.SHARE_WEIGHTS: _share,
    Intrinsic.BRING_WEIGHTS: _bring,
    Intrinsic.AVERAGE_BUFFERS: _average_buffers,
}
