"""Attention without stored scores. The CPU's kernel reads its operands where they lie."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import paddle

from autostrategy import kernels
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Graph, Op, Value

from .base import Facts, Fusion, is_dense
from .flash import operands, to_flash_attention, with_fused_attention
from .flash.matching import Attention, Oriented, UnfusableError
from .flash.narrowing import Narrower, aligned
from .kernel import kernel
from .layouts import Layout, Operand, fills, readings
from .patterns import kind_of


def _views(op: Op, bases: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The queries, keys and values, within one tensor or several."""
    return [layout.of(bases[index]) for index, layout in op.attrs["_operands"]]


def _scoring(op: Op, mask: Any, shown: Any, seed: Any) -> Any:
    draws = () if seed is None else (op.attrs["dropout"], seed.item(0))
    return kernels.attention.Scoring(op.attrs["scale"], mask, shown, *draws)


def _attention(op: Op, out: np.ndarray, lse: np.ndarray, *given: Any) -> None:
    q, k, v = _views(op, given)
    kernels.attention.attention(op.attrs["_out"].of(out), lse, q, k, v, _scoring(op, *given[-3:]))


def _attention_grad(op: Op, *given: Any) -> None:
    (*grads, dmask), (*bases, mask, shown, seed, lse, grad) = given[: len(op.outs)], given[len(op.outs) :]
    (dq, dk, dv), (q, k, v), grad = _views(op, grads), _views(op, bases), op.attrs["_out"].of(grad)
    kernels.attention.attention_grad(dq, dk, dv, dmask, q, k, v, lse, grad, _scoring(op, mask, shown, seed))


def _attention_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    *bases, mask, _, _ = op.args
    grads = [*(base.like() for base in bases), mask.like() if wanted[-3] else None]
    rewriter.emit(_ATTENTION_GRAD, [*op.args, op.outs[1], grad], grads, **op.attrs)
    return [*grads, None, None]


def _flops(op: Op) -> float:
    q, _, v = (layout.shape for _, layout in op.attrs["_operands"])
    return 2.0 * math.prod(q[:3]) * v[2] * (q[3] + v[3])


_ATTENTION = kernel("attention", _attention, _attention_gradient, flops=_flops)
_ATTENTION_GRAD = kernel("attention_grad", _attention_grad, flops=lambda op: 2.5 * _flops(op))


def _by_head(layout: Layout, batch: int) -> Layout | None:
    """As [batch, heads, positions, features] with contiguous rows, if that takes no copy."""
    if not layout.has_rows:
        return None
    if len(layout.shape) == 4 and layout.shape[0] == batch:
        return layout
    return layout.reshaped((batch, math.prod(layout.shape[:-2]) // batch, *layout.shape[-2:]))


def _readings(part: Oriented, found: Attention, rewriter: Rewriter) -> list[Operand]:
    ways = readings(rewriter.graph, found.root, *part) if is_dense(part.value) else []
    if not (ways := [Operand(base, own) for base, layout in ways if (own := _by_head(layout, found.shape[0]))]):
        copy = rewriter.call(paddle.transpose, part.value, list(part.order))
        ways = [Operand(copy, _by_head(Layout.whole(copy.shape), found.shape[0]))]  # type: ignore[arg-type]
    return ways


def _sharing(chosen: Sequence[Operand]) -> bool:
    groups: dict[Value, list[Operand]] = defaultdict(list)
    for operand in chosen:
        groups[operand.base].append(operand)
    return all(map(fills, groups.values()))


def _placed(ways: Sequence[Sequence[Operand]]) -> tuple[list[Value], list[tuple[int, Layout]]]:
    """The tensors to read, and the place of the queries, keys and values in them."""
    for chosen in product(*ways):
        if _sharing(chosen):
            bases = list(dict.fromkeys(operand.base for operand in chosen))
            return bases, [(bases.index(base), layout) for base, layout in chosen]
        if all(fills([operand]) for operand in chosen):  # one tensor in several parts, as in attend(x, x, x)
            return [base for base, _ in chosen], list(enumerate(layout for _, layout in chosen))
    raise UnfusableError("its operands cannot be read where they lie")


def _like_scores(tensor: Any, shape: tuple[int, ...], narrower: Narrower) -> Value:
    """With a whole row of keys, and with an axis for the heads where the scores have none."""
    tensor = narrower.widened(tensor, (*tensor.shape[:-1], shape[-1]))
    own = aligned(tensor.shape, len(shape))
    return narrower.reshaped(tensor, (own[0], 1, *own[1:])) if len(shape) == 3 and own[0] != 1 else tensor


def _mask(found: Attention, narrower: Narrower) -> Value | None:
    """The scores for products that are all zero."""
    mask = narrower.masks(found.steps[0], found.steps[1:])[-1]
    return None if type(mask) is Const and mask.value == 0 else _like_scores(mask, found.shape, narrower)


def _shown(found: Attention, narrower: Narrower) -> Value | None:
    """1 where no step puts something else in the product's place."""
    shown = None
    for before, op in zip(found.steps, found.steps[1:]):
        if kind_of(op) not in ("where", "masked_fill"):
            continue
        if op.result.shape != found.shape:
            raise UnfusableError("its scores change their shape between two masks")
        keeps = _like_scores(narrower.narrow(op.args[kind_of(op) == "masked_fill"]), found.shape, narrower)
        keeps = narrower.call(paddle.cast, keeps, "float32")
        keeps = keeps if op.args[1] is before.result else narrower.call(paddle.scale, keeps, -1.0, 1.0)
        shown = keeps if shown is None else narrower.call(paddle.multiply, shown, keeps)
    return shown


def _result(found: Attention, facts: Facts) -> tuple[Op, Layout]:
    """The op that the kernel stands in for, and where the kernel's result lies in that op's."""
    for last, (value, order) in (operands.last_layout(found, facts), (found.root, found.out)):
        if layout := _by_head(Layout.whole(value.shape).transposed(order), found.shape[0]):
            return last, layout
    raise UnfusableError("the features of its result are not contiguous")


def _to_attention(found: Attention, rewriter: Rewriter, narrower: Narrower, facts: Facts) -> Op:
    if not found.steps or not is_dense(*found.root.inputs, *found.steps[0].inputs, *(op.result for op in found.steps)):
        raise UnfusableError("it is not written out in floats of known size")
    if found.dropout and found.seed is None:
        raise UnfusableError("its dropout has no seed yet")
    parts, scale = operands.sources(found, facts.graph)
    bases, places = _placed([_readings(part, found, rewriter) for part in parts])
    last, out = _result(found, facts)
    args = [*bases, _mask(found, narrower), _shown(found, narrower), found.seed if found.dropout else None]
    outs, dropout = [last.result, Value(out.shape[:3], "float32")], {"dropout": found.dropout} if found.dropout else {}
    rewriter.emit(_ATTENTION, args, outs, scale=scale, **dropout, _operands=places, _out=out)
    return last


@register_pass("fuse_attention")
class FuseAttention(Fusion):
    aliases = ("fused_attention", "fuse_dot_product_attention")
    after = ("constants",)
    provides = ("fused_attention",)

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        return with_fused_attention(graph, context, to_flash_attention if context.device == "gpu" else _to_attention)
