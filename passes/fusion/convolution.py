"""A convolution as one matrix product for many samples. Paddle's CPU op makes a small one for each."""

import math
from typing import Any

from autostrategy import kernels
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value

from .base import Fusion, Match, is_dense
from .kernel import kernel
from .patterns import op


def _window(op: Op) -> Any:
    return kernels.convolution.Window(op.attrs["strides"], op.attrs["before"], op.attrs["dilations"])


def _convolution_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    x, w = op.args
    return [
        rewriter.emit(_INPUT_GRAD, [grad, w], [x.like()], **op.attrs).result if wanted[0] else None,
        rewriter.emit(_WEIGHT_GRAD, [x, grad], [w.like()], **op.attrs).result if wanted[1] else None,
    ]


def _product(name: str, **traits: Any) -> Any:
    def compute(op: Op, *given: Any, **options: Any) -> None:
        getattr(kernels.convolution, name)(*given, _window(op), **options)

    return kernel(name, compute, flops=lambda op: op.attrs["_flops"], **traits)


_CONVOLUTION = _product("convolution", gradient=_convolution_gradient, splits=True)
_INPUT_GRAD = _product("convolution_input_grad")
_WEIGHT_GRAD = _product("convolution_weight_grad", adds=True)


def _to_convolution(match: Match) -> Op | None:
    x, w, out, attrs = match["x"], match["w"], match.root.result, match.root.attrs
    if not is_dense(x, w, out):
        return None
    strides, dilations, paddings = (tuple(attrs[name]) for name in ("strides", "dilations", "paddings"))
    if attrs["padding_algorithm"] == "SAME":  # Paddle drops the dilation here
        sizes = zip(out.shape[2:], strides, w.shape[2:], x.shape[2:])
        before, dilations = tuple(max((o - 1) * s + k - size, 0) // 2 for o, s, k, size in sizes), (1, 1)
    else:
        before = (0, 0) if attrs["padding_algorithm"] == "VALID" else paddings[:: len(paddings) // 2]
    flops = 2.0 * out.numel * math.prod(w.shape[1:])
    return match.fused(_CONVOLUTION, [x, w], strides=strides, before=before, dilations=dilations, _flops=flops)


@register_pass("fuse_convolution")
class FuseConvolution(Fusion):
    aliases = ("fuse_resunit",)
    after = ("constants",)
    rules = ((op("conv2d", "x", "w", groups=1, data_format="NCHW"), _to_convolution),)
