"""Stage 3: gathering a bucket's weights for the ops that read them."""

from typing import Any

from autostrategy.backend import tensors
from autostrategy.compiler.overlap import start_early
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Bucket, Graph, Op, Primitive, Value
from autostrategy.graph.analysis import downstream, from_batch, routine_of, successors
from autostrategy.graph.ir import map_args
from autostrategy.graph.primitives.buckets import GATHER_WEIGHTS, in_place
from autostrategy.runtime.context import ExecutionContext


def _unpack(ctx: ExecutionContext, op: Op, flat: Any) -> Any:
    member = op.attrs["_member"]
    return tensors.window(flat, member.offset, member.end).reshape(member.shape)


UNPACK = Primitive("weight", _unpack, view=True)


@register_pass("gather_weights")
class GatherWeights(Pass):
    """Each bucket is gathered for forward, dropped, and gathered again for backward."""

    phase = "memory"
    sections = ("sharding",)
    requires = ("buckets", "shards")
    after = ("recomputation",)
    provides = ("gathers",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        if not graph.storage.shard_params:
            return graph
        gathered = _Gathers(graph, context.rewriter(graph)).rewriter.finish()
        return _prefetched(gathered, context.rewriter(gathered)) if graph.storage.overlap else gathered


class _Gathers:
    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        self._graph, self.rewriter = graph, rewriter
        self._bucket_of = {
            graph.variables[member.name].value: (bucket, member)
            for bucket in graph.buckets
            for member in bucket.members
            if member.name in graph.variables
        }
        # A cast or a transpose of a weight is as large as the weight, so backward derives it again.
        forward = [op for op in graph.ops if op.role == "forward"]
        varying = from_batch(graph) | downstream(forward, (v for op in forward if op.effect for v in op.results))
        self._derived = downstream(forward, self._bucket_of) - varying
        self._known: dict[tuple[Value | int, tuple[str, int]], Value] = {}
        for op in rewriter:
            self._reader = op
            rewriter.keep(op.reading(self._local) if not self._derived.isdisjoint(op.inputs) else op)
        for output in graph.outputs.values():
            if output.value in self._bucket_of:
                raise StrategyError(
                    f"sharding.stage: {graph.names[output.value]} is sharded, so it cannot be fetched or returned "
                    "as it is; read it with state_dict()"
                )

    def _local(self, value: Value) -> Value:
        """`value` for the op being read."""
        routine, producer = routine_of(self._graph, self._reader), self._graph.producers.get(value)
        if value not in self._derived:
            return value
        if producer and (routine[0] == "forward" or producer.stage != routine[1] or value.numel == 1):
            return value
        if (value, routine) not in self._known:
            if producer is None:
                bucket, member = self._bucket_of[value]
                flat = self._flat(bucket, routine)
                made = self.rewriter.emit(UNPACK, [flat], [value.like()], name=member.name, _member=member)
                self._known[value, routine] = made.result
            else:
                outs = map_args(producer.outs, Value.like)
                made = self.rewriter.keep(producer.reading(self._local), outs=outs, role=routine[0])
                self._known.update({(old, routine): new for old, new in zip(producer.results, made.results)})
        return self._known[value, routine]

    def _flat(self, bucket: Bucket, routine: tuple[str, int]) -> Value:
        if (bucket.number, routine) not in self._known:
            flat = Value((bucket.numel,), bucket.dtype)
            gather = GATHER_WEIGHTS if self._graph.storage.degree(bucket) > 1 else in_place(GATHER_WEIGHTS)
            self.rewriter.emit(gather, [], [flat], bucket=bucket, axis=bucket.shard_axis)
            self._known[bucket.number, routine] = flat
        return self._known[bucket.number, routine]


def _prefetched(graph: Graph, rewriter: Rewriter) -> Graph:
    """Start each gather as soon as the one before it has arrived."""
    following = successors(graph, (op for op in graph.ops if op.impl is GATHER_WEIGHTS))
    return start_early(rewriter, {op: [upcoming] for op, upcoming in following.items()})
