"""Pooling, and the product with a gate for each plane that squeeze-and-excite makes of a pooled image."""

from typing import Any

from autostrategy import kernels
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Op, Value

from .base import KernelFusion, Match, is_dense
from .convolution import padding_before, window_of
from .flash.narrowing import aligned
from .kernel import Kernel, kernel
from .patterns import op


def _pooling(name: str, reads_images: bool = False) -> Kernel:
    def calling(function: str) -> Any:
        def compute(op: Op, *given: Any) -> None:
            window = (op.attrs["taps"], window_of(op)) if "taps" in op.attrs else ()
            options = {"exclusive": op.attrs["exclusive"]} if "exclusive" in op.attrs else {}
            getattr(kernels.pooling, function)(*given, *window, **options)

        return compute

    backward = kernel(f"{name}_grad", calling(f"{name}_grad"))

    def gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Value]:
        saved = [op.args[0], op.result] if reads_images else []
        return [rewriter.emit(backward, [*saved, grad], [op.args[0].like()], **op.attrs).result]

    return kernel(name, calling(name), gradient)


_MAX_POOL, _AVERAGE_POOL, _PLANE_MEAN = _pooling("max_pool", True), _pooling("average_pool"), _pooling("plane_mean")


def _to_pool(match: Match) -> Op | None:
    root, x, attrs = match.root, match["x"], match.root.attrs
    taps, is_average = match["taps"].value if type(match["taps"]) is Const else None, attrs["pooling_type"] == "avg"
    if not is_dense(x, root.result) or not isinstance(taps, tuple):
        return None
    if attrs["global_pooling"] or attrs["adaptive"]:
        return match.fused(_PLANE_MEAN, [x]) if is_average and root.result.shape[2:] == (1, 1) else None
    # Paddle's last window may then lie wholly outside the image, where a mean is 0 / 0.
    if attrs["pooling_type"] not in ("max", "avg") or (is_average and attrs["ceil_mode"] and any(attrs["paddings"])):
        return None
    window = {"taps": taps, "strides": tuple(attrs["strides"]), "before": padding_before(root, x, root.result, taps)}
    if is_average:
        return match.fused(_AVERAGE_POOL, [x], **window, exclusive=attrs["exclusive"])
    return match.fused(_MAX_POOL, [x], **window)


def _to_plane_mean(match: Match) -> Op | None:
    x, axes = match["x"], match["axes"]
    if not is_dense(x) or len(x.shape) != 4 or type(axes) is not Const or not isinstance(axes.value, tuple):
        return None
    return match.fused(_PLANE_MEAN, [x]) if sorted(axis % 4 for axis in axes.value) == [2, 3] else None


@register_pass("fuse_pooling")
class FusePooling(KernelFusion):
    after = ("constants",)
    rules = ((op("pool2d", "x", "taps", data_format="NCHW"), _to_pool), (op("mean", "x", "axes"), _to_plane_mean))


def _gate_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    x, factors = op.args
    return [
        rewriter.emit(_GATE, [grad, factors], [x.like()]).result if wanted[0] else None,
        rewriter.emit(_GATE_GRAD, [x, grad], [factors.like()]).result if wanted[1] else None,
    ]


_GATE = kernel(
    "gate",
    lambda op, out, x, factors: kernels.broadcasting.combine(out, x, factors, "multiply"),
    _gate_gradient,
    splits=True,
)
_GATE_GRAD = kernel("gate_grad", lambda op, *given: kernels.broadcasting.reduce(*given))


def _to_gate(match: Match) -> Op | None:
    x, factors = match["x"], match["factors"]
    if not is_dense(x, factors) or len(x.shape) != 4 or x.shape != match.root.result.shape or x.shape == factors.shape:
        return None
    shapes = [(*x.shape[:2], 1, 1), (1, x.shape[1], 1, 1), (1, 1, 1, 1)]
    return match.fused(_GATE, [x, factors]) if aligned(factors.shape, 4) in shapes else None


@register_pass("fuse_gate")
class FuseGate(KernelFusion):
    after = ("constants", "fused_attention", "fused_rotary", "fused_norms")
    rules = ((op("multiply", "x", "factors"), _to_gate),)
