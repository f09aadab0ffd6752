"""Activations, softmax, cross entropy and dropout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value

from .base import KernelFusion, Match, Rule, is_dense, is_gpu_dense
from .kernel import Kernel, kernel
from .patterns import either, kind_of, number, op


def _pointwise(name: str, module: str = "activations", from_result: bool = False) -> Kernel:
    """The kernels `name` and `name`_grad. The second reads the operands of the first, or else its result."""

    def calling(function: str) -> Callable[..., None]:
        return lambda op, *given: getattr(getattr(kernels, module), function)(*given, **op.attrs)

    backward = kernel(f"fused_{name}_grad", calling(f"{name}_grad"))

    def gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> tuple[Value, ...]:
        saved = op.outs if from_result else op.args
        return rewriter.emit(backward, [*saved, grad], [arg.like() for arg in op.args], **op.attrs).outs

    return kernel(f"fused_{name}", calling(name), gradient)


def _rule(pattern: Any, primitive: Kernel) -> Rule:
    def replace(match: Match) -> Op | None:
        args = [match["x"]] if match["up"] is None else [match["x"], match["up"]]
        if not is_dense(*args) or any(arg.shape != match.root.result.shape for arg in args):
            return None
        return match.fused(primitive, args)

    return pattern, replace


def _gelu(op: Op, out: np.ndarray, slope: np.ndarray | None, x: np.ndarray) -> None:
    if slope is None:
        kernels.activations.gelu(out, x, **op.attrs)
    else:
        kernels.activations.gelu_with_slope(out, slope, x, **op.attrs)


def _gelu_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Value]:
    return [rewriter.emit(_GELU_GRAD, [op.outs[1], grad], [op.args[0].like()]).result]


_GELU = kernel("fused_gelu", _gelu, _gelu_gradient)
_GELU_GRAD = kernel("fused_gelu_grad", lambda op, *given: kernels.activations.multiply(*given))


def _to_gelu(match: Match) -> Op | None:
    """Backward keeps the slope in place of the input."""
    x, root = match["x"], match.root
    if not is_dense(x):
        return None
    outs = [root.result, root.result.like() if x in match.facts.requires_grad else None]
    return match.fused(_GELU, [x], outs, approximate=root.attrs["approximate"])


_SILU = either(op("silu swish", "x"), op("multiply", "x", op("sigmoid", "x")))
_GATED = op("multiply", _SILU, "up")


# Each with the attributes that become the kernel's two parameters.
_PARAMETERS = {"hardtanh": ("t_min", "t_max"), "hardsigmoid": ("slope", "offset"), "leaky_relu": ("negative_slope",)}
_PIECEWISE = "relu6 hardtanh hardswish hardsigmoid leaky_relu"
ACTIVATIONS = f"relu silu swish {_PIECEWISE}"


def described(activation: Op) -> tuple[Any, ...]:
    """One of `ACTIVATIONS` as the kernels name it, and its parameters."""
    kind = kind_of(activation)
    own = (kind, *(activation.attrs[name] for name in _PARAMETERS.get(kind, ())))
    return {"relu6": ("hardtanh", 0.0, 6.0), "swish": ("silu",)}.get(kind, own)


def activation_of(op: Op) -> Any:
    return kernels.nonlinearities.Activation.named(*op.attrs.get("activation", ()))


def _piecewise_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Value]:
    return [rewriter.emit(_ACTIVATION_GRAD, [op.args[0], grad], [op.args[0].like()], **op.attrs).result]


_ACTIVATION = kernel(
    "fused_activation",
    lambda op, out, x: kernels.nonlinearities.activate(out, x, activation_of(op)),
    _piecewise_gradient,
)
_ACTIVATION_GRAD = kernel(
    "fused_activation_grad", lambda op, dx, x, dy: kernels.nonlinearities.activate_grad(dx, x, dy, activation_of(op))
)


def _to_piecewise(match: Match) -> Op | None:
    return match.fused(_ACTIVATION, [match["x"]], activation=described(match.root)) if is_dense(match["x"]) else None


def _to_gpu_swiglu(match: Match) -> list[Op] | None:
    x, up = match["x"], match["up"]
    return match.called(gpu_fusions.swiglu, x, up) if is_gpu_dense(x, up) and x.shape == up.shape else None


@register_pass("fuse_activation")
class FuseActivation(KernelFusion):
    aliases = ("fuse_elewise_add_act", "fused_feedforward", "fuse_bn_act", "fuse_relu_depthwise_conv")
    after = ("constants", "fused_batch_norm")
    rules = (
        _rule(either(_GATED, op("swiglu", "x", "up")), _pointwise("swiglu")),
        _rule(_SILU, _pointwise("silu")),
        (op("gelu", "x"), _to_gelu),
        _rule(op("relu", "x"), _pointwise("relu", from_result=True)),
        (op(_PIECEWISE, "x"), _to_piecewise),
    )
    gpu_rules = ((_GATED, _to_gpu_swiglu),)


def is_last_axis(axis: Any, value: Value) -> bool:
    return bool(value.shape) and axis in (-1, len(value.shape) - 1)


_SOFTMAX = _pointwise("softmax", "attention", from_result=True)


def _to_softmax(match: Match) -> Op | None:
    x = match["x"]
    return match.fused(_SOFTMAX, [x]) if is_dense(x) and is_last_axis(match.root.attrs["axis"], x) else None


@register_pass("fuse_softmax")
class FuseSoftmax(KernelFusion):
    after = ("constants", "fused_attention")
    rules = ((op("softmax", "x"), _to_softmax),)


def _cross_entropy(op: Op, loss: np.ndarray, softmax: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> None:
    kernels.loss.cross_entropy(loss, softmax, logits, labels.astype(np.int64, copy=False), **op.attrs)


def _cross_entropy_grad(op: Op, out: np.ndarray, softmax: np.ndarray, labels: np.ndarray, grad: np.ndarray) -> None:
    kernels.loss.cross_entropy_grad(out, softmax, labels.astype(np.int64, copy=False), grad, **op.attrs)


def _cross_entropy_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    logits, labels = op.args
    return [rewriter.emit(_CROSS_ENTROPY_GRAD, [op.outs[1], labels, grad], [logits.like()], **op.attrs).result, None]


_CROSS_ENTROPY = kernel("fused_cross_entropy", _cross_entropy, _cross_entropy_gradient)
_CROSS_ENTROPY_GRAD = kernel("fused_cross_entropy_grad", _cross_entropy_grad)


def has_one_label_each(labels: Any, loss: Value) -> bool:
    return type(labels) is Value and labels.dtype in ("int32", "int64") and labels.numel == loss.numel


def _to_cross_entropy(match: Match) -> Op | None:
    (softmax, loss), attrs = match.root.outs, match.root.attrs
    logits, labels = match["logits"], match["labels"]
    if not is_dense(logits, loss) or not is_last_axis(attrs["axis"], logits) or softmax in match.facts.requires_grad:
        return None
    if not has_one_label_each(labels, loss):
        return None
    return match.fused(_CROSS_ENTROPY, [logits, labels], [loss, softmax], ignore_index=attrs["ignore_index"])


@register_pass("fuse_cross_entropy")
class FuseCrossEntropy(KernelFusion):
    after = ("constants", "fused_head")
    rules = (
        (op("cross_entropy_with_softmax", "logits", "labels", soft_label=False, use_softmax=True), _to_cross_entropy),
    )


def _dropout(op: Op, out: np.ndarray, x: np.ndarray, seed: np.ndarray) -> None:
    kernels.dropout.dropout(out, x, seed.item(0), op.attrs["rate"], op.attrs["factor"])


def _dropout_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    """The same seed gives the same mask, so none is stored."""
    return [rewriter.emit(_DROPOUT, [grad, op.args[1]], [op.args[0].like()], **op.attrs).result, None]


_DROPOUT = kernel("fused_dropout", _dropout, _dropout_gradient)


def _to_dropout(match: Match) -> Op | None:
    root, rate = match.root, match.root.args[2].value
    if root.seed is None or not is_dense(match["x"]) or not 0 <= rate < 1 or not match.is_inner(*root.results[1:]):
        return None
    factor = 1 / (1 - rate) if root.attrs["mode"] == "upscale_in_train" else 1.0
    return match.fused(_DROPOUT, [match["x"], root.seed], [root.result], rate=rate, factor=factor)


@register_pass("fuse_dropout")
class FuseDropout(KernelFusion):
    aliases = ("fused_dropout_add_pass",)
    after = ("constants", "fused_attention")
    rules = ((op("dropout", "x", "seed", number(), is_test=False), _to_dropout),)
