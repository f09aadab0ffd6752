"""An output layer together with its cross entropy, so that the logits of a large vocabulary are never held at once."""

from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.capture.op_builder import OpSequence
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Op, Value

from .activations import has_one_label_each, is_last_axis
from .base import KernelFusion, Match, is_dense
from .kernel import kernel
from .layouts import RESHAPES, VIEW
from .linear import BIASED, PRODUCT, is_linear
from .patterns import either, kind_of, named, op

# Backward computes the logits again, which is worth its time only where they are large.
_FEWEST_LOGITS = 1 << 25
_LONGEST = 6  # of the paths from the layer to the loss


def _head_loss(op: Op, loss: Any, sums: Any, slopes: Any, x: Any, w: Any, bias: Any, labels: Any) -> None:
    kernels.head.head_loss(loss, sums, slopes, x, w, bias, labels.astype(np.int64, copy=False), **op.attrs)


def _weight_grads(op: Op, dw: Any, dbias: Any, *given: Any, beta: float = 0.0) -> None:
    x, w, bias, labels, sums, grad = given
    labels, transposed, ignored = labels.astype(np.int64, copy=False), op.attrs["transposed"], op.attrs["ignore_index"]
    kernels.head.head_weight_grad(dw, dbias, x, w, bias, labels, sums, grad, transposed, ignored, beta)


def _input_grad(op: Op, dx: np.ndarray, slopes: np.ndarray, grad: np.ndarray) -> None:
    kernels.broadcasting.combine(dx, slopes, grad.reshape(*slopes.shape[:-1], 1), "multiply")


def _head_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    (x, w, bias, _), (_, sums, slopes) = op.args, op.outs
    dx = rewriter.emit(_INPUT_GRAD, [slopes, grad], [x.like()]).result if wanted[0] else None
    dw, dbias = w.like() if wanted[1] else None, bias.like() if wanted[2] else None
    if dbias:
        rewriter.emit(_BOTH_GRADS, [*op.args, sums, grad], [dw, dbias], **op.attrs)
    elif dw:
        rewriter.emit(_WEIGHT_GRAD, [*op.args, sums, grad], [dw], **op.attrs)
    return [dx, dw, dbias, None]


def _product(op: Op) -> float:
    x, w = op.args[:2]
    return 2.0 * x.numel / x.shape[-1] * w.numel


_HEAD_LOSS = kernel(
    "head_loss", _head_loss, _head_gradient, splits=True, flops=lambda op: _product(op) * (len(op.results) - 1)
)
_INPUT_GRAD = kernel("head_input_grad", _input_grad)
_BOTH_GRADS = kernel("head_weight_and_bias_grad", _weight_grads, flops=lambda op: _product(op) * len(op.results))
_WEIGHT_GRAD = kernel(
    "head_weight_grad",
    lambda op, dw, *given, **options: _weight_grads(op, dw, None, *given, **options),
    adds=True,
    flops=lambda op: 2 * _product(op),
)


def _logits(steps: int) -> Any:
    """The layer's result, after that many casts, reshapes and slices at most."""
    layer = named("logits", either(BIASED, PRODUCT))
    return either(layer, op(f"cast assign slice {RESHAPES}", _logits(steps - 1))) if steps else layer


def _keeps_classes(step: Op) -> bool:
    source, result = step.args[0], step.result
    if kind_of(step) == "slice":
        is_fixed = all(type(bound) is Const for bound in step.args[1:])
        return is_fixed and not any(is_last_axis(axis, source) for axis in step.attrs["axes"])
    return is_dense(source, result) and source.shape[-1:] == result.shape[-1:]


def _selected(x: Value, steps: list[Op], rewriter: Rewriter) -> Value:
    """A language model drops the logits of its last position. The same slices are taken of `x` instead."""
    for step in (step for step in steps if kind_of(step) == "slice"):
        before, after = (Value((*each.shape[:-1], x.shape[-1]), x.dtype) for each in (step.args[0], step.result))
        x = x if x.shape == before.shape else rewriter.emit(VIEW, [x], [before]).result
        (x,) = rewriter.splice(
            OpSequence((x,), (step.replace(args=(x, *step.args[1:]), outs=(after,)),), (after,)), [x]
        )
    return x


def _to_head_loss(match: Match) -> list[Op] | None:
    root, x, w, bias, labels = match.root, match["x"], match["w"], match["bias"], match["labels"]
    (softmax, loss), layer = root.outs, match.maker("logits")
    steps = list(reversed(match.ops[1 : match.ops.index(layer)]))
    if not is_linear(match) or not is_dense(x, w, bias or x, loss) or len(x.shape) < 2 or not match.is_inner(softmax):
        return None
    if not has_one_label_each(labels, loss):
        return None
    if (
        not is_last_axis(root.attrs["axis"], softmax)
        or not all(map(_keeps_classes, steps))
        or softmax.numel < _FEWEST_LOGITS
    ):
        return None
    rewriter = match.facts.context.rewriter(match.graph)
    rewriter.at(root)
    rows = _selected(x, steps, rewriter)
    outs = [
        loss,
        Value((2, loss.numel), "float32"),
        rows.like(dtype="float32") if x in match.facts.requires_grad else None,
    ]
    transposed = (match.maker("product") if bias else layer).attrs["transpose_y"]
    rewriter.emit(
        _HEAD_LOSS, [rows, w, bias, labels], outs, transposed=transposed, ignore_index=root.attrs["ignore_index"]
    )
    return rewriter.ops


@register_pass("fuse_head")
class FuseHead(KernelFusion):
    after = ("constants",)
    provides = ("fused_head",)
    rules = (
        (
            op("cross_entropy_with_softmax", _logits(_LONGEST), "labels", soft_label=False, use_softmax=True),
            _to_head_loss,
        ),
    )
