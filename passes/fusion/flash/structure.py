"""Proving that a mask shows each key to one run of queries, whatever the batch holds.

A mask is evaluated as a truth table over a few conditions on query i and key j, such as "j - i <= 0" and "key j is
not padding". Each condition has an axis of length 2 in a NumPy array, so NumPy's broadcasting does the logic.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.primitives.context import DEAL
from autostrategy.graph.symbols import Size

from ..constants import lineage
from ..patterns import kind_of
from .narrowing import RESHAPES, Narrower, long_axes, moves_only_ones, number_in

HIDES = 9000.0  # a key whose mask is so far below another's gets no weight. Models use 1e4 and more.
ABSORBS = 2.0**28  # adding so large a number rounds a float32 score away
_MOST_CONDITIONS = 10
_DEEPEST = 128
_COUNTING = ("int32", "int64", "float32", "float64")  # the types that hold every position

Axes = tuple[str, ...]  # for each axis of a tensor: b, h, i or j, or nothing if it has length 1


class Condition(NamedTuple):
    """band: j - i <= offset. from: i >= line[j] + offset. key: line[j]. same: line[i] == line[j], which is sorted."""

    kind: str
    line: Value | None = None
    offset: int = 0


class Line(NamedTuple):
    """A tensor of unknown values over [batch, positions]."""

    value: Value
    along: str
    is_sorted: bool


class Position(NamedTuple):
    """The integer `i * query + j * key + offset`, or its magnitude."""

    i: int
    j: int
    offset: int
    is_magnitude: bool = False

    def plus(self, other: "Position", sign: int = 1) -> "Position":
        return Position(self.i + sign * other.i, self.j + sign * other.j, self.offset + sign * other.offset)


_ZERO = Position(0, 0, 0)


@dataclass
class Visibility:
    """Query i sees key j if all conditions have these outcomes."""

    outcomes: list[tuple[Condition, bool]] = field(default_factory=list)
    averages: bool = False  # a query may see no key, and then gets the mean of all values
    dealt: Op | None = None  # takes a cp rank's queries from those that i counts

    def where(self, kind: str, outcome: bool) -> list[Condition]:
        return [each for each, found in self.outcomes if (each.kind, found) == (kind, outcome)]


def _where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition != 0, x, y)


_LOGIC = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "add subtract multiply maximum minimum clip abs log".split()},
    **{name: getattr(np, name) for name in "equal not_equal less_equal greater_equal".split()},
    **{f"{prefix}_{name}": function for name, function in _LOGIC.items() for prefix in ("logical", "bitwise")},
    "less_than": np.less,
    "greater_than": np.greater,
    "cast": np.asarray,
    "where": _where,
    "masked_fill": lambda x, condition, fill: _where(condition, fill, x),
}
# Each holds if sign * (left - right) >= least.
_ORDERS = {"greater_equal": (1, 0), "greater_than": (1, 1), "less_equal": (-1, 0), "less_than": (-1, 1)}


def visibility(mask: Value | Const, shape: tuple[int, ...], narrower: Narrower, graph: Graph) -> Visibility | None:
    """None unless a narrowed mask for scores of this `shape` provably does nothing but hide keys."""
    reader = _Reader(narrower, graph, shape[-1])
    with np.errstate(all="ignore"):
        table = reader.read(mask, _operand_axes(mask, tuple("bhij" if len(shape) == 4 else "bij")))
    if not isinstance(table, np.ndarray):
        return None
    count = len(reader.conditions)
    cases = np.indices((2,) * count, dtype=bool).reshape(count, 2**count)[::-1]
    levels = np.broadcast_to(table, (2,) * count).reshape(-1).astype("float64")
    for (a, inner), (b, outer) in permutations(enumerate(reader.conditions), 2):
        if inner.kind == outer.kind == "band" and inner.offset <= outer.offset:
            is_possible = cases[b] | ~cases[a]
            cases, levels = cases[:, is_possible], levels[is_possible]
    if not abs(top := levels.max()) < HIDES:
        return None
    shown, found, implied = levels == top, Visibility(dealt=reader.dealt), np.ones_like(levels, bool)
    for condition, case in zip(reader.conditions, cases):
        if len(outcomes := set(case[shown].tolist())) == 1:
            found.outcomes.append((condition, outcome := outcomes.pop()))
            implied &= case == outcome
    hidden = set(levels[~shown].tolist())
    if (implied != shown).any() or any(level > top - HIDES for level in hidden) or found.where("same", False):
        return None
    if found.outcomes and not found.dealt and shape[-2] != shape[-1]:
        return None
    # A row of -inf has no softmax to agree with.
    if _sees_itself(found) or hidden == {-np.inf}:
        return found
    found.averages = True
    return found if len(hidden) == 1 and hidden.pop() <= -ABSORBS else None


def _sees_itself(found: Visibility) -> bool:
    return all(
        each.kind == "same" or (each.kind == "band" and (each.offset >= 0) == outcome)
        for each, outcome in found.outcomes
    )


def _operand_axes(arg: Any, axes: Axes) -> Axes:
    """Those of an operand that is broadcast to `axes`."""
    return tuple("" if size == 1 else name for size, name in zip(arg.shape[::-1], axes[::-1]))[::-1]


def _integer(number: Any) -> Any:
    if type(number) is Size:
        return number
    return int(number) if isinstance(number, float | int) and float(number).is_integer() else None


def _typed(table: Any, dtype: str) -> np.ndarray:
    """bfloat16 has the range of float32, and its rounding hides no other keys."""
    return np.asarray(table).astype("float32" if dtype == "bfloat16" else dtype)


class _Reader:
    """Gives a tensor as a truth table, a `Position` or a `Line`, or else None."""

    def __init__(self, narrower: Narrower, graph: Graph, size: int) -> None:
        self._narrower, self._graph, self._size = narrower, graph, size
        self.conditions: list[Condition] = []
        self.dealt: Op | None = None
        self._read: dict[tuple[Any, Axes], Any] = {}

    def read(self, arg: Any, axes: Axes, depth: int = 0) -> Any:
        if (arg, axes) not in self._read:
            op = self._narrower.makers.get(arg)
            if (number := number_in(arg, self._narrower.makers)) is not None:
                found = _typed(number, arg.dtype) if isinstance(number, float | int) else self._position(number)
            elif op and op.impl is DEAL:
                return self._whole(op, axes, depth)
            else:
                found = self._result(op, axes, depth + 1) if op and not op.primitive and depth < _DEEPEST else None
            self._read[arg, axes] = self._line(arg, axes) if found is None else found
        return self._read[arg, axes]

    def _whole(self, op: Op, axes: Axes, depth: int) -> Any:
        """Conditions hold of the whole sequence's positions, whichever queries a rank has."""
        if "dim" not in op.attrs or axes[op.attrs["dim"]] != "i" or op.attrs["_places"][:2] != (self._size, self._size):
            return None
        self.dealt = op
        return self.read(op.args[0], axes, depth + 1)

    def _holds(self, condition: Condition) -> Any:
        if condition not in self.conditions:
            if len(self.conditions) == _MOST_CONDITIONS:
                return None
            self.conditions.append(condition)
        return np.array([False, True]).reshape(2, *[1] * self.conditions.index(condition))

    def _line(self, arg: Any, axes: Axes) -> Any:
        names = "".join(axes)
        if type(arg) is not Value or not arg.is_static or names not in ("", "b", "i", "j", "bi", "bj"):
            return None
        sizes, along = dict(zip(axes, arg.shape)), "i" if "i" in names else "j"
        value = self._narrower.reshaped(arg, (sizes.get("b", 1), sizes.get(along, 1)))
        if arg.dtype == "bool" and along == "j":
            return self._holds(Condition("key", value))
        return Line(value, along, along in axes and self._is_sorted(arg, axes.index(along)))

    def _is_sorted(self, value: Value, axis: int) -> bool:
        """Whether it counts flags along the axis, as the numbers of packed documents do."""
        makers = self._narrower.makers
        op = makers.get(value)
        if op and op.kind == "scale" and number_in(op.args[1], makers) == 1:
            return self._is_sorted(op.args[0], axis)
        if not op or op.kind != "cumsum" or value.is_float or any(op.attrs[key] for key in ("flatten", "reverse")):
            return False
        flags = op.args[0]
        while (cast := makers.get(flags)) and cast.kind == "cast" and flags.dtype != "bool":
            flags = cast.args[0]
        return flags.dtype == "bool" and number_in(op.args[1], makers) in (axis, axis - len(value.shape))

    def _result(self, op: Op, axes: Axes, depth: int) -> Any:
        kind = kind_of(op)
        if kind == "arange":
            start, _, step = (_integer(number_in(arg, self._narrower.makers)) for arg in op.args)
            if start is None or step != 1 or op.result.dtype not in _COUNTING or axes[0] not in ("i", "j"):
                return None
            return Position(int(axes == ("i",)), int(axes == ("j",)), start)
        if kind == "set_value":
            return self._band_of_rows(op) if axes == ("i", "j") else None
        if kind in RESHAPES:
            if not moves_only_ones(op):
                return None
            names = dict(zip(long_axes(op.args[0].shape), filter(None, axes)))
            return self.read(op.args[0], tuple(names.get(axis, "") for axis in range(len(op.args[0].shape))), depth)
        if kind == "transpose":
            names = {axis % len(axes): name for axis, name in zip(op.attrs["perm"], axes)}
            return self.read(op.args[0], tuple(name for _, name in sorted(names.items())), depth)
        if kind not in (*_FUNCTIONS, "expand", "scale", "tril", "triu"):
            return None
        args = op.args[:1] if kind == "expand" else op.args
        parts = [self.read(arg, _operand_axes(arg, axes), depth) for arg in args]
        if kind == "expand":
            return parts[0]
        if all(isinstance(part, np.ndarray) for part in parts):
            table = self._table(op, parts, axes)
            return None if table is None else _typed(table, op.result.dtype)
        if kind in ("equal", "not_equal", *_ORDERS):
            return self._compared(kind, *parts)
        return self._moved(op, parts) if op.result.dtype in _COUNTING else None

    def _table(self, op: Op, parts: list[np.ndarray], axes: Axes) -> Any:
        kind = kind_of(op)
        if kind == "scale":
            (x, factor), bias = parts, op.attrs["bias"]
            if not isinstance(bias, float):
                return None
            return x * factor + bias if op.attrs["bias_after_scale"] else (x + bias) * factor
        if kind in ("tril", "triu"):
            is_upper = kind == "triu"
            band = self._holds(Condition("band", None, op.attrs["diagonal"] - is_upper))
            return None if band is None or axes[-2:] != ("i", "j") else _where(band != is_upper, parts[0], 0)
        if kind.startswith("bitwise") and op.result.dtype != "bool":
            return getattr(np, kind)(*parts)
        return _FUNCTIONS[kind](*parts)

    @staticmethod
    def _position(part: Any) -> Position | None:
        """A number is one too."""
        if isinstance(part, Position):
            return None if part.is_magnitude else part
        offset = _integer(part.item() if isinstance(part, np.ndarray) and part.size == 1 else part)
        return None if offset is None else Position(0, 0, offset)

    def _moved(self, op: Op, parts: list[Any]) -> Position | None:
        kind, positions = kind_of(op), [found for found in map(self._position, parts) if found]
        if len(positions) < len(parts):
            return None
        if kind in ("cast", "abs"):
            return positions[0]._replace(is_magnitude=kind == "abs")
        if kind in ("add", "subtract"):
            return positions[0].plus(positions[1], 1 if kind == "add" else -1)
        if kind == "scale" and op.attrs["bias_after_scale"] and (bias := self._position(op.attrs["bias"])):
            return bias.plus(positions[0], positions[1].offset) if positions[1][:2] == (0, 0) else None
        return None

    def _compared(self, kind: str, left: Any, right: Any) -> Any:
        if kind in _ORDERS:
            sign, least = _ORDERS[kind]
            return self._exceeds(left, right, least) if sign > 0 else self._exceeds(right, left, least)
        if isinstance(left, Line) and isinstance(right, Line):
            is_same = left.value is right.value and left.is_sorted and left.along != right.along
            table = self._holds(Condition("same", left.value)) if is_same else None
        else:
            table = _both(self._exceeds(left, right, 0), self._exceeds(right, left, 0))
        return table if table is None or kind == "equal" else ~table

    def _exceeds(self, left: Any, right: Any, least: int) -> Any:
        """The table of left - right >= least."""
        if isinstance(right, Position) and right.is_magnitude:
            plain = right._replace(is_magnitude=False)
            return _both(self._exceeds(left, plain, least), self._exceeds(left, _ZERO.plus(plain, -1), least))
        first, second = self._position(left), self._position(right)
        if first and isinstance(right, Line):
            is_bound = first[:2] == (1, 0) and right.along == "j" and right.value.dtype in ("int32", "int64")
            return self._holds(Condition("from", right.value, least - first.offset)) if is_bound else None
        if first and second and (gap := first.plus(second, -1))[:2] == (1, -1):
            return self._holds(Condition("band", None, gap.offset - least))
        is_turned = isinstance(left, Line) or (isinstance(left, Position) and left.is_magnitude)
        if second and (is_turned or (first and first.plus(second, -1)[:2] == (-1, 1))):
            table = self._exceeds(right, left, 1 - least)
            return None if table is None else ~table
        return None

    def _band_of_rows(self, last: Op) -> Any:
        """For a mask that a loop has written row by row."""
        *writes, blank = lineage(last.result, self._graph)
        size, runs = self._size, {}
        if blank.kind != "full" or blank.result.shape != (size, size) or len(writes) != size:
            return None
        for op in writes:
            if kind_of(op) != "set_value" or op.attrs["axes"] != [0, 1] or op.attrs["none_axes"] or len(op.inputs) > 1:
                return None
            (row, start), (next_row, stop), steps = (arg.value for arg in op.args[1:])
            if (next_row, steps, op.attrs["values"]) != (row + 1, (1, 1), last.attrs["values"]):
                return None
            runs[row] = start, min(stop, size)
        if sorted(runs) != list(range(len(writes))) or len(last.attrs["values"]) != 1:
            return None
        back, ahead = len(writes) - 1 - runs[len(writes) - 1][0], runs[0][1] - 1
        if any(run != (max(row - back, 0), min(row + ahead + 1, size)) for row, run in runs.items()) or ahead < 0:
            return None
        near, far = (self._holds(Condition("band", None, offset)) for offset in (ahead, -back - 1))
        if near is None or far is None:
            return None
        return _typed(_where(near & ~far, last.attrs["values"][0], blank.attrs["value"]), last.result.dtype)


def _both(first: Any, second: Any) -> Any:
    return None if first is None or second is None else first & second
