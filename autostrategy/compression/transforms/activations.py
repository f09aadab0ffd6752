"""The activation quantizers of compression training as Paddle's own ops, which an inference model can hold."""

from collections.abc import Mapping
from typing import Any

import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compression.transforms.records import KEY
from autostrategy.graph import Graph


def frozen(graph: Graph, metadata: Mapping[str, Any], updates: int) -> Graph:
    """The graph with each quantizer as it stands after `updates`."""
    rewriter, ranges = Rewriter(graph, "export"), metadata.get(KEY, {}).get("ranges", {})
    for op in rewriter:
        if op.kind != "quantize_activation":
            rewriter.keep(op)
            continue
        x, attrs = op.args[0], op.attrs
        grid, rank = (attrs["bits"], attrs["symmetric"]), len(x.shape)
        if updates >= attrs["offset"] and attrs["per"] != "static":
            axes = list(range(rank - 1 if attrs["per"] == "token" else min(1, rank - 1), rank))
            x = rewriter.call(_dynamic, x, axes, *grid)
        elif updates >= attrs["offset"] and attrs["layer"] in ranges:
            x = rewriter.call(_static, x, *ranges[attrs["layer"]], *grid)
        rewriter.replace(op.result, x)
    return rewriter.finish()


def _static(x: Any, low: float, high: float, bits: int, symmetric: bool) -> Any:
    return _rounded(x, paddle.full([1], low, x.dtype), paddle.full([1], high, x.dtype), bits, symmetric)


def _dynamic(x: Any, axes: list[int], bits: int, symmetric: bool) -> Any:
    if not symmetric or bits > 2:
        return _rounded(x, paddle.min(x, axes, keepdim=True), paddle.max(x, axes, keepdim=True), bits, symmetric)
    mean = x.abs().mean(axes, keepdim=True)
    if bits == 1:
        return x.sign() * mean
    large = (x.abs() > 0.7 * mean).astype(x.dtype)
    return x.sign() * large * ((x.abs() * large).sum(axes, keepdim=True) / large.sum(axes, keepdim=True).clip(min=1))


def _rounded(x: Any, low: Any, high: Any, bits: int, symmetric: bool) -> Any:
    """As `backend.quantize.fake_quantize`, for shapes that are open."""
    largest = paddle.maximum(low.abs(), high.abs())
    step = (2 * largest if symmetric else high - low) / 2.0**bits
    step = step + largest * (1 - step.sign())
    divisor = step + (1 - step.sign())
    if symmetric:
        return (x / divisor).round().clip(-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) * step
    origin = (low / divisor).round() * step
    return ((x - origin) / divisor).round().clip(0, 2.0**bits - 1) * step + origin
