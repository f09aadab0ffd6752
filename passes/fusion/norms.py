"""Layer norm and RMS norm, as Paddle's op or written out."""

import math
from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Op, Value

from .activations import is_last_axis
from .base import KernelFusion, Match, is_dense
from .kernel import kernel
from .patterns import either, kind_of, named, number, op


def _layer_norm(op: Op, out: Any, mean: Any, variance: Any, x: np.ndarray, scale: Any, bias: Any) -> None:
    kernels.norms.layer_norm(out, mean, variance, x.reshape(mean.size, -1), scale, bias, op.attrs["epsilon"])


def _layer_norm_grad(
    op: Op, dx: Any, dscale: Any, dbias: Any, x: np.ndarray, scale: Any, mean: Any, variance: Any, grad: Any
) -> None:
    x = x.reshape(mean.size, -1)
    kernels.norms.layer_norm_grad(dx, dscale, dbias, x, scale, mean, variance, grad, op.attrs["epsilon"])


def _gradients(op: Op, wanted: list[bool]) -> list[Any]:
    """That of the input is a step on the way to the others, so it is always there."""
    return [op.args[0].like(), *(arg.like() if want else None for arg, want in zip(op.args[1:], wanted[1:]))]


def _layer_norm_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> tuple[Any, ...]:
    return rewriter.emit(_LAYER_NORM_GRAD, [*op.args[:2], *op.outs[1:], grad], _gradients(op, wanted), **op.attrs).outs


def _rms_norm_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> tuple[Any, ...]:
    return rewriter.emit(_RMS_NORM_GRAD, [*op.args, op.outs[1], grad], _gradients(op, wanted)).outs


_LAYER_NORM = kernel("fused_layer_norm", _layer_norm, _layer_norm_gradient)
_LAYER_NORM_GRAD = kernel("fused_layer_norm_grad", _layer_norm_grad)
_RMS_NORM = kernel("fused_rms_norm", lambda op, *given: kernels.norms.rms_norm(*given, **op.attrs), _rms_norm_gradient)
_RMS_NORM_GRAD = kernel("fused_rms_norm_grad", lambda op, *given: kernels.norms.rms_norm_grad(*given))


def _from_op(match: Match) -> Op | None:
    root = match.root
    if not is_dense(*filter(None, root.args), *root.outs) or not match.facts.requires_grad.isdisjoint(root.outs[1:]):
        return None
    if any(statistic.dtype != "float32" for statistic in root.outs[1:]):
        return None
    return match.fused(_LAYER_NORM, root.args, epsilon=root.attrs["epsilon"])


def _normalized(x: Any) -> Any:
    """x / sqrt(mean(x ** 2) + epsilon), and the same times a weight."""
    square = either(op("square", x), op("pow", x, y=2), op("elementwise_pow", x, number(2)), op("multiply", x, x))
    # Tensor.var divides a sum by the count.
    count: Any = named("n", either(number(), op("divide", number(), number())))
    count = either(count, op("detach", count))
    mean = either(op("mean", square, keepdim=True), op("divide", op("sum", square, keepdim=True), count))
    shifted = named("shifted", op("scale", mean, number(1)))
    unit = either(op("multiply", x, op("rsqrt", shifted)), op("divide", x, op("sqrt", shifted)))
    return either(op("multiply", unit, "scale"), unit)


_CENTRED = _normalized(op("subtract", "x", op("mean", "x", keepdim=True)))


def _count(match: Match) -> float:
    if number()(match["n"]):
        return match["n"].value
    total, parts = match.maker("n").args
    return total.value / parts.value if parts.value else math.nan


def _written_out(match: Match) -> tuple[list[Any], Value, float] | None:
    """The operands, the type of a statistic, and epsilon."""
    x, weights = match["x"], [match["scale"], match["bias"]]
    if not is_dense(x, *filter(None, weights)) or match.root.result.shape != x.shape:
        return None
    for axes in (item.args[1] for item in match.ops if kind_of(item) in ("mean", "sum")):
        if type(axes) is not Const or not isinstance(axes.value, tuple) or len(axes.value) != 1:
            return None
        if not is_last_axis(axes.value[0], x):
            return None
    if any(weight and weight.shape != x.shape[-1:] for weight in weights):
        return None
    if match["n"] is not None and _count(match) != x.shape[-1]:
        return None
    return [x, *weights], Value(x.shape[:-1], "float32"), match.maker("shifted").attrs["bias"]


def _to_layer_norm(match: Match) -> Op | None:
    if (found := _written_out(match)) is None:
        return None
    args, statistic, epsilon = found
    return match.fused(_LAYER_NORM, args, [match.root.result, statistic, statistic.like()], epsilon=epsilon)


def _to_rms_norm(match: Match) -> Op | None:
    if (found := _written_out(match)) is None:
        return None
    args, statistic, epsilon = found
    return match.fused(_RMS_NORM, args[:2], [match.root.result, statistic], eps=epsilon)


def _is_wide(match: Match) -> bool:
    return all(value.dtype == "float32" for item in match.ops for value in item.inputs)


def _to_gpu_layer_norm(match: Match) -> list[Op] | None:
    found = _written_out(match) if _is_wide(match) else None
    return found and match.called(gpu_fusions.layer_norm, *found[0], found[2])


def _to_gpu_rms_norm(match: Match) -> list[Op] | None:
    found = _written_out(match) if match["scale"] and _is_wide(match) else None
    return found and match.called(gpu_fusions.rms_norm, *found[0][:2], found[2])


@register_pass("fuse_norm")
class FuseNorm(KernelFusion):
    after = ("constants",)
    provides = ("fused_norms",)
    rules = (
        (op("layer_norm"), _from_op),
        (either(op("add", _CENTRED, "bias"), _CENTRED), _to_layer_norm),
        (_normalized("x"), _to_rms_norm),
    )
    gpu_rules = (
        (either(op("add", _CENTRED, "bias"), _CENTRED), _to_gpu_layer_norm),
        (_normalized("x"), _to_gpu_rms_norm),
    )
