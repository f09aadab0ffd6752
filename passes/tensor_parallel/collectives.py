"""The ops that change a tensor's layout. The gradient of each is another of them."""

from collections.abc import Callable, Sequence
from typing import Any

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import Group
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Mesh, Op, Primitive, Shard, Value
from autostrategy.runtime import collectives


def _all_reduce(group: Group, op: Op, term: Tensor) -> Tensor:
    return collectives.all_reduce(group, term, "a tensor-parallel sum")


def _all_gather(group: Group, op: Op, part: Tensor) -> Tensor:
    shard = op.attrs["_split"]
    return collectives.all_gather(group, part, shard, op.result.shape[shard.dim], "a tensor-parallel gather")


def _reduce_scatter(group: Group, op: Op, term: Tensor) -> Tensor:
    return collectives.reduce_scatter(group, term, op.attrs["_split"], "a tensor-parallel sum")


def _take_slice(group: Group, op: Op, whole: Tensor) -> Tensor:
    return collectives.take_slice(group, whole, op.attrs["_split"])


def _on_first_rank(group: Group, op: Op, whole: Tensor) -> Tensor:
    return whole if group.rank == 0 else tensors.full(whole.shape, 0, op.result.dtype)


def convert(rewriter: Rewriter, primitive: Primitive, source: Value, result: Value, split: Shard | None) -> Value:
    attrs = {"dim": split.dim, "_split": split} if split else {}
    return rewriter.emit(primitive, [source], [result], axis="mp", **attrs).result


def _primitive(
    kind: str, run: Callable[..., Tensor], gradient: Callable[[], Primitive | None], rounds: int = 0, view: bool = False
) -> Primitive:
    """`rounds` counts the trips of the whole tensor round the ring of ranks."""

    def vjp(rewriter: Rewriter, op: Op, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        primitive = gradient()
        if primitive is None:
            return [grads[0]]
        return [convert(rewriter, primitive, grads[0], op.args[0].like(), op.attrs.get("_split"))]

    def sent(op: Op, graph: Graph, mesh: Mesh) -> float:
        return rounds * max(op.args[0].nbytes, op.result.nbytes) * (mesh.mp - 1) / mesh.mp

    return Primitive(kind, lambda ctx, op, x: run(ctx.axes.group("mp"), op, x), vjp, view=view, sent=sent)


ALL_REDUCE = _primitive("all_reduce", _all_reduce, lambda: None, rounds=2)
SHARE = _primitive("share", lambda group, op, whole: whole, lambda: ALL_REDUCE, view=True)
ON_FIRST_RANK = _primitive("on_first_rank", _on_first_rank, lambda: None)
ALL_GATHER: Primitive = _primitive("all_gather", _all_gather, lambda: TAKE_SLICE, rounds=1)
TAKE_SLICE: Primitive = _primitive("take_slice", _take_slice, lambda: ALL_GATHER)
GATHER_TO_SHARE: Primitive = _primitive("all_gather", _all_gather, lambda: REDUCE_SCATTER, rounds=1)
REDUCE_SCATTER: Primitive = _primitive("reduce_scatter", _reduce_scatter, lambda: ALL_GATHER, rounds=1)

# What each sum does on a given group, for running it on another thread's.
SUMS = {ALL_REDUCE: _all_reduce, REDUCE_SCATTER: _reduce_scatter}
