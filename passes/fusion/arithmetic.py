"""What arithmetic the other fusions have left. Paddle runs it on one thread, and slowly where it broadcasts."""

from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.graph import Const, Op, Value

from .base import KernelFusion, Match, is_dense, is_large
from .kernel import Kernel, kernel
from .layouts import VIEW
from .patterns import either, kind_of, number, op


def _combining(name: str, operation: str = "") -> Kernel:
    def compute(op: Op, out: np.ndarray, a: np.ndarray, b: np.ndarray | None = None) -> None:
        a = a if "axes" not in op.attrs else a.reshape(_kept(out.shape, op.attrs["axes"]))
        kernels.broadcasting.combine(out, a, b, operation, _factor(op, a.size / out.size), op.attrs.get("shift", 0.0))

    return kernel(f"fused_{name}", compute)


def _sum(op: Op, out: np.ndarray, a: np.ndarray, b: np.ndarray | None = None) -> None:
    out = out if "axes" not in op.attrs else out.reshape(_kept(a.shape, op.attrs["axes"]))
    kernels.broadcasting.reduce(out, a, b, _factor(op, out.size / a.size))


def _kept(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _factor(op: Op, share: float) -> float:
    return share if op.attrs.get("mean") else op.attrs.get("factor", 1.0)


_BINARY = {name: _combining(name, name) for name in ("add", "subtract", "multiply", "divide")}
_SCALE, _SPREAD, _SUM = _combining("scale"), _combining("sum_grad"), kernel("fused_sum", _sum)


def _fits(match: Match, *args: Any) -> bool:
    values = *args, *match.root.results
    return is_dense(*values) and any(map(is_large, values))


def _to_binary(match: Match) -> Op | None:
    return match.fused(_BINARY[kind_of(match.root)], match.root.args) if _fits(match, *match.root.args) else None


def _to_scale(match: Match) -> Op | None:
    (x, factor), attrs = match.root.args, match.root.attrs
    if not _fits(match, x) or (attrs["bias"] and not attrs["bias_after_scale"]):
        return None
    return match.fused(_SCALE, [x], factor=factor.value, shift=attrs["bias"])


def _to_square(match: Match) -> Op | None:
    return match.fused(_BINARY["multiply"], [match["x"]] * 2) if _fits(match, match["x"]) else None


def _to_square_grad(match: Match) -> Op | None:
    return match.fused(_BINARY["multiply"], match.root.args, factor=2.0) if _fits(match, *match.root.args) else None


def _to_reduction(match: Match) -> Op | None:
    """Or its gradient."""
    root, (whole, *_, axes) = match.root, match.root.args
    if not _fits(match, match["x"]) or type(axes) is not Const or not isinstance(axes.value, tuple) or not whole.shape:
        return None
    rank = len(whole.shape)
    summed = tuple(axis % rank for axis in (() if root.attrs.get("reduce_all") else axes.value) or range(rank))
    primitive = _SPREAD if root.kind.endswith("_grad") else _SUM
    return match.fused(primitive, [match["x"]], axes=summed, mean=root.kind.startswith("mean"))


def _product(match: Match, out: Value, grad: Value, other: Value | None, factor: float = 1.0) -> Op:
    """grad * other * factor, summed to the shape of `out`."""
    if out.shape != grad.shape:
        return match.fused(_SUM, [grad, other], [out], factor=factor)
    if other is None and factor == 1 and out.dtype == grad.dtype:
        return match.fused(VIEW, [grad], [out])
    return match.fused(_SCALE if other is None else _BINARY["multiply"], [grad, other], [out], factor=factor)


def _to_gradients(match: Match) -> list[Op] | None:
    root, (x, y, *_, grad), (dx, dy) = match.root, match.root.args, match.root.outs
    kind = kind_of(root).removesuffix("_grad")
    if not _fits(match, *root.args[0 if kind in ("multiply", "divide") else 2 :]):
        return None
    if kind != "divide":
        factors = (
            [(y, 1.0), (x, 1.0)] if kind == "multiply" else [(None, 1.0), (None, -1.0 if kind == "subtract" else 1.0)]
        )
        return [_product(match, out, grad, *own) for out, own in zip((dx, dy), factors) if out]
    if dx and dx.shape != grad.shape:
        return None
    ops = [match.fused(_BINARY["divide"], [grad, y], [dx])] if dx else []
    if dy:
        ops.append(_product(match, dy.like(dtype="float32"), grad, root.args[2], -1.0))
        ops.append(match.fused(_BINARY["divide"], [ops[-1].result, y], [dy]))
    return ops


@register_pass("fuse_arithmetic")
class FuseArithmetic(KernelFusion):
    phase = "fuse"
    after = ("fused_residuals",)
    rules = (
        (op("add subtract multiply divide"), _to_binary),
        (op("add_grad subtract_grad multiply_grad divide_grad", axis=-1), _to_gradients),
        (op("scale", "x", number()), _to_scale),
        (either(op("square", "x"), op("pow", "x", y=2)), _to_square),
        (either(op("square_grad"), op("pow_grad", y=2)), _to_square_grad),
        (either(op("sum mean", "x"), op("sum_grad mean_grad", "whole", "x")), _to_reduction),
    )
