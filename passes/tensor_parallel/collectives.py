"""The ops that change a tensor's layout. The gradient of each is another of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import Group
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Mesh, Op, Primitive, Shard, Value


def _rows(shape: Sequence[int], split: Shard) -> tuple[int, list[int]]:
    """A whole tensor as a matrix: its rows, and the widths of the sections in each."""
    rows, unit = math.prod(shape[: split.axis]), math.prod(shape[split.axis + 1 :])
    widths = [section * unit for section in split.sections or (shape[split.axis],)]
    return (rows * len(widths), widths[:1]) if len(set(widths)) == 1 else (rows, widths)


def _dealt(whole: Tensor, split: Shard, parts: int) -> Tensor:
    """`whole` as [rows, rank, the rank's elements of a row]."""
    whole = tensors.resized(whole, split.axis, -(-whole.shape[split.axis] // parts) * parts)
    rows, widths = _rows(whole.shape, split)
    if len(widths) == 1:
        return whole.reshape([rows, parts, -1])
    sections = paddle.split(whole.reshape([rows, -1]), widths, axis=1)
    return paddle.concat([section.contiguous().reshape([rows, parts, -1]) for section in sections], axis=2)


def _all_reduce(group: Group, op: Op, term: Tensor) -> Tensor:
    total = term.clone()
    group.all_reduce(total, "a tensor-parallel sum")
    return total


def _all_gather(group: Group, op: Op, part: Tensor) -> Tensor:
    shape, split = list(op.result.shape), op.attrs["_split"]
    shape[split.axis] = part.shape[split.axis] * group.size
    rows, widths = _rows(shape, split)
    parts = tensors.empty([math.prod(shape)], op.result.dtype)
    group.all_gather(parts, part.reshape([-1]), "a tensor-parallel gather")
    dealt = parts.reshape([group.size, rows, -1]).transpose([1, 0, 2]).contiguous()
    if len(widths) > 1:
        sections = paddle.split(dealt, [width // group.size for width in widths], axis=2)
        dealt = paddle.concat([section.contiguous().reshape([rows, -1]) for section in sections], axis=1)
    return tensors.resized(dealt.reshape(shape), split.axis, op.result.shape[split.axis])


def _reduce_scatter(group: Group, op: Op, term: Tensor) -> Tensor:
    dealt = _dealt(term, op.attrs["_split"], group.size)
    flat = paddle.concat([dealt[:, rank] for rank in range(group.size)]).reshape([-1])
    # A copy, as the view would keep the other ranks' slices alive.
    return group.reduce_scatter(flat, "a tensor-parallel sum").clone().reshape(list(op.result.shape))


def _take_slice(group: Group, op: Op, whole: Tensor) -> Tensor:
    own = _dealt(whole, op.attrs["_split"], group.size)[:, group.rank]
    return own.contiguous().clone().reshape(list(op.result.shape))


def _on_first_rank(group: Group, op: Op, whole: Tensor) -> Tensor:
    return whole if group.rank == 0 else tensors.full(whole.shape, 0, op.result.dtype)


def convert(rewriter: Rewriter, primitive: Primitive, source: Value, result: Value, split: Shard | None) -> Value:
    attrs = {"dim": split.axis, "_split": split} if split else {}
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
