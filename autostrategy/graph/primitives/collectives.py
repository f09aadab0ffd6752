"""The ops that change a value's sharding along one axis of the mesh. The gradient of each is another of them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Graph, Op, Primitive, Value
from autostrategy.graph.mesh import Mesh


class Emitter(Protocol):
    def emit(self, primitive: Primitive, args: Sequence[Any], outs: Sequence[Any], **attrs: Any) -> Op: ...


def reshard(emitter: Emitter, primitive: Primitive, source: Value, result: Value, axis: str) -> Value:
    """Emit one of the primitives below. The two values' shardings say which dimension it divides or joins."""
    shard = result.sharding.over(axis) or source.sharding.over(axis)
    attrs = {"dim": shard.dim, "_shard": shard} if shard else {}
    return emitter.emit(primitive, [source], [result], axis=axis, **attrs).result


def _collective(
    kind: str,
    run: Intrinsic | Callable[..., Any],
    transpose: Callable[[], Primitive | None],
    rounds: int = 0,
    view: bool = False,
) -> Primitive:
    """`rounds` counts the trips of the whole tensor round the ring of ranks."""

    def vjp(emitter: Emitter, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
        primitive, source = transpose(), op.args[0]
        if primitive is None:
            return [grads[0]]
        return [
            emitter.emit(primitive, grads[:1], [source.like(sharding=source.sharding.of_gradient)], **op.attrs).result
        ]

    def sent(op: Op, graph: Graph, mesh: Mesh) -> float:
        ranks = mesh[op.attrs["axis"]]
        return rounds * max(op.args[0].nbytes, op.result.nbytes) * (ranks - 1) / ranks

    return Primitive(kind, run, vjp, view=view, sent=sent, thread="activations")


ALL_REDUCE = _collective("all_reduce", Intrinsic.ALL_REDUCE, lambda: None, rounds=2)
ON_FIRST_RANK = _collective("on_first_rank", Intrinsic.ON_FIRST_RANK, lambda: None)
ALL_GATHER: Primitive = _collective("all_gather", Intrinsic.ALL_GATHER, lambda: TAKE_SLICE, rounds=1)
TAKE_SLICE: Primitive = _collective("take_slice", Intrinsic.TAKE_SLICE, lambda: ALL_GATHER)
REDUCE_SCATTER: Primitive = _collective("reduce_scatter", Intrinsic.REDUCE_SCATTER, lambda: ALL_GATHER, rounds=1)
# These two give a value of whose gradient each rank computes only a term.
SHARE = _collective("share", lambda ctx, op, whole: whole, lambda: ALL_REDUCE, view=True)
GATHER_TO_SHARE = _collective("all_gather", Intrinsic.ALL_GATHER, lambda: REDUCE_SCATTER, rounds=1)
# For a reader of such a value that computes the whole gradient on every rank, which must count only once.
UNSHARE = _collective("unshare", lambda ctx, op, whole: whole, lambda: ON_FIRST_RANK, view=True)
