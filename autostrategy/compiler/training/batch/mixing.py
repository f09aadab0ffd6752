"""Ops that keep a row per sample, but move or combine what belongs to different samples."""

import math
from collections.abc import Mapping

from autostrategy.graph import Const, Op, Value
from autostrategy.graph.ops import FactorKind, Trait, factors_of, has

_KEEP_NUMBERS = ("cast", "reshape", "unsqueeze")


class Mixing:
    """Is asked about each op in turn, once `axis` says where its results have their rows."""

    def __init__(self, axis: Mapping[Value, int], samples: int) -> None:
        self._axis, self._samples = axis, samples
        self._numbers: set[Value] = set()  # computed from the samples' numbers in their micro-batch
        self._own_places: set[Value] = set()  # indices by which each sample can pick from its own rows

    def __call__(self, op: Op) -> bool:
        if self._gives_own_places(op):
            self._own_places.update(op.results)
        counts = op.kind in _KEEP_NUMBERS or has(op, Trait.ARITHMETIC)
        if op.kind == "arange" or (counts and not self._numbers.isdisjoint(op.inputs)):
            # A sample's number in its micro-batch is right as an index, but not as a quantity.
            self._numbers.update(value for value in op.results if value in self._axis)
            return op.result.is_float and op.result in self._axis
        if op.kind == "randperm":
            return op.result in self._axis
        rows = self._axis.get(op.args[0], -1) if op.args and isinstance(op.args[0], Value) else -1
        if rows < 0:
            return False
        needs_all = any(f.kind is FactorKind.WHOLE and f.dims[0] and f.dims[0].axis == rows for f in factors_of(op))
        if has(op, Trait.PICKS):
            return needs_all and op.args[1] not in self._own_places
        return needs_all or self._regroups(op, rows)

    def _gives_own_places(self, op: Op) -> bool:
        if op.kind == "arange":
            return op.result in self._axis and _number(op.args[0]) == 0
        if op.kind == "nonzero":
            return True
        counts_down = (op.kind == "scale" and _number(op.args[1]) < 0) or (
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


def _number(arg: Const | Value) -> float:
    """A computed operand is not a number, so it compares as false."""
    value = arg.value if isinstance(arg, Const) else math.nan
    return value[0] if isinstance(value, tuple) else value
