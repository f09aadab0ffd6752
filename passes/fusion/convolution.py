"""Dense, grouped, depthwise and transposed convolutions. Paddle makes a small product for each sample and group."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autostrategy import kernels
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value

from .base import KernelFusion, Match, is_dense
from .kernel import Kernel, kernel
from .patterns import kind_of, op


def window_of(op: Op) -> Any:
    return kernels.windows.Window(op.attrs["strides"], op.attrs["before"], op.attrs.get("dilations", (1, 1)))


def padding_before(op: Op, image: Value, result: Value, taps: Sequence[int]) -> tuple[int, ...]:
    """For one of Paddle's ops, whose window of `taps` moves over `image`."""
    if op.attrs["padding_algorithm"] == "SAME":
        sizes = zip(result.shape[2:], op.attrs["strides"], taps, image.shape[2:])
        return tuple(max((count - 1) * stride + length - size, 0) // 2 for count, stride, length, size in sizes)
    paddings = tuple(op.attrs["paddings"])
    return (0, 0) if op.attrs["padding_algorithm"] == "VALID" else paddings[:: len(paddings) // 2]


class _Products(NamedTuple):
    forward: Kernel
    transposed: Kernel


def _products(name: str) -> _Products:
    """A transposed convolution is the input gradient of a plain one, and the other way round."""

    def product(kind: str, function: str, **traits: Any) -> Kernel:
        def compute(op: Op, *given: Any, **options: Any) -> None:
            getattr(getattr(kernels, name), name + function)(*given, window_of(op), **options)

        return kernel(name + kind, compute, flops=lambda op: op.attrs["_flops"], **traits)

    def gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
        x, w = op.args
        reverse, images = (input_grad, [x, grad]) if op.impl is forward else (forward, [grad, x])
        return [
            rewriter.emit(reverse, [grad, w], [x.like()], **op.attrs).result if wanted[0] else None,
            rewriter.emit(weight_grad, images, [w.like()], **op.attrs).result if wanted[1] else None,
        ]

    forward = product("", "", gradient=gradient, splits=True)
    input_grad, weight_grad = product("_input_grad", "_input_grad"), product("_weight_grad", "_weight_grad", adds=True)
    return _Products(forward, product("_transpose", "_input_grad", gradient=gradient, splits=True))


_CONVOLUTION, _DEPTHWISE = _products("convolution"), _products("depthwise")


def _to_convolution(match: Match) -> Op | None:
    root, x, w = match.root, match["x"], match["w"]
    is_transposed, is_same = kind_of(root).endswith("transpose"), root.attrs["padding_algorithm"] == "SAME"
    if not is_dense(x, w, root.result) or (is_transposed and is_same):
        return None
    image, result = (root.result, x) if is_transposed else (x, root.result)
    products = _DEPTHWISE if w.shape[:2] == (image.shape[1], 1) else _CONVOLUTION
    return match.fused(
        products.transposed if is_transposed else products.forward,
        [x, w],
        strides=tuple(root.attrs["strides"]),
        before=padding_before(root, image, result, w.shape[2:]),
        dilations=(1, 1) if is_same else tuple(root.attrs["dilations"]),  # as Paddle drops them
        _flops=2.0 * result.numel * math.prod(w.shape[1:]),
    )


_KINDS = "conv2d depthwise_conv2d conv2d_transpose depthwise_conv2d_transpose"


@register_pass("fuse_convolution")
class FuseConvolution(KernelFusion):
    aliases = ("fuse_resunit",)
    after = ("constants",)
    rules = ((op(_KINDS, "x", "w", data_format="NCHW"), _to_convolution),)
