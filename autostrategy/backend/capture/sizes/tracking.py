"""Letting Paddle build its program for the hints, while Python sees symbolic sizes.

Each of Paddle's functions gets plain numbers, and the ops that it builds are searched for where those went.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops, _pir_ops

from autostrategy.backend.capture import marks
from autostrategy.backend.capture.lift import Lifter
from autostrategy.backend.capture.patching import replaced
from autostrategy.backend.capture.shapes import Specializer
from autostrategy.backend.capture.sizes import numbers
from autostrategy.backend.lower import templates
from autostrategy.backend.lower.open_sizes import SYMBOLIC_ATTRS
from autostrategy.backend.state.released import is_paddles_op
from autostrategy.backend.tensors import dtype_name
from autostrategy.graph import Const, Op, Value
from autostrategy.graph.binding import hinted, is_symbolic, pin
from autostrategy.graph.symbols import hint

_declared_shape = vars(paddle.pir.Value)["shape"]
_trackers: list["_Tracker"] = []


class _Tracker(Lifter):
    """Lifts a value's ancestry when its shape is asked for, which is earlier than the model's own lifter may."""

    def __init__(self) -> None:
        super().__init__()
        self.program, self.is_busy = paddle.static.default_main_program(), False
        self.op: Any = None  # the last that it has lifted
        self._specializer = Specializer()

    def _followed(self, op: Op) -> Op:
        return self._specializer.followed(op)

    def _operand(self, op: Any, source: Any) -> Any:
        return self[source]

    def of(self, source: Any) -> Any:
        waiting, self.is_busy = [source], True
        try:
            while waiting:
                op = waiting[-1].get_defining_op()
                unknown = [each for each in op.operands_source() if each.initialized() and each.id not in self._known]
                if waiting[-1].id in self._known:
                    waiting.pop()
                elif unknown:
                    waiting += unknown
                elif op.name() in ("pd_op.data", "builtin.parameter"):
                    shape = templates.attrs_of(op).get("shape", op.result(0).shape)
                    self.bind(waiting[-1], self._specializer.given(Value(tuple(shape), dtype_name(op.result(0).dtype))))
                else:
                    self.op = op
                    self.lift([op])
                    self._known.setdefault(waiting[-1].id, None)
        finally:
            self.is_busy = False
        return self[source]

    def constant(self, source: Any) -> Const | None:
        found = self.of(source)
        return found if isinstance(found, Const) else self._specializer.constant(found)


def _tracker() -> _Tracker | None:
    if not _trackers or paddle.in_dynamic_mode() or _trackers[-1].is_busy:
        return None
    return _trackers[-1] if _trackers[-1].program is paddle.static.default_main_program() else None


def op_at_hand() -> Any:
    """The one whose shapes are being inferred, which may be long after the model has built it."""
    return _trackers[-1].op if _trackers and _trackers[-1].is_busy else None


def shape_of(source: Any) -> Any:
    """What `source.shape` is: symbolic, in a program that is `tracked`."""
    shape = _declared_shape.fget(source)
    if not shape or (tracker := _tracker()) is None or (found := tracker.of(source)) is None:
        return shape
    return numbers.Shape(found.shape) if is_symbolic(found.shape) else shape


def _number_in(source: Any) -> Any:
    """That of a tensor of one element which was computed from symbolic sizes alone."""
    const = type(source) is paddle.pir.Value and (tracker := _tracker()) and tracker.constant(source)
    return const.value if const and is_symbolic(const) and not isinstance(const.value, tuple) else source


BUILTINS = numbers.builtins(_number_in)
_following: list[bool] = []


def is_following() -> bool:
    return bool(_following)


@contextmanager
def tracked() -> Iterator[None]:
    """For the program that is being built. It does nothing unless sizes are `followed`."""
    _trackers.extend(_Tracker() for _ in _following)
    try:
        yield
    finally:
        del _trackers[len(_trackers) - len(_following) :]


@contextmanager
def followed() -> Iterator[None]:
    """Within, Paddle's functions take symbolic numbers."""
    functions = [
        (module, name, _taking_symbols(function))
        for module in (_C_ops, _pir_ops)
        for name, function in vars(module).items()
        if is_paddles_op(function)
    ]
    functions += [(paddle, "to_tensor", _taking_symbols(paddle.to_tensor))]
    shape = paddle.pir.Value, "shape", property(shape_of, _declared_shape.fset)
    _following.append(True)
    try:
        with replaced([*functions, shape, *numbers.replacements(BUILTINS)]):
            yield
    finally:
        _following.clear()
        templates.NOTED.clear()


def _taking_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    def built(args: Sequence[Any], options: dict[str, Any]) -> Any:
        try:
            return function(*args, **options)
        except Exception:  # the model may go on in another way, which is right for these shapes only
            operands = paddle.utils.flatten([list(args), list(options.values())]) if _tracker() else ()
            pin([shape_of(each) for each in operands if type(each) is paddle.pir.Value])
            raise

    def call(*args: Any, **options: Any) -> Any:
        plain = hinted(given := (args, options))
        if plain is given or _tracker() is None:
            return built(*(given if plain is given else pin(given)))
        before = marks.last_op_id()
        try:
            found = built(*plain)
        except Exception:
            pin(given)
            raise
        block = paddle.static.default_main_program().global_block()
        _note([*args, *options.values()], list(takewhile(lambda op: op.id() > before, marks.newest_first(block))))
        return found

    return call


def _numbers(item: Any) -> tuple[Any, ...] | None:
    """Those of a number, or of lists of nothing else."""
    if isinstance(item, list | tuple):
        parts = list(map(_numbers, item))
        return None if None in parts else tuple(number for part in parts for number in part or ())
    return (item,) if isinstance(item, int | float | np.number) and not isinstance(item, bool) else None


def _are_close(own: Sequence[Any], other: Sequence[Any] | None) -> bool:
    """An attribute may hold a float in single precision."""
    pairs = zip(map(hint, own), map(hint, other or ()))
    is_close = (a == b or (a % 1 != 0 and math.isclose(a, b, rel_tol=1e-6)) for a, b in pairs)
    return other is not None and len(own) == len(other) and all(is_close)


def _note(args: Sequence[Any], ops: Sequence[Any]) -> None:
    """Equal arguments are taken to be used in their order. One that went where it cannot vary is pinned."""
    items = [
        each for arg in args for each in (arg if isinstance(arg, list | tuple) and _numbers(arg) is None else [arg])
    ]
    given = [found for item in items if (found := _numbers(item))]
    names = ((op, name) for op in reversed(ops) for name in SYMBOLIC_ATTRS.get(op.name().partition(".")[2], ()))
    # An op that holds another's argument has a shape of its own.
    places = [(op, name, op.attrs()[name]) for op, name in names if name != "shape" or op is ops[0]]
    pin([item for item in items if _numbers(item) is None])
    for own in filter(is_symbolic, given):
        rivals = [other for other in given if _are_close(own, other)]
        hits = [(op, name, value) for op, name, value in places if _are_close(own, _numbers(value))]
        if len(hits) != len(rivals):  # the others are taken to be axes and the like
            rivals = list(filter(is_symbolic, rivals))
        if len(hits) != len(rivals):
            pin(own)
            continue
        op, name, value = next(hit for hit, rival in zip(hits, rivals) if rival is own)
        templates.NOTED.setdefault(op.id(), {})[name] = list(own) if isinstance(value, list | tuple) else own[0]
