"""Finding the features that are zero, and those that nothing reads."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from autostrategy.compression.export.factors import Factor, Mask, Member, factors
from autostrategy.graph import Graph, Op, Value

Cut = dict[int, Mask]  # the positions that remain, for the axes that lose some
READS_SHAPE = ("shape", "shape64")
_SHORTEST_SLICE = 8  # a shorter slice of zeros costs less to store than to put back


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
        found = [(op, [(factor, self._zeros_of(op, factor)) for factor in factors(op)]) for op in graph.ops]
        for op, pairs in reversed(found):
            self._cut(op, pairs)
        for name in weights:
            self._cut_weight(graph.variables[name].value)

    def _zeros_of(self, op: Op, factor: Factor) -> Mask:
        zero = np.zeros(factor.size, bool) | factor.zero(op, partial(self._operand_zeros, op, factor))
        for slot, axis, table in factor.results:
            key = op.results[slot], axis
            if slot == 0 or op.kind.startswith("split"):  # other ops' further results are masks and statistics
                self._zero[key] = self._zero.get(key, False) | np.append(zero, False)[table]
        return zero

    def _operand_zeros(self, op: Op, factor: Factor, operand: Any) -> Mask:
        zero = np.zeros(factor.size, bool)
        for slot, axis, table in factor.inputs:
            if op.inputs[slot] is operand and (operand, axis) in self._zero:
                zero |= ~_touched(factor, table[~self._zero[operand, axis]])
        return zero

    def _cut(self, op: Op, pairs: Sequence[tuple[Factor, Mask]]) -> None:
        reads: list[Cut] = [{} for _ in op.inputs]
        gives: list[Cut] = [{} for _ in op.results]
        for factor, zero in pairs:
            keep = ~zero
            if factor.results:
                keep &= np.any([self._needed(op, factor, member) for member in factor.results], axis=0)
            keep[0] |= not keep.any()  # Paddle's kernels do not all take empty tensors
            for cuts, members in ((reads, factor.inputs), (gives, factor.results)):
                for slot, axis, table in () if keep.all() else members:
                    cuts[slot][axis] = cuts[slot].get(axis, True) & np.append(keep, True)[table]
        self.reads[op] = reads
        self.gives.update(zip(op.results, gives))
        for value, cut in () if op.kind in READS_SHAPE else zip(op.inputs, reads):
            before = self._need.get(value, cut)
            self._need[value] = {axis: before[axis] | cut[axis] for axis in cut if axis in before}

    def _needed(self, op: Op, factor: Factor, member: Member) -> Mask:
        need = self._need.get(op.results[member.slot])
        if need is None:
            return np.zeros(factor.size, bool)
        return _touched(factor, member.table[need[member.axis]] if member.axis in need else member.table)

    def _cut_weight(self, value: Value) -> None:
        cut = dict(self._need.get(value, {}))
        for axis, size in enumerate(value.shape):
            live = cut.get(axis, True) & ~self._zero[value, axis]
            if value.is_float and live.any() and value.numel >= _SHORTEST_SLICE * size:
                cut[axis] = live
        self.gives[value] = {axis: keep for axis, keep in cut.items() if not keep.all()}


def _touched(factor: Factor, features: np.ndarray) -> Mask:
    return np.bincount(features, minlength=factor.size + 1)[: factor.size] > 0
