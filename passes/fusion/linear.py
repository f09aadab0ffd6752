"""Linear layers with their bias, and additions that broadcast."""

import math
from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value

from .base import KernelFusion, Match, is_dense
from .casts import CAST
from .kernel import kernel
from .patterns import either, named, op


def _matrix(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _linear(op: Op, out: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> None:
    kernels.blas.gemm(_matrix(out), _matrix(x), w, trans_b=op.attrs["transpose_y"], bias=bias)


def _input_grad(op: Op, dx: np.ndarray, grad: np.ndarray, w: np.ndarray) -> None:
    kernels.blas.gemm(_matrix(dx), _matrix(grad), w, trans_b=not op.attrs["transpose_y"])


def _weight_grad(op: Op, dw: np.ndarray, left: np.ndarray, right: np.ndarray, beta: float = 0.0) -> None:
    kernels.blas.gemm(dw, _matrix(left), _matrix(right), trans_a=True, beta=beta)


def _bias_grad(op: Op, out: np.ndarray, grad: np.ndarray, beta: float = 0.0) -> None:
    """Sum `grad` over the axes along which `out` was broadcast."""
    if out.size > 1 and out.shape == grad.shape[-out.ndim :]:  # which reads the memory in its order
        return kernels.linear.column_sum(out, grad.reshape(-1, out.size), beta)
    kernels.broadcasting.reduce(out, grad, beta=beta)


def _bias_add(op: Op, out: np.ndarray, x: np.ndarray, bias: np.ndarray) -> None:
    kernels.broadcasting.combine(out, x, bias, "add")


def _linear_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    x, w, bias = op.args
    factors = [grad, x] if op.attrs["transpose_y"] else [x, grad]
    return [
        rewriter.emit(INPUT_GRAD, [grad, w], [x.like()], **op.attrs).result if wanted[0] else None,
        rewriter.emit(WEIGHT_GRAD, factors, [w.like()]).result if wanted[1] else None,
        rewriter.emit(BIAS_GRAD, [grad], [bias.like()]).result if wanted[2] else None,
    ]


def _bias_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    def reduced(arg: Value) -> Value:
        if (arg.shape, arg.dtype) == (grad.shape, grad.dtype):
            return grad
        return rewriter.emit(CAST if arg.shape == grad.shape else BIAS_GRAD, [grad], [arg.like()]).result

    return [reduced(arg) if want else None for arg, want in zip(op.args, wanted)]


def _flops(op: Op) -> float:
    return 2.0 * math.prod(op.args[0].shape[:-1]) * op.args[1].numel


LINEAR = kernel("linear", _linear, _linear_gradient, splits=True, flops=_flops)
INPUT_GRAD = kernel("linear_input_grad", _input_grad, flops=_flops)
WEIGHT_GRAD = kernel(
    "linear_weight_grad", _weight_grad, adds=True, flops=lambda op: 2.0 * op.args[0].numel * op.args[1].shape[-1]
)
BIAS_ADD = kernel("bias_add", _bias_add, _bias_gradient, splits=True)
BIAS_GRAD = kernel("bias_grad", _bias_grad, adds=True)

PRODUCT = op("matmul", "x", "w", transpose_x=False)
BIASED = op("add", named("product", PRODUCT), "bias")


def is_linear(match: Match) -> bool:
    x, w, bias = match["x"], match["w"], match["bias"]
    if not all(type(arg) is Value for arg in (x, w, bias or x)) or len(w.shape) != 2:
        return False
    return bias is None or bias.shape == match["product"].shape[-1:]


def _to_linear(match: Match) -> Op | None:
    x, w, bias = match["x"], match["w"], match["bias"]
    if not is_linear(match) or not is_dense(x, w, bias or x):
        return None
    product = match.maker("product") if bias else match.root
    return match.fused(LINEAR, [x, w, bias], transpose_y=product.attrs["transpose_y"])


def _to_gemm_epilogue(match: Match) -> list[Op] | None:
    # Its gradient is one op, which a schedule that defers weight gradients could not take apart.
    if not is_linear(match) or match.graph.schedule.splits or len(match["x"].shape) < 2:
        return None
    if match["bias"].dtype != match["x"].dtype:
        return None
    if not match["x"].is_static:  # a selection may be empty, which cuBLASLt does not take
        return None
    turned = match.maker("product").attrs["transpose_y"]
    return match.called(gpu_fusions.linear, match["x"], match["w"], match["bias"], turned)


def _to_bias_add(match: Match) -> Op | None:
    x, bias = match.root.args
    return match.fused(BIAS_ADD, [x, bias]) if is_dense(x, bias) and x.shape != bias.shape else None


@register_pass("fuse_linear")
class FuseLinear(KernelFusion):
    aliases = (
        "fuse_gemm_epilogue",
        "fused_gemm_epilogue_pass",
        "fused_feedforward",
        "fused_linear_param_grad_add_pass",
    )
    after = ("constants", "fused_attention", "fused_head", "fused_lstm")
    provides = ("fused_linear",)
    rules = ((either(BIASED, PRODUCT), _to_linear),)
    gpu_rules = ((BIASED, _to_gemm_epilogue),)


@register_pass("fuse_bias")
class FuseBias(KernelFusion):
    """Any other addition that broadcasts, such as a convolution's bias or one that follows a collective."""

    aliases = ("fuse_elewise_add_act",)
    after = ("constants", "fused_attention", "fused_rotary", "fused_norms", "fused_linear", "fused_head")
    rules = ((op("add"), _to_bias_add),)
