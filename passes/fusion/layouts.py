"""Seeing through transposes, reshapes and splits: a kernel reads their operand in place, at other strides."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from autostrategy.compiler.pass_manager import register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Graph, Op, Primitive, Value
from autostrategy.graph.binding import hinted
from autostrategy.graph.symbols import Span
from autostrategy.runtime.context import ExecutionContext

from .base import Fusion, Match
from .kernel import as_vjp
from .patterns import is_precision_cast, kind_of, number, op, region

RESHAPES = "reshape flatten squeeze unsqueeze"


class Layout(NamedTuple):
    """Where an array's elements lie in a contiguous one, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Layout":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def of(self, array: np.ndarray) -> np.ndarray:
        size = array.itemsize
        return np.ndarray(
            self.shape,
            array.dtype,
            array.view(np.uint8),
            size * self.offset,
            [size * stride for stride in self.strides],
        )

    @property
    def has_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] == 1

    def transposed(self, order: Sequence[int]) -> "Layout":
        return Layout(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order), self.offset)

    def narrowed(self, axis: int, start: int, size: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = size
        return Layout(tuple(shape), self.strides, self.offset + start * self.strides[axis])

    def reshaped(self, shape: tuple[int, ...]) -> "Layout | None":
        """None where it would take a copy."""
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size > 1]
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = old.pop()
            while left % size:
                if not old or old[-1][1] != left * step:
                    return None
                left *= old.pop()[0]
            strides.append(step)
            left, step = left // size, step * size
        return Layout(shape, tuple(strides[::-1]), self.offset)


class Operand(NamedTuple):
    base: Value
    layout: Layout


def _after(layout: Layout, maker: Op, result: Value) -> Layout | None:
    """The layout of `result`, given that of the operand of `maker`."""
    kind, whole = kind_of(maker), maker.args[0]
    if kind in RESHAPES.split():
        return layout.reshaped(result.shape)
    if is_precision_cast(maker) and result.dtype == "float32":
        return layout
    if kind == "transpose":
        return layout.transposed(maker.attrs["perm"])
    if kind in ("unbind", "unstack"):
        return layout.narrowed(maker.attrs["axis"], maker.results.index(result), 1).reshaped(result.shape)
    if kind in ("split", "split_with_num") and number()(maker.args[-1]):
        axis, before = int(maker.args[-1].value), maker.results[: maker.results.index(result)]
        return layout.narrowed(axis, sum(part.shape[axis] for part in before), result.shape[axis])
    if kind == "slice" and all(type(bound) is Const for bound in maker.args[1:]):
        for axis, start, stop in zip(maker.attrs["axes"], maker.args[1].value, maker.args[2].value):
            kept = Span.within(whole.shape[axis], start, stop)
            layout = layout.narrowed(axis, kept.start, kept.length)
        return layout.reshaped(result.shape) if math.prod(layout.shape) == result.numel else None
    return None


def readings(graph: Graph, reader: Op, value: Value, order: Sequence[int] = (0, 1, 2, 3)) -> list[Operand]:
    """The ways to read `value`, transposed by `order`, with contiguous rows: the earliest tensor first."""
    found, base = [], value
    steps: list[tuple[Op, Value]] = []
    while True:
        layout: Layout | None = Layout.whole(base.shape)
        for maker, result in steps:
            layout = layout and _after(layout, maker, result)
        if layout is None:
            break
        found.append(Operand(base, layout.transposed(order)))
        before = graph.producers.get(base)
        if before is None or before.primitive or not before.args or region(before) != region(reader):
            break
        if type(before.args[0]) is not Value or not before.args[0].is_static:
            break
        steps.insert(0, (before, base))
        base = before.args[0]
    return [operand for operand in reversed(found) if operand.layout.has_rows]


def fills(operands: Sequence[Operand]) -> bool:
    """Whether operands with one base cover it exactly once, so that their gradients make up its gradient."""
    if sum(math.prod(operand.layout.shape) for operand in operands) != operands[0].base.numel:
        return False
    if len(operands) == 1:
        return True
    nowhere = np.empty(1, np.float32)  # only addresses are compared

    def placed(layout: Layout) -> np.ndarray:
        spread = np.lib.stride_tricks.as_strided
        start = spread(nowhere, (layout.offset + 1,), (4,))[layout.offset :]
        return spread(start, layout.shape, [4 * stride for stride in layout.strides])

    # Parts that lie apart for one length of the sequence do so for any.
    pairs = combinations([placed(hinted(operand.layout)) for operand in operands], 2)
    return not any(np.shares_memory(a, b) for a, b in pairs)


def _view_gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Value]:
    return [rewriter.emit(VIEW, [grad], [op.args[0].like()]).result]


def _view(ctx: ExecutionContext, op: Op, x: Any) -> Any:
    return x.reshape(op.result.shape)


VIEW = Primitive("view", _view, as_vjp(_view_gradient), view=True)


def _to_view(match: Match) -> Op | None:
    x, root = match["x"], match.root
    if type(x) is not Value or len(root.results) > 1 or not (x.is_static and root.result.is_static and x.numel):
        return None
    if root.kind == "transpose":
        moved = [axis % len(x.shape) for axis in root.attrs["perm"] if x.shape[axis] > 1]
        if moved != sorted(moved):
            return None
    return match.fused(VIEW, [x], [root.result])


@register_pass("reshape_as_view")
class ReshapeAsView(Fusion):
    """Paddle copies a program's result, also where only the shape changes."""

    aliases = ("eliminate_transpose",)
    after = ("constants", "fused_attention", "fused_rotary", "fused_head", "fused_lstm")
    rules = ((op(f"{RESHAPES} transpose", "x"), _to_view),)
