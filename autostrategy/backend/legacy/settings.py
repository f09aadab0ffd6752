"""Settings of ops with which oneDNN or paddle2onnx computes something else than Paddle does, often in silence."""

from collections.abc import Callable

from autostrategy.graph import Op


def _divides(sizes: tuple[int, ...], others: tuple[int, ...]) -> bool:
    return all(size == 1 or (0 < size <= other and other % size == 0) for size, other in zip(sizes[2:], others[2:]))


def _resizing(op: Op) -> str | None:
    (x, *_), attrs = op.args, op.attrs
    if attrs["align_corners"] or (attrs["interp_method"] != "nearest" and attrs["align_mode"]):
        return "align_corners or align_mode"
    if attrs["scale"]:
        return None if all(scale.is_integer() for scale in attrs["scale"]) else "a scale that is no whole number"
    is_exact = attrs["interp_method"] != "nearest" or _divides(x.shape, op.result.shape)
    return None if is_exact else "a size that is no multiple of the input's"


def _pooling(op: Op) -> str | None:
    attrs = op.attrs
    if attrs["adaptive"]:
        return None if _divides(op.result.shape, op.args[0].shape) else "a size that does not divide the input's"
    is_plain_maximum = attrs["pooling_type"] == "max" and not any(attrs["paddings"])
    return "ceil_mode" if attrs["ceil_mode"] and not is_plain_maximum else None


def _convolution(op: Op) -> str | None:
    return (
        "dilated SAME padding" if op.attrs["padding_algorithm"] == "SAME" and max(op.attrs["dilations"]) > 1 else None
    )


_CHECKS: dict[str, Callable[[Op], str | None]] = {
    **dict.fromkeys(("nearest_interp", "bilinear_interp"), _resizing),
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv3d", "conv2d_transpose"), _convolution),
    "pool2d": _pooling,
    "softplus": lambda op: None if (op.attrs["beta"], op.attrs["threshold"]) == (1, 20) else "a beta or a threshold",
}


def misread_setting(op: Op) -> str | None:
    if str(op.attrs.get("data_format", "")).endswith("C"):
        return "its channels last"
    return _CHECKS[op.kind](op) if op.kind in _CHECKS else None
