"""The rules that say at which places along a factor an op's result, or a term of its sum, is zero.

A rule is given a mask for each of `operands(op)`: the places at which that operand is zero.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from autostrategy.graph.ir import Const, Op
from autostrategy.graph.ops.factors import operands

Mask: TypeAlias = np.ndarray
ZeroRule: TypeAlias = Callable[[Op, Sequence[Mask]], Mask]


def never(op: Op, zeros: Sequence[Mask]) -> Mask:
    return np.zeros_like(zeros[0])


def first(op: Op, zeros: Sequence[Mask]) -> Mask:
    return zeros[0]


def second(op: Op, zeros: Sequence[Mask]) -> Mask:
    return zeros[1]


def either(op: Op, zeros: Sequence[Mask]) -> Mask:
    return zeros[0] | zeros[1]


def both(op: Op, zeros: Sequence[Mask]) -> Mask:
    return zeros[0] & zeros[1]


def concat(op: Op, zeros: Sequence[Mask]) -> Mask:
    return reduce(operator.and_, zeros[: len(op.args[0])])


def scale(op: Op, zeros: Sequence[Mask]) -> Mask:
    return zeros[0] & (not op.attrs["bias"])


def clip(op: Op, zeros: Sequence[Mask]) -> Mask:
    low, high = operands(op)[1:]
    return zeros[0] & (isinstance(low, Const) and isinstance(high, Const) and low.value <= 0 <= high.value)  # type: ignore[operator]


def batch_norm(op: Op, zeros: Sequence[Mask]) -> Mask:
    x, mean, _, weight, bias = zeros
    return (bias | (op.args[4] is None)) & (weight | (x & mean))
