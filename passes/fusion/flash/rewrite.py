"""Choosing a GPU's kernel for an attention, and emitting it."""

import math
from typing import Any, NamedTuple

import paddle

from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Feed, Op, Value
from autostrategy.graph.mesh import CONTEXT
from autostrategy.graph.seeds import is_random, with_seed

from ..base import Facts
from ..patterns import kind_of
from . import masks, operands
from .matching import Attention, UnfusableError
from .narrowing import Narrower, aligned, number_in
from .structure import ABSORBS, HIDES, Visibility, visibility

_ALIGNMENT = 8  # of the features of a head, and of the rows of a trained bias
_UNSEEN = (
    "where the mask hides every key from a query, as left padding does, fused attention gives the same result but "
    "no gradient to that query's scores; this matters only if the loss reads such a position"
)


class _Mask(NamedTuple):
    causal: bool = False
    row_indices: Value | None = None
    unseeing: Value | None = None  # the queries that get the mean of the values
    dense: Value | None = None
    absorbed: Value | None = None  # the queries whose scores are rounded away
    is_trained: bool = False


def to_flash_attention(found: Attention, rewriter: Rewriter, narrower: Narrower, facts: Facts) -> Op:
    dtype = operands.precision(found, facts.graph)
    parts, scale = operands.sources(found, facts.graph)
    own_dim = parts[2].shape[-1]
    dim = -(-max(parts[0].shape[-1], own_dim) // _ALIGNMENT) * _ALIGNMENT
    if not all(part.value.numel for part in parts):
        raise UnfusableError("its operands are empty")
    if reason := gpu_fusions.flash_obstacle(dim):
        raise UnfusableError(reason)
    mask = _mask(found, dtype, narrower, facts)
    if (found.dropout or mask.row_indices or mask.dense) and not gpu_fusions.takes_masks():
        raise UnfusableError("FLAGS_flash_attn_version is 3, whose kernel here takes no mask or dropout")
    if mask.is_trained and found.bias:
        raise UnfusableError("the model's own op serves")
    if mask.is_trained:  # that kernel has no groups of heads
        parts, scale = [found.q, found.k, found.v], found.scale
        if len({math.prod(part.shape[:-2]) for part in parts}) > 1:
            raise UnfusableError("it has both a trained bias and keys that its heads share")

    q, k, v = (operands.by_position(rewriter, part, found.shape[0]) for part in parts)
    if not math.isclose(scale * math.sqrt(dim), 1, rel_tol=1e-6):  # the kernel has no other scale
        q = rewriter.call(paddle.scale, q, scale * math.sqrt(dim))
    q, k, v = (_padded(rewriter, operands.as_type(rewriter, part, dtype), 3, dim) for part in (q, k, v))
    if mask.dense:
        k, v = (_padded(rewriter, part, 1, mask.dense.shape[3]) for part in (k, v))
    if mask.absorbed:
        q = rewriter.call(masks.without_rows, q, mask.absorbed)
    if mask.is_trained:
        out = rewriter.call(gpu_fusions.biased_attention, q, k, v, mask.dense, found.dropout)
    elif mask.row_indices:
        out = rewriter.call(gpu_fusions.flashmask_attention, q, k, v, mask.row_indices, mask.causal, found.dropout)
    else:
        out = rewriter.call(gpu_fusions.flash_attention, q, k, v, mask.dense, mask.causal, found.dropout)
    if not gpu_fusions.can_run(rewriter.ops[-1]):
        raise UnfusableError(f"this device has no {rewriter.ops[-1].kind} kernel for {dtype}")
    if found.seed and is_random(rewriter.ops[-1]):  # it knows along which axes of the mesh to differ
        rewriter.ops[-1] = with_seed(rewriter.ops[-1], found.seed)
    if mask.unseeing:
        out = rewriter.call(masks.with_means, out, v, mask.unseeing)
    if own_dim != dim:
        out = rewriter.call(paddle.slice, out, [3], [0], [own_dim])

    last, like = operands.last_layout(found, facts)
    operands.restored(rewriter, out, like)
    rewriter.ops[-1] = rewriter.ops[-1].replace(outs=(like.value, *rewriter.ops[-1].outs[1:]))
    return last


def _padded(rewriter: Rewriter, value: Value, axis: int, size: int) -> Value:
    if value.shape[axis] == size:
        return value
    ends = [size - value.shape[axis] if index == 2 * axis + 1 else 0 for index in range(8)]
    return rewriter.call(paddle.nn.functional.pad, value, ends)


def _mask(found: Attention, dtype: str, narrower: Narrower, facts: Facts) -> _Mask:
    mask, is_added = (narrower.narrow(found.bias), True) if found.bias else _written_mask(found, narrower)
    if mask is None or type(mask) is Const:
        return _Mask(found.causal)
    is_trained = mask in narrower.trained
    if is_trained and not narrower.trained.isdisjoint(narrower.origins(mask) & facts.from_batch):
        raise UnfusableError("its bias is computed from activations, and is as large as the scores")
    shown = None if is_trained else visibility(mask, found.shape, narrower, facts.graph)
    may_absorb = shown.averages if shown else _may_absorb(mask, narrower)
    result = (
        _by_rows(shown, found.shape, dtype, narrower, facts.context.mesh.cp)
        if shown
        else _dense(mask, found.shape, dtype, narrower)
    )
    if is_added and may_absorb and facts.graph.training:
        facts.context.note(f"{found.root.source or 'the model'}: {_UNSEEN}")
    return result


def _written_mask(found: Attention, narrower: Narrower) -> tuple[Any, bool]:
    """What the steps add to the scores in effect, and whether any of it is added and not put in their place."""
    if not found.steps:
        return None, False
    product, *steps = found.steps
    stages = narrower.masks(product, steps)
    fills, is_added = [], False
    for before, op in zip(found.steps, steps):
        others = [narrower.narrow(arg) for arg in op.args if arg is not before.result]
        if kind_of(op) in ("where", "masked_fill"):
            fills.append(number_in(others[-1], narrower.makers))
        elif kind_of(op) in ("add", "subtract"):
            is_added = is_added or number_in(others[0], narrower.makers) != 0
    if any(fill is None or fill > -HIDES for fill in fills):
        raise UnfusableError("some of its scores are replaced, by something that does not hide their keys")
    if all(fill <= -ABSORBS for fill in fills):
        return stages[-1], is_added
    if is_added or len(fills) > 1:
        raise UnfusableError("it has several masks, and one replaces scores by a number that the others can outweigh")
    # A row that is replaced throughout forgets its scores, as one does to which a far larger number is added.
    return narrower.call(masks.magnified, stages[-1]), False


def _may_absorb(mask: Value, narrower: Narrower) -> bool:
    numbers = (number_in(arg, narrower.makers) for arg in narrower.origins(mask))
    return any(isinstance(number, float) and -math.inf < number <= -ABSORBS for number in numbers)


def _by_rows(shown: Visibility, shape: tuple[int, ...], dtype: str, narrower: Narrower, cp: int) -> _Mask:
    ahead = min((each.offset for each in shown.where("band", True)), default=None)
    behind = max((each.offset for each in shown.where("band", False)), default=None)
    others = [(each, outcome) for each, outcome in shown.outcomes if each.kind != "band"]
    # The causal kernel takes only the end of each run, and a document begins before its keys.
    causal = ahead == 0 and not shown.where("from", True) and not shown.dealt
    if not others and behind is None and (causal or ahead is None):
        return _Mask(causal)
    runs = narrower.call(masks.all_rows, shape[0], shape[-1], ahead, behind)
    for each, outcome in others:
        if each.kind == "same":
            runs = narrower.call(masks.within_document, *runs, each.line)
        elif each.kind == "from":
            runs = narrower.call(masks.from_row, *runs, each.line, each.offset, outcome)
        else:
            runs = narrower.call(masks.if_key, *runs, each.line, outcome)
    runs = narrower.call(masks.clipped, *runs)
    unseeing = narrower.call(masks.unseeing, *runs, dtype) if shown.averages else None
    if shown.dealt:
        runs = narrower.call(masks.own_rows, *runs, narrower.feed(Feed("rank", axes=(CONTEXT,)), "int64"), cp)
        unseeing = unseeing and narrower.like_dealt(unseeing, shown.dealt, 1)
    return _Mask(causal, narrower.call(masks.row_indices, *runs, causal), unseeing)


def _dense(mask: Value, shape: tuple[int, ...], dtype: str, narrower: Narrower) -> _Mask:
    """The flash kernel broadcasts a mask only over heads, and the gradient of a bias has the shape of the scores."""
    own, is_trained = aligned(mask.shape, len(shape)), mask in narrower.trained
    if len(shape) == 3:
        own, shape = (own[0], 1, *own[1:]), (shape[0], 1, *shape[1:])
    wanted, more_keys = (shape, -shape[3] % _ALIGNMENT) if is_trained else ((shape[0], own[1], *shape[2:]), 0)
    dense, absorbed = narrower.call(masks.dense, narrower.reshaped(mask, own), wanted, dtype, more_keys)
    return _Mask(dense=dense, absorbed=absorbed, is_trained=is_trained)
