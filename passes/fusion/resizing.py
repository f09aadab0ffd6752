"""`interpolate` with nearest, bilinear and bicubic weights."""

from functools import lru_cache
from typing import Any

import numpy as np
import paddle

from autostrategy import kernels
from autostrategy.backend import modes, tensors
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value
from autostrategy.graph.binding import hinted

from .base import KernelFusion, Match, is_dense
from .kernel import kernel
from .patterns import op


@lru_cache(512)
def _taps(before: int, after: int, scale: float | None, mode: str, corners: bool, align_mode: int) -> tuple[Any, Any]:
    """For one axis, and for its gradient. Paddle's own op gives the weights, as each mode rounds in its own way."""
    # The other axis grows, or Paddle would copy an image whose size a scale leaves as it is.
    size: dict[str, Any] = {"size": [2, after]} if scale is None else {"scale_factor": [2.0, scale]}
    with modes.eager():
        units = tensors.from_numpy(np.eye(before, dtype="float32").reshape(1, before, 1, before))
        found = paddle.nn.functional.interpolate(units, mode=mode, align_corners=corners, align_mode=align_mode, **size)
    matrix = tensors.to_numpy(found)[0, :, 0]
    return kernels.resizing.Taps.of(matrix.T), kernels.resizing.Taps.of(matrix)


def _resize(op: Op, out: np.ndarray, x: np.ndarray) -> None:
    attrs, is_grad = op.attrs, op.attrs.get("_is_grad", False)
    image, result = (out, x) if is_grad else (x, out)
    method = attrs["mode"], attrs["align_corners"], attrs["align_mode"]
    axes = zip(image.shape[2:], result.shape[2:], attrs["scale"] or (None, None))
    down, across = (_taps(*axis, *method)[is_grad] for axis in axes)
    kernels.resizing.resize(out, x, down, across)


def _gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Value]:
    return [rewriter.emit(_RESIZE_GRAD, [grad], [op.args[0].like()], **op.attrs, _is_grad=True).result]


_RESIZE, _RESIZE_GRAD = kernel("resize", _resize, _gradient), kernel("resize_grad", _resize)
_LONGEST = 1024  # of an axis, as finding the weights takes its square


def _to_resize(match: Match) -> Op | None:
    root, x, attrs = match.root, match["x"], match.root.attrs
    if not is_dense(x, root.result) or root.args[3] is not None or x.shape == root.result.shape:
        return None
    if (attrs["scale"] and any(root.args[1:])) or max(hinted(x.shape[2:])) > _LONGEST:
        return None
    settings = {name: attrs[name] for name in ("align_corners", "align_mode")}
    return match.fused(_RESIZE, [x], mode=attrs["interp_method"], scale=tuple(attrs["scale"]), **settings)


@register_pass("fuse_resize")
class FuseResize(KernelFusion):
    after = ("constants",)
    rules = ((op("nearest_interp bilinear_interp bicubic_interp", "x", data_format="NCHW"), _to_resize),)
