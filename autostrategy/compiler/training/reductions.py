"""Summing gradients over the ranks that hold copies or shards of a weight."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Bucket, Graph, Mesh, Primitive
from autostrategy.graph.mesh import PIPELINE
from autostrategy.graph.primitives.buckets import ALL_REDUCE_GRADS, REDUCE_SCATTER_GRADS, overlapped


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
        last = {(graph.bucket_of[op.into].number, op.stage): op for op in graph.ops if op.into}
        completes = {op: graph.buckets[number] for (number, _), op in last.items()}
        early: set[int] = set()
        for op in rewriter:
            rewriter.keep(op)
            if bucket := completes.get(op):
                rewriter.at(role="weight", stage=op.stage)  # after any weight gradient that the schedule puts off
                if storage.shard_grads:
                    _emit(
                        rewriter, REDUCE_SCATTER_GRADS, bucket, bucket.shard_axis, once=False, overlap=storage.overlap
                    )
                if storage.overlap and len(bucket.stages) == 1:
                    _reduce_once(rewriter, bucket, context.mesh, overlap=True)
                    early.add(bucket.number)
        rewriter.at(role="update")
        for bucket in reversed(graph.buckets):
            if bucket.trainable and bucket.number not in early:
                _reduce_once(rewriter, bucket, context.mesh, overlap=False)
            if bucket.trainable and len(graph.owners(bucket)) > 1:
                rewriter.emit(ALL_REDUCE_GRADS, bucket=bucket, axis=PIPELINE)
        return rewriter.finish()


def _reduce_once(rewriter: Rewriter, bucket: Bucket, mesh: Mesh, overlap: bool) -> None:
    """The reductions that wait for the last micro-batch."""
    storage = rewriter.graph.storage
    is_sharded, (copies, *others) = storage.degree(bucket) > 1, bucket.reduced_over
    if is_sharded and not storage.shard_grads:
        _emit(rewriter, REDUCE_SCATTER_GRADS, bucket, bucket.shard_axis, once=True, overlap=overlap)
    for axis in (bucket.replica_axis if is_sharded else copies, *others):  # the shard group has summed its part
        if storage.axes_in(mesh)[axis] > 1:
            _emit(rewriter, ALL_REDUCE_GRADS, bucket, axis, once=True, overlap=overlap)


def _emit(rewriter: Rewriter, reduction: Primitive, bucket: Bucket, axis: str, once: bool, overlap: bool) -> None:
    rewriter.emit(overlapped(reduction) if overlap else reduction, bucket=bucket, axis=axis, once=once, overlap=overlap)
