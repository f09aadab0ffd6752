"""Stage 3: gathering a bucket's weights for the ops that read them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from autostrategy.backend import tensors
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Bucket, Graph, Op, Primitive, Value
from autostrategy.graph.analysis import downstream, from_batch, gather_traffic, routine_of, successors
from autostrategy.graph.ir import map_args
from autostrategy.runtime.routines import ExecutionContext

_THREAD = "weights"


def _event(ctx: ExecutionContext, op: Op, event: str) -> Any:
    way, bucket = "forward" if op.role == "forward" else "backward", op.attrs["bucket"]
    return ctx.state.profiler.counted(f"{way}_{event}", bucket.numel, bucket=bucket)


def _fetcher(ctx: ExecutionContext, op: Op, staged: Future[Any] | None) -> Callable[[], Any]:
    return staged.result if staged else ctx.bucket_state(op).fetcher()


def _filled(ctx: ExecutionContext, op: Op, whole: Any, thread: str = "main") -> Any:
    with _event(ctx, op, "all_gather"):
        return ctx.bucket_state(op).gather(whole, ctx.axes.group("shard", thread))


def _gather(ctx: ExecutionContext, op: Op, staged: Future[Any] | None = None) -> Any:
    with _event(ctx, op, "fetch_submit"):
        fetch = _fetcher(ctx, op, staged)
    with _event(ctx, op, "fetch_wait"):
        return _filled(ctx, op, fetch())


def _prefetch(ctx: ExecutionContext, op: Op, staged: Future[Any] | None = None) -> Any:
    with _event(ctx, op, "prefetch_submit"):
        fetch = _fetcher(ctx, op, staged)
        return ctx.axes.world.thread(_THREAD).submit(lambda: _filled(ctx, op, fetch(), _THREAD))


def _wait(ctx: ExecutionContext, op: Op, started: Future[Any]) -> Any:
    with _event(ctx, op, "fetch_wait"):
        return started.result()


def _unpack(ctx: ExecutionContext, op: Op, flat: Any) -> Any:
    member = op.attrs["_member"]
    return tensors.window(flat, member.offset, member.end).reshape(member.shape)


GATHER = Primitive("all_gather", _gather, sent=gather_traffic, fetches=True)
PREFETCH = Primitive("start_all_gather", _prefetch, sent=gather_traffic, fetches=True, background=True)
GATHER_IN_PLACE = replace(GATHER, view=True)  # a lone rank's own weights are whole already
WAIT = Primitive("wait", _wait, view=True)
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
            gather = GATHER if self._graph.storage.shard_degree > 1 else GATHER_IN_PLACE
            self.rewriter.emit(gather, [], [flat], bucket=bucket, axis="shard")
            self._known[bucket.number, routine] = flat
        return self._known[bucket.number, routine]


def _prefetched(graph: Graph, rewriter: Rewriter) -> Graph:
    """Start each gather as soon as the one before it has arrived."""
    following = successors(graph, (op for op in graph.ops if op.impl is GATHER))
    started: dict[Op, Value] = {}
    for op in rewriter:
        if op in started:
            rewriter.emit(WAIT, [started[op]], op.outs, bucket=op.attrs["bucket"])
        else:
            rewriter.keep(op)
        if upcoming := following.get(op):
            started[upcoming] = rewriter.emit(PREFETCH, [], [upcoming.result.like()], **upcoming.attrs).result
    return rewriter.finish()
