"""Computing a mask apart from the scores, and only along the axes along which it varies.

Models expand their masks early, and `paddle.where` broadcasts by adding zeros of the scores' shape. The ops that the
attentions of one stage have in common are emitted once.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import paddle

from autostrategy.backend.capture.op_builder import OpSequence
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Feed, Op, Value
from autostrategy.graph.ir import DETACH, flatten, map_args
from autostrategy.graph.primitives.context import DEAL

from ..constants import CONSTANT
from ..patterns import kind_of

RESHAPES = ("reshape", "unsqueeze", "squeeze", "flatten")
_ELEMENTWISE = frozenset(
    "cast scale add subtract multiply divide maximum minimum clip abs log where masked_fill equal not_equal less_than "
    "less_equal greater_than greater_equal logical_and logical_or logical_xor logical_not bitwise_and bitwise_or "
    "bitwise_xor bitwise_not".split()
)
_DEEPEST = 64


def number_in(arg: Any, makers: Mapping[Value, Op]) -> Any:
    """The number that fills a tensor, or None."""
    if type(arg) is Const:
        return None if isinstance(arg.value, tuple) else arg.value
    if (op := makers.get(arg)) is None or op.primitive:
        return None
    if op.kind == "full":
        return op.attrs["value"]
    if kind_of(op) == "assign_value":
        return op.attrs["values"][0] if len(op.attrs["values"]) == 1 else None
    if op.kind == "cast" and op.result.is_float and op.args[0].dtype.startswith(("float", "bfloat")):
        return number_in(op.args[0], makers)
    return number_in(op.args[1], makers) if op.kind == "full_like" else None


def aligned(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def moves_only_ones(op: Op) -> bool:
    before, after = ([size for size in each.shape if size != 1] for each in (op.args[0], op.result))
    return before == after


def _filled(number: Any, dtype: str) -> Const:
    return Const(number, dtype, (), on_host=False)


def _is_zero(arg: Any) -> bool:
    return type(arg) is Const and arg.value == 0


def _is_tensor(arg: Any) -> bool:
    return type(arg) is Value or (type(arg) is Const and not arg.on_host)


class Narrower:
    """A narrowed tensor broadcasts to the one that it stands for. A filled one is a `Const`."""

    def __init__(self, rewriter: Rewriter, requires_grad: set[Value], unfolds: bool) -> None:
        """Unless it `unfolds` them, folded constants stay as they are, but for those that one number fills."""
        self._rewriter, self._unfolds = rewriter, unfolds
        self.made: dict[Value, Op] = {}
        self.makers: Mapping[Value, Op] = ChainMap(self.made, rewriter.graph.producers)
        self.trained = set(requires_grad)
        self._narrowed: dict[Value, Any] = {}
        self._emitted: dict[Hashable, Any] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `Rewriter.call`, but once for equal arguments."""
        if (function, args) not in self._emitted:
            start = len(self._rewriter.ops)
            self._emitted[function, args] = self._rewriter.call(function, *args)
            for op in self._rewriter.ops[start:]:
                self._record(op)
        return self._emitted[function, args]

    def masks(self, product: Op, steps: Sequence[Op]) -> list[Any]:
        """What each step makes of scores that are all zero, beginning with those."""
        self._narrowed[product.result] = _filled(0.0, product.result.dtype)
        return [self.narrow(op.result) for op in (product, *steps)]

    def narrow(self, arg: Any, depth: int = 0) -> Any:
        if type(arg) is not Value or depth > _DEEPEST or not arg.is_static or arg not in self.makers:
            return arg
        if arg not in self._narrowed:
            self._narrowed[arg] = self._narrow(self.makers[arg], arg, depth + 1)
        return self._narrowed[arg]

    def origins(self, mask: Value) -> set[Any]:
        """All that a narrowed mask is made from, itself included."""
        waiting, seen = [mask], {mask}
        while waiting:
            if op := self.made.get(waiting.pop()):
                waiting += (new := set(flatten(op.args)) - seen)
                seen |= new
        return seen

    def widened(self, arg: Any, shape: Sequence[int]) -> Any:
        if type(arg) is Const:
            return self.call(paddle.full, tuple(shape), arg.value, arg.dtype) if shape else arg
        return arg if arg.shape == tuple(shape) else self.call(paddle.expand, arg, tuple(shape))

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self.call(paddle.reshape, value, tuple(shape))

    def _narrow(self, op: Op, value: Value, depth: int) -> Any:
        kind = kind_of(op)
        if op.impl is CONSTANT:
            narrowed = self.narrow(self._unfolded(op), depth)
            return narrowed if self._unfolds or type(narrowed) is Const else value
        if op.impl is DETACH:
            source = self.narrow(op.args[0], depth)
            return value if source in self.trained else source
        if op.impl is DEAL:
            return self._dealt(op, self.narrow(op.args[0], depth))
        if op.primitive or not all(each.is_static for each in op.inputs):
            return value
        if kind in ("full", "full_like", "assign_value"):
            return value if (number := number_in(value, self.makers)) is None else _filled(number, value.dtype)
        if kind in ("assign", "expand", "expand_as") or (kind == "tile" and self._only_broadcasts(op)):
            return self.narrow(op.args[0], depth)
        if kind in RESHAPES:
            return self._reshape(op, self.narrow(op.args[0], depth))
        if kind in ("tril", "triu"):
            source = self.narrow(op.args[0], depth)
            source = self.widened(source, (*source.shape[:-2], *value.shape[-2:]))
            return self._again(op, (source,), source.shape)
        if kind in _ELEMENTWISE:
            return self._elementwise(op, [self.narrow(arg, depth) for arg in op.args])
        return value

    def _dealt(self, op: Op, source: Any) -> Any:
        """A cp rank's rows or heads of a mask."""
        key = "dim" if "dim" in op.attrs else "heads"
        axis = op.attrs[key] - len(op.result.shape) + len(source.shape)
        if type(source) is Const or axis < 0 or source.shape[axis] == 1:
            return source
        shape = (*source.shape[:axis], op.result.shape[op.attrs[key]], *source.shape[axis + 1 :])
        return self._again(op.replace(attrs={**op.attrs, key: axis}), (source,), shape)

    def like_dealt(self, whole: Value, op: Op, axis: int) -> Value:
        """The same positions that `op` takes, of another tensor."""
        shape = (*whole.shape[:axis], op.result.shape[op.attrs["dim"]], *whole.shape[axis + 1 :])
        return self._again(op.replace(attrs={**op.attrs, "dim": axis}), (whole,), shape)

    def feed(self, feed: Feed, dtype: str) -> Value:
        return self._rewriter.feed(feed, (), dtype)

    @staticmethod
    def _only_broadcasts(tile: Op) -> bool:
        after = tile.result.shape
        return all(old in (1, new) for old, new in zip(aligned(tile.args[0].shape, len(after)), after))

    def _reshape(self, op: Op, source: Any) -> Any:
        before, after = op.args[0].shape, op.result.shape
        own = aligned(source.shape, len(before))
        if type(source) is Const:
            return _filled(source.value, source.dtype)
        if moves_only_ones(op):
            sizes = dict(zip(long_axes(after), (own[axis] for axis in long_axes(before))))
            return self.reshaped(source, [sizes.get(axis, 1) for axis in range(len(after))])
        if before[-2:] == after[-2:] and not long_axes(own[:-2]):
            return self.reshaped(source, own[-2:])
        return self.reshaped(self.widened(source, before), after)

    def _elementwise(self, op: Op, args: list[Any]) -> Any:
        kind, dtype = kind_of(op), op.result.dtype
        if kind == "cast" and args[0].dtype == dtype:
            return args[0]
        if _is_zero(args[0]) and (kind == "cast" or (kind == "scale" and op.attrs["bias"] == 0)):
            return _filled(0.0, dtype)
        if kind == "add" and any(map(_is_zero, args)) and args[0].dtype == args[1].dtype:
            return args[1] if _is_zero(args[0]) else args[0]
        shapes = [arg.shape for arg in args if _is_tensor(arg)]
        columns = zip(*(aligned(shape, max(map(len, shapes))) for shape in shapes))
        shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
        # These ops, and those that work in place, do not broadcast all their operands.
        whole = {"where": 3, "masked_fill": 1}.get(kind, int(kind != op.kind))
        return self._again(op, (*(self.widened(arg, shape) for arg in args[:whole]), *args[whole:]), shape)

    def _again(self, op: Op, args: tuple[Any, ...], shape: tuple[int, ...]) -> Value:
        return self._emit(op, args, (Value(shape, op.result.dtype),)).result

    def _unfolded(self, constant: Op) -> Value:
        ops, value = constant.attrs["_constant"].unfolded()
        copies: dict[Value, Value] = {}
        for op in ops:
            copy = self._emit(op, map_args(op.args, copies.__getitem__), op.outs)
            copies.update(zip(op.results, copy.results))
        return copies[value]

    def _emit(self, op: Op, args: tuple[Any, ...], outs: tuple[Any, ...]) -> Op:
        key = op.impl, args, map_args(outs, lambda value: (value.shape, value.dtype))
        if key not in self._emitted:
            copy = op.replace(args=args, outs=outs)
            self._rewriter.splice(OpSequence(copy.inputs, (copy,), ()), copy.inputs)
            self._emitted[key] = self._rewriter.ops[-1]
            self._record(self._emitted[key])
        return self._emitted[key]

    def _record(self, op: Op) -> None:
        self.made.update(dict.fromkeys(op.results, op))
        if not self.trained.isdisjoint(op.inputs):
            self.trained.update(value for value in op.results if value.is_float)
