"""Summing gradients over the ranks that hold copies or shards of a weight."""

from collections.abc import Callable
from typing import Any

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Bucket, Graph, Mesh, Op, Primitive
from autostrategy.graph.dtypes import ITEMSIZE
from autostrategy.graph.mesh import DATA
from autostrategy.runtime.routines import ExecutionContext

_THREAD = "gradients"


def _start(ctx: ExecutionContext, op: Op, work: Callable[[Any], None]) -> None:
    bucket_state, axis = ctx.bucket_state(op), op.attrs["axis"]
    if op.attrs.get("overlap"):
        before = bucket_state.reducing

        def in_background() -> None:
            if before is not None:
                before.result()  # it is done, as the thread keeps order, but it may have failed
            with ctx.state.profiler.traced(op.kind, bucket=bucket_state.bucket):
                work(ctx.axes.group(axis, _THREAD))

        bucket_state.reducing = ctx.axes.world.thread(_THREAD).submit(in_background)
    else:
        bucket_state.wait()
        axes, layout = ctx.axes, ctx.state.layout
        work(axes.stages(layout.owners(bucket_state.bucket)) if axis == "pp" else axes.group(axis))


def _all_reduce(ctx: ExecutionContext, op: Op) -> None:
    if ctx.is_last:
        _start(ctx, op, ctx.bucket_state(op).all_reduce)


def _reduce_scatter(ctx: ExecutionContext, op: Op) -> None:
    bucket_state = ctx.bucket_state(op)
    if ctx.is_last or not op.attrs["once"]:
        if bucket_state.storage.shard_grads:
            # Each reduction in flight holds a whole buffer, so let the one before end first.
            for other in ctx.state.buckets.values():
                other.wait()
        grads = [bucket_state.take_grads()]
        _start(ctx, op, lambda group: bucket_state.reduce_scatter(grads.pop(), group))


def _sent(op: Op, graph: Graph, mesh: Mesh) -> float:
    bucket, degree = op.attrs["bucket"], graph.storage.shard_degree
    nbytes = bucket.numel * ITEMSIZE[bucket.slots(graph.storage)["grad"].dtype]
    if op.attrs["axis"] == "shard":
        return nbytes * (degree - 1) / degree
    ranks = len(graph.owners(bucket)) if op.attrs["axis"] == "pp" else mesh[op.attrs["axis"]]
    return 2 * nbytes / degree * (ranks - 1) / ranks


ALL_REDUCE = Primitive("all_reduce_grads", _all_reduce, effect=True, sent=_sent, reads=("grad",), writes=("grad",))
REDUCE_SCATTER = Primitive("reduce_scatter_grads", _reduce_scatter, effect=True, sent=_sent, writes=("grad",))


@register_pass("reduce_gradients")
class ReduceGradients(Pass):
    phase = "update"
    requires = ("gradients", "buckets")
    provides = ("reduced_gradients",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        if not graph.training:
            return graph
        storage, rewriter = graph.storage, context.rewriter(graph)
        last = {(graph.bucket_of[op.attrs["into"]].number, op.stage): op for op in graph.ops if "into" in op.attrs}
        completes = {op: graph.buckets[number] for (number, _), op in last.items()}
        early: set[int] = set()
        for op in rewriter:
            rewriter.keep(op)
            if bucket := completes.get(op):
                rewriter.at(role="weight", stage=op.stage)  # after any weight gradient that the schedule puts off
                if storage.shard_grads:
                    rewriter.emit(REDUCE_SCATTER, bucket=bucket, axis="shard", once=False, overlap=storage.overlap)
                if storage.overlap and len(bucket.stages) == 1:
                    _reduce_once(rewriter, bucket, context.mesh, overlap=True)
                    early.add(bucket.number)
        rewriter.at(role="update")
        for bucket in reversed(graph.buckets):
            if bucket.trainable and bucket.number not in early:
                _reduce_once(rewriter, bucket, context.mesh, overlap=False)
            if bucket.trainable and len(graph.owners(bucket)) > 1:
                rewriter.emit(ALL_REDUCE, bucket=bucket, axis="pp")
        return rewriter.finish()


def _reduce_once(rewriter: Rewriter, bucket: Bucket, mesh: Mesh, overlap: bool) -> None:
    """The reductions that wait for the last micro-batch."""
    storage = rewriter.graph.storage
    if storage.shard_degree > 1 and not storage.shard_grads:
        rewriter.emit(REDUCE_SCATTER, bucket=bucket, axis="shard", once=True, overlap=overlap)
    if mesh.dp > storage.shard_degree:
        axis = "replica" if storage.shard_degree > 1 else "dp"
        rewriter.emit(ALL_REDUCE, bucket=bucket, axis=axis, once=True, overlap=overlap)
    for axis in bucket.reduced_over:
        if axis != DATA and mesh[axis] > 1:
            rewriter.emit(ALL_REDUCE, bucket=bucket, axis=axis, once=True, overlap=overlap)
