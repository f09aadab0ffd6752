"""Finding the features that are zero, and those that nothing reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.ir import flatten
from autostrategy.graph.ops import Factor, FactorKind, Trait, factors_of, has, operands, ports, row_of
from autostrategy.graph.ops.rules import is_depthwise
from autostrategy.graph.ops.zeros import Mask

Cut = dict[int, Mask]  # the positions that remain, for the axes that lose some
_REWRITTEN = ("reshape", "split", "split_with_num")  # with depthwise convolutions, what the cutter can build anew
_SHORTEST_SLICE = 8  # a shorter slice of zeros costs less to store than to put back


class _Member(NamedTuple):
    port: int
    value: Value
    axis: int
    table: np.ndarray  # the feature at each position


class _Features(NamedTuple):
    """The slices of a factor, in the tensors that have it."""

    size: int
    inputs: list[_Member]
    results: list[_Member]  # none where the op sums over the factor

    def touched(self, features: np.ndarray) -> Mask:
        return np.bincount(features, minlength=self.size) > 0


def _features(op: Op, factor: Factor) -> _Features:
    members = [
        _Member(port, value, dim.axis, factor.slice_at(dim))
        for port, (value, dim) in enumerate(zip(ports(op), factor.dims))
        if dim
    ]
    inputs = [member for member in members if member.port < len(operands(op))]
    return _Features(factor.size, inputs, members[len(inputs) :])


def _cuttable(op: Op) -> list[_Features]:
    if row_of(op).zeros is None:
        return []
    can_rewrite = op.kind.removesuffix("_") in _REWRITTEN or is_depthwise(op)
    return [
        _features(op, factor)
        for factor in factors_of(op)
        if factor.kind is not FactorKind.WHOLE and (can_rewrite or not factor.rewrites)
        if factor.size > 1 and all(dim.length for dim in factor.dims if dim)
    ]


class Liveness:
    """Zeros flow forward from the weights, and needs flow back from the outputs.

    A position that an op does not compute is zero or is never read, so putting a zero there is always right.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, np.ndarray]) -> None:
        self._zero: dict[tuple[Value, int], Mask] = {}
        self._need: dict[Value, Cut] = {output.value: {} for output in graph.outputs.values()}
        self.reads: dict[Op, list[Cut]] = {}  # of each input
        self.gives: dict[Value, Cut] = {}
        for name, array in weights.items():
            for axis in range(array.ndim):
                others = tuple(other for other in range(array.ndim) if other != axis)
                self._zero[graph.variables[name].value, axis] = np.logical_not(array.any(others))
        found = [(op, [(each, self._zeros_of(op, each)) for each in _cuttable(op)]) for op in graph.ops]
        for op, pairs in reversed(found):
            self._cut(op, pairs)
        for name in weights:
            self._cut_weight(graph.variables[name].value)

    def _zeros_of(self, op: Op, features: _Features) -> Mask:
        given = [np.zeros(features.size, bool) for _ in operands(op)]
        for port, value, axis, table in features.inputs:
            given[port] = ~features.touched(table[~self._zero.get((value, axis), np.zeros(len(table), bool))])
        rule = row_of(op).zeros
        assert rule is not None
        zero = rule(op, given)
        for _, value, axis, table in features.results:
            if value in flatten(op.outs[:1]):  # further results are masks and statistics
                self._zero[value, axis] = self._zero.get((value, axis), False) | zero[table]
        return zero

    def _cut(self, op: Op, pairs: Sequence[tuple[_Features, Mask]]) -> None:
        cuts: list[Cut] = [{} for _ in ports(op)]
        for features, zero in pairs:
            keep, members = ~zero, [*features.inputs, *features.results]
            if features.results:
                keep &= np.any([self._needed(features, member) for member in features.results], axis=0)
            for member in sorted(members, key=lambda member: len(member.table)):
                keep[member.table[0]] |= not keep[member.table].any()  # Paddle's kernels do not all take empty tensors
            for port, _, axis, table in members:
                if not keep[table].all():
                    cuts[port][axis] = cuts[port].get(axis, True) & keep[table]
        self.reads[op] = [cut for arg, cut in zip(operands(op), cuts) if isinstance(arg, Value)]
        self.gives.update(zip(op.results, cuts[len(operands(op)) :]))
        for value, cut in () if has(op, Trait.GIVES_SHAPE) else zip(op.inputs, self.reads[op]):
            before = self._need.get(value, cut)
            self._need[value] = {axis: before[axis] | cut[axis] for axis in cut if axis in before}

    def _needed(self, features: _Features, member: _Member) -> Mask:
        need = self._need.get(member.value)
        if need is None:
            return np.zeros(features.size, bool)
        return features.touched(member.table[need[member.axis]] if member.axis in need else member.table)

    def _cut_weight(self, value: Value) -> None:
        cut = dict(self._need.get(value, {}))
        for axis, size in enumerate(value.shape):
            live = cut.get(axis, True) & ~self._zero[value, axis]
            if value.is_float and live.any() and value.numel >= _SHORTEST_SLICE * size:
                cut[axis] = live
        self.gives[value] = {axis: keep for axis, keep in cut.items() if not keep.all()}
