"""Rotary positions. The CPU's kernel reads its operand where it lies."""

from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Value

from .base import KernelFusion, Match, is_dense, is_gpu_dense
from .kernel import kernel
from .layouts import Operand, fills, readings
from .patterns import either, number, op, region


def _halves(op: Op, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half = op.attrs["_layout"].shape[-1] // 2
    return (table, table) if table.shape[-1] == half else (table[..., :half], table[..., half:])


def _rotary(op: Op, out: np.ndarray, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    kernels.rotary.rotate(out, op.attrs["_layout"].of(x), _halves(op, cos), _halves(op, sin))


def _rotary_grad(op: Op, dx: np.ndarray, grad: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    kernels.rotary.rotate_grad(op.attrs["_layout"].of(dx), grad, _halves(op, cos), _halves(op, sin))


def _rotary_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    x, *tables = op.args
    return [rewriter.emit(_ROTARY_GRAD, [grad, *tables], [x.like()], **op.attrs).result, None, None]


_ROTARY = kernel("rotary", _rotary, _rotary_gradient)
_ROTARY_GRAD = kernel("rotary_grad", _rotary_grad)

_BY_HALVES = op(
    "concat",
    (
        op("subtract", op("multiply", "first", "cos"), op("multiply", "second", "sin")),
        op("add", op("multiply", "second", "cos"), op("multiply", "first", "sin")),
    ),
    "axis",
)
_SWAPPED = op("concat", (op("scale", "second", number(-1), bias=0), "first"), "axis")
_BY_SWAPPING = op("add", op("multiply", "x", "cos"), op("multiply", _SWAPPED, "sin"))


def _to_rotary(match: Match) -> Op | None:
    halves, tables, shape = [match["first"], match["second"]], [match["cos"], match["sin"]], match.root.result.shape
    if not is_dense(*halves, *tables) or not match.facts.requires_grad.isdisjoint(tables) or len(shape) != 4:
        return None
    half = shape[3] // 2
    if any(part.shape != (*shape[:3], half) for part in halves) or not number()(match["axis"]):
        return None
    width = half if match["x"] is None else 2 * half
    if match["axis"].value not in (-1, 3) or any(table.shape[-1:] != (width,) for table in tables):
        return None
    seconds = readings(match.graph, match.root, halves[1])
    for base, first in readings(match.graph, match.root, halves[0]):
        whole = Operand(base, first._replace(shape=shape, strides=(*first.strides[:3], 1)))
        if Operand(base, first._replace(offset=first.offset + half)) not in seconds or not fills([whole]):
            continue
        if match["x"] is None or whole in readings(match.graph, match.root, match["x"]):
            return match.fused(_ROTARY, [base, *tables], _layout=whole.layout)
    return None


def _to_gpu_rotary(match: Match) -> list[Op] | None:
    halves, tables, shape = [match["first"], match["second"]], [match["cos"], match["sin"]], match.root.result.shape
    if not is_gpu_dense(*halves, *tables) or not match.facts.requires_grad.isdisjoint(tables) or len(shape) != 4:
        return None
    if not number()(match["axis"]) or match["axis"].value not in (-1, 3):
        return None
    if any(part.shape != (*shape[:3], shape[3] // 2) for part in halves):
        return None
    makers = [match.graph.producers.get(part) for part in halves]
    uncast = [maker.args[0] if maker and maker.kind == "cast" else part for maker, part in zip(makers, halves)]
    split = match.graph.producers.get(uncast[0])
    if not split or split.kind not in ("split", "split_with_num") or list(split.results) != uncast:
        return None
    if split.args[0].shape != shape or region(split) != region(match.root):
        return None
    for axis in (1, 2):
        by_position = (1, *(shape[axis] if each == axis else 1 for each in (1, 2)), shape[3] // 2)
        if all((1,) * (4 - len(table.shape)) + table.shape == by_position for table in tables):
            return match.called(gpu_fusions.rotary, split.args[0], *tables, axis)
    return None


@register_pass("fuse_rotary")
class FuseRotary(KernelFusion):
    after = ("constants",)
    provides = ("fused_rotary",)
    rules = ((either(_BY_HALVES, _BY_SWAPPING), _to_rotary),)
    gpu_rules = ((_BY_HALVES, _to_gpu_rotary),)
