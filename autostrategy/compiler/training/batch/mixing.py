"""Ops that keep a row per sample, but move or combine what belongs to different samples."""

import math
from collections.abc import Mapping
from typing import Any

from autostrategy.graph import Op, Value

ARITHMETIC = ("scale", "multiply", "divide", "add", "subtract", "pow", "maximum", "minimum", "clip")
_COUNTING = ("cast", "reshape", "unsqueeze", *ARITHMETIC)
# Ops that work along some axes, with the attribute or the operand that names those.
_ALONG: dict[str, str | int] = {
    **dict.fromkeys(("softmax", "log_softmax", "flip", "roll", "logcumsumexp", "cummax", "cummin"), "axis"),
    **dict.fromkeys(("argsort", "topk"), "axis"),
    "cumprod": "dim",
    "cumsum": 1,
}
_PICKING: dict[str, str | int] = {"gather": 2, "index_select": "axis", "take_along_axis": "axis"}


class Mixing:
    """Is asked about each op in turn, once `axis` says where its results have their rows."""

    def __init__(self, axis: Mapping[Value, int], samples: int) -> None:
        self._axis, self._samples = axis, samples
        self._numbers: set[Value] = set()  # computed from the samples' numbers in their micro-batch
        self._own_places: set[Value] = set()  # indices by which each sample can pick from its own rows

    def __call__(self, op: Op) -> bool:
        if self._gives_own_places(op):
            self._own_places.update(op.results)
        if op.kind == "arange" or (op.kind in _COUNTING and not self._numbers.isdisjoint(op.inputs)):
            # A sample's number in its micro-batch is right as an index, but not as a quantity.
            self._numbers.update(value for value in op.results if value in self._axis)
            return op.result.is_float and op.result in self._axis
        if op.kind == "randperm":
            return op.result in self._axis
        rows = self._axis.get(op.args[0], -1) if op.args and isinstance(op.args[0], Value) else -1
        if rows < 0:
            return False
        if op.kind in _PICKING or op.kind == "gather_nd":
            return rows in _axes(op) and op.args[1] not in self._own_places
        return rows in _axes(op) or self._regroups(op, rows)

    def _gives_own_places(self, op: Op) -> bool:
        if op.kind == "arange":
            return op.result in self._axis and _numbers_in(op.args[0]) == [0]
        if op.kind == "nonzero":
            return True
        counts_down = (op.kind == "scale" and min(_numbers_in(op.args[1]), default=0) < 0) or (
            op.kind == "subtract" and op.args[1] in self._own_places
        )
        if counts_down or op.kind == "remainder" or any(value.is_float for value in op.results):
            return False
        return not self._own_places.isdisjoint(op.inputs)

    def _regroups(self, op: Op, rows: int) -> bool:
        """Whether a result has only some of the samples, or is a reshape that deals their elements out anew."""
        source = op.args[0]
        for result in op.results:
            axis = self._axis.get(result, -1)
            if axis < 0 or not (source.is_static and result.is_static):
                continue
            if result.shape[axis] % self._samples and not source.shape[rows] % self._samples:
                return True
            if op.kind == "reshape" and source.shape[rows] == result.shape[axis] == self._samples > 1:
                return math.prod(source.shape[:rows]) != math.prod(result.shape[:axis])
        return False


def _numbers_in(given: Any) -> list[Any]:
    """Of an attribute or a constant operand."""
    given = () if isinstance(given, Value) else getattr(given, "value", given)
    return [getattr(item, "value", item) for item in given] if isinstance(given, list | tuple) else [given]


def _axes(op: Op) -> set[int]:
    """The axes of its first operand along which an op moves, combines or picks elements."""
    rank = len(op.args[0].shape)
    if op.kind == "gather_nd":
        return set(range(op.args[1].shape[-1]))
    if op.kind in ("tril", "triu"):
        return {rank - 2, rank - 1}
    if op.kind == "strided_slice":
        steps = zip(op.attrs["axes"], _numbers_in(op.args[3]))
        return {axis % rank for axis, step in steps if isinstance(step, int) and step < 0}
    where = _ALONG.get(op.kind, _PICKING.get(op.kind))
    if where is None:
        return set()
    axes = _numbers_in(op.attrs[where] if isinstance(where, str) else op.args[where])
    return set(range(rank)) if op.attrs.get("flatten") or not axes else {int(axis) % rank for axis in axes}
