"""Embedding and cross entropy where each rank holds a part of the vocabulary."""

from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value
from autostrategy.graph.dtypes import ITEMSIZE, widened
from autostrategy.graph.mesh import TENSOR
from autostrategy.graph.ops import Dim, Factor
from autostrategy.runtime.context import ExecutionContext

from .layouts import REPLICATE, OpSharding, solve

_LOWEST_LOGIT = -64.0  # below the largest, where Paddle's own kernel clips
_BLOCK = 256


def _locate(ctx: ExecutionContext, op: Op, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's place in this rank's part, or 0, and whether it is there. The id `ignore` is nowhere."""
    ids, size, split = tensors.cast(ids, "int64"), op.attrs["size"], op.attrs["_split"]
    live = paddle.ones_like(ids, "bool") if op.attrs["ignore"] is None else ids != op.attrs["ignore"]
    stray = live & ((ids < 0) | (ids >= size))
    if stray.any().item():
        raise ModelError(
            f"{op.source or op.layer or 'the model'}: the id {ids[stray][0].item()} is outside the vocabulary of "
            f"{size}; check the values of the batch"
        )
    places, found, offset = paddle.zeros_like(ids), paddle.zeros_like(live), 0
    for start, stop in split.ranges(size, ctx.axes.index(TENSOR), ctx.axes.mesh.mp):
        within = live & (ids >= start) & (ids < stop)
        places, found = paddle.where(within, ids + (offset - start), places), found | within
        offset += stop - start
    return places, found


LOCATE = Primitive("locate_ids", _locate)


def _located(rewriter: Rewriter, ids: Value, part: Value, whole: Value, ignore: int | None) -> Sequence[Value]:
    split = part.sharding.over(TENSOR)
    assert split is not None
    outs = [ids.like(dtype="int64"), ids.like(dtype="bool")]
    size = whole.shape[split.dim]
    return rewriter.emit(LOCATE, [ids], outs, size=size, ignore=ignore, _split=split).results


def _wide(tensor: Tensor) -> Tensor:
    return tensors.cast(tensor, widened(tensors.dtype_name(tensor.dtype)))


def _keep_rows(ctx: ExecutionContext, op: Op, rows: Tensor, found: Tensor) -> Tensor:
    rows = _wide(rows)
    return tensors.cast(rows * found.astype(rows.dtype).unsqueeze(-1), op.result.dtype)


def _keep_rows_gradient(rewriter: Rewriter, op: Op, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [rewriter.emit(KEEP_ROWS, [grads[0], op.args[1]], [op.result.like()]).result, None]


KEEP_ROWS = Primitive("keep_rows", _keep_rows, _keep_rows_gradient)


def look_up(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    """An embedding's term: the rows that this rank has, and zeros for the others."""
    (ids, table), padding = op.args, op.attrs["padding_idx"]
    places, found = _located(rewriter, ids, table, whole.args[1], None if padding < 0 else padding)
    rows = rewriter.call(paddle.nn.functional.embedding, places, table)
    return rewriter.emit(KEEP_ROWS, [rows, found], op.results).results


def _classes(ctx: ExecutionContext, op: Op, part: Tensor) -> Tensor:
    """This rank's logits or soft labels, without their padding."""
    ranges = op.attrs["_split"].ranges(op.attrs["size"], ctx.axes.index(TENSOR), ctx.axes.mesh.mp)
    return _wide(tensors.resized(part, op.attrs["dim"], sum(stop - start for start, stop in ranges)))


def _sum(terms: Tensor, axis: int) -> Tensor:
    """In blocks. Paddle adds term by term, which loses the small ones: 1e-4 of the total over 25,000 classes."""
    shape = list(terms.shape)
    if shape[axis] > _BLOCK:
        blocks = -(-shape[axis] // _BLOCK)
        shape[axis : axis + 1] = blocks, _BLOCK
        terms = tensors.resized(terms, axis, blocks * _BLOCK).reshape(shape).sum(axis + 1)
    return terms.sum(axis, keepdim=True)


def _cross_entropy(
    ctx: ExecutionContext, op: Op, logits: Tensor, labels: Tensor, found: Tensor = None
) -> tuple[Tensor, ...]:
    """The softmax, the loss, and each row's total of labels. Without `found`, the labels are soft."""
    group, axis, logits = ctx.axes.group("mp"), op.attrs["dim"], _classes(ctx, op, logits)
    top = logits.max(axis, keepdim=True)
    group.all_reduce(top, "the largest logit", "max")
    shifted = (logits - top).clip_(min=_LOWEST_LOGIT)
    if found is None:
        shares, chosen = _classes(ctx, op, labels), shifted
    else:
        shares, chosen = found.astype(shifted.dtype), paddle.take_along_axis(shifted, labels, axis, broadcast=False)
    picked, powers = chosen * shares, shifted.exp()
    sums = paddle.stack([_sum(term, axis) for term in (powers, picked, shares)])
    group.all_reduce(sums, "the sums of a cross entropy")
    total, picked, mass = (sums[index].clone() for index in range(3))
    results = tensors.resized(powers / total, axis, op.result.shape[axis]), mass * total.log() - picked, mass
    return tuple(tensors.cast(tensor, value.dtype) for tensor, value in zip(results, op.results))


def _logits_gradient(
    ctx: ExecutionContext, op: Op, grad: Tensor, softmax: Tensor, mass: Tensor, labels: Tensor, found: Tensor = None
) -> Tensor:
    grad, softmax = _wide(grad), _wide(softmax)
    if found is None:
        axis = op.attrs["dim"]
        result = (softmax - tensors.resized(_classes(ctx, op, labels), axis, softmax.shape[axis])) * grad
    else:
        own = -grad * found.astype(grad.dtype)
        result = paddle.put_along_axis(softmax * (grad * mass), labels, own, op.attrs["dim"], "add", broadcast=False)
    return tensors.cast(result, op.result.dtype)


def _cross_entropy_gradient(rewriter: Rewriter, op: Op, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    (logits, *labels), (softmax, _, mass) = op.args, op.results
    attrs = {name: op.attrs[name] for name in ("dim", "size", "_split")}
    made = rewriter.emit(LOGITS_GRADIENT, [grads[1], softmax, mass, *labels], [logits.like()], **attrs)
    return [made.result, *[None] * len(labels)]


def _sent(op: Op, graph: Graph, mesh: Mesh) -> float:
    mass = op.results[2]
    return 2 * 4 * mass.numel * ITEMSIZE[mass.dtype] * (mesh.mp - 1) / mesh.mp  # four numbers for each row


CROSS_ENTROPY = Primitive("parallel_cross_entropy", _cross_entropy, _cross_entropy_gradient, sent=_sent)
LOGITS_GRADIENT = Primitive("parallel_cross_entropy_grad", _logits_gradient)


def cross_entropy(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    logits, *labels = op.args
    if not op.attrs["soft_label"]:
        labels = list(_located(rewriter, labels[0], logits, whole.args[0], op.attrs["ignore_index"]))
    outs = [*op.results, op.results[1].like(dtype=widened(logits.dtype))]
    split = logits.sharding.over(TENSOR)
    size = whole.args[0].shape[split.dim]
    rewriter.emit(CROSS_ENTROPY, [logits, *labels], outs, axis="mp", dim=split.dim, size=size, _split=split)
    return op.results


def by_class(op: Op, graph: Graph, parts: int) -> OpSharding | None:
    """The way to run a cross entropy on logits that are split by class, if it has one."""
    if op.kind != "cross_entropy_with_softmax" or not op.attrs["use_softmax"] or op.result in graph.users:
        return None
    if len(op.inputs) != 2 or not op.result.is_static or any(out.value is op.result for out in graph.outputs.values()):
        return None
    axis = op.attrs["axis"] % len(op.result.shape)
    dim = Dim(axis, op.result.shape[axis])
    factor = Factor((dim, dim if op.attrs["soft_label"] else None, dim, None), dim.length, rewrites=True)
    sharding = solve(op, factor, {}, parts)
    return sharding and sharding._replace(layouts=(*sharding.layouts[:3], REPLICATE))
