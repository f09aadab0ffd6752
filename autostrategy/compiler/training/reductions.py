"""Summing gradients over the ranks that hold copies or shards of a weight."""

from collections.abc import Callable
from typing import Any

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Bucket, Graph, Mesh, Op, Primitive
from autostrategy.graph.dtypes import ITEMSIZE
from autostrategy.runtime.routines import Moment

_LANE = "gradients"


def _start(moment: Moment, op: Op, work: Callable[[Any], None]) -> None:
    held, axis = moment.held(op), op.attrs["axis"]
    if op.attrs.get("overlap"):
        before = held.reducing

        def in_background() -> None:
            if before is not None:
                before.result()  # it is done, as the lane keeps order, but it may have failed
            with moment.state.profiler.traced(op.kind, bucket=held.bucket):
                work(moment.axes.group(axis, _LANE))

        held.reducing = moment.axes.world.lane(_LANE).submit(in_background)
    else:
        held.wait()
        axes, layout = moment.axes, moment.state.layout
        work(axes.stages(layout.owners(held.bucket)) if axis == "pp" else axes.group(axis))


def _all_reduce(moment: Moment, op: Op) -> None:
    if moment.is_last:
        _start(moment, op, moment.held(op).all_reduce)


def _reduce_scatter(moment: Moment, op: Op) -> None:
    held = moment.held(op)
    if moment.is_last or not op.attrs["once"]:
        if held.placement.shard_grads:
            # Each reduction in flight holds a whole buffer, so let the one before end first.
            for other in moment.state.held.values():
                other.wait()
        grads = [held.take_grads()]
        _start(moment, op, lambda group: held.reduce_scatter(grads.pop(), group))


def _sent(op: Op, graph: Graph, mesh: Mesh) -> float:
    bucket, degree = op.attrs["bucket"], graph.placement.shard_degree
    nbytes = bucket.numel * ITEMSIZE[bucket.slots(graph.placement)["grad"].dtype]
    if op.attrs["axis"] == "shard":
        return nbytes * (degree - 1) / degree
    ranks = len(graph.owners(bucket)) if op.attrs["axis"] == "pp" else mesh.dp // degree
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
        placement, rewriter = graph.placement, context.rewriter(graph)
        last = {(graph.homes[op.attrs["into"]].number, op.stage): op for op in graph.ops if "into" in op.attrs}
        completes = {op: graph.buckets[number] for (number, _), op in last.items()}
        early: set[int] = set()
        for op in rewriter:
            rewriter.keep(op)
            if bucket := completes.get(op):
                rewriter.at(role="weight", stage=op.stage)  # after any weight gradient that the schedule puts off
                if placement.shard_grads:
                    rewriter.emit(REDUCE_SCATTER, bucket=bucket, axis="shard", once=False, overlap=placement.overlap)
                if placement.overlap and len(bucket.stages) == 1:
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
    placement = rewriter.graph.placement
    if placement.shard_degree > 1 and not placement.shard_grads:
        rewriter.emit(REDUCE_SCATTER, bucket=bucket, axis="shard", once=True, overlap=overlap)
    if mesh.dp > placement.shard_degree:
        axis = "replica" if placement.shard_degree > 1 else "dp"
        rewriter.emit(ALL_REDUCE, bucket=bucket, axis=axis, once=True, overlap=overlap)
