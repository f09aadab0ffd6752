"""The arrays of an exported model, and the ops that turn stored integers back into weights."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Value, Variable

_WIDTHS = (1, 2, 4, 8, 16, 32)


class Store:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self.arrays: dict[str, np.ndarray] = {}
        self.variables: dict[str, Variable] = {}
        self.nbytes = 0

    def add(self, name: str, array: np.ndarray, dtype: str | None = None) -> Value:
        self.arrays[name], self.variables[name] = array, Variable(Value(array.shape, dtype or array.dtype.name))
        self.nbytes += self.variables[name].value.nbytes
        return self.variables[name].value

    def gathered(self, x: Value, places: np.ndarray, axis: int) -> Value:
        index = self.add(f"positions@{len(self.arrays)}", places.astype("int32"))
        return self._rewriter.call(paddle.index_select, x, index, axis)

    def quantized(self, name: str, weight: np.ndarray, steps: np.ndarray) -> Value:
        """A weight whose elements are multiples of their `steps`, stored in the fewest bits.

        Paddle Inference deletes a PIR program's dequantize_linear without applying its scale, so this multiplies.
        """
        call, starts = self._rewriter.call, _block_starts(steps)
        levels = np.rint(weight / np.where(steps == 0, 1, steps)).astype("int64")
        lows = levels
        for axis, first in enumerate(starts):
            lows = np.minimum.reduceat(lows, first, axis)
        raised = levels - _spread(lows, starts, levels.shape)
        bits = _width(raised.max())
        if (np.abs(levels) == 1).all():
            value = call(paddle.scale, self._integers(name, (levels + 1) // 2, 1), 2.0, -1.0)
        elif bits < _width(np.ptp(levels)):  # each block has a zero point of its own
            zero = self._table(f"{name}@zero", (lows + _middle(bits)).astype("float32"), starts, levels.shape)
            value = call(paddle.add, self._integers(name, raised - _middle(bits), bits), zero)
        else:
            bits = _width(np.ptp(levels))
            fits = bits >= 8 and -_middle(bits) <= levels.min() and levels.max() < _middle(bits)
            shift = 0 if fits else int(levels.min()) + _middle(bits)
            value = self._integers(name, levels - shift, bits)
            value = call(paddle.scale, value, 1.0, float(shift)) if shift else value
        scale = self._table(f"{name}@scale", steps[np.ix_(*starts)].astype("float32"), starts, levels.shape)
        return call(paddle.multiply, value, scale)

    def _integers(self, name: str, levels: np.ndarray, bits: int) -> Value:
        """As floats. Those narrower than a byte are packed, and are not negative."""
        if bits >= 8:
            return self._rewriter.call(paddle.cast, self.add(name, levels.astype(f"int{bits}")), "float32")
        count = 8 // bits
        digits = np.pad(levels.ravel(), (0, -levels.size % count)).reshape(count, -1)
        packed = sum(row << (bits * place) for place, row in enumerate(digits))
        return self._rewriter.call(_unpacked, self.add(name, np.asarray(packed, "uint8")), bits, levels.shape)

    def _table(self, name: str, table: np.ndarray, starts: list[np.ndarray], shape: tuple[int, ...]) -> Value:
        """A number for each block, as a value that broadcasts to `shape`."""
        value = self.add(name, table)
        for axis, (first, size) in enumerate(zip(starts, shape)):
            if 1 < len(first) < size:
                value = self.gathered(value, _block_numbers(first, size), axis)
        return value


def _block_starts(steps: np.ndarray) -> list[np.ndarray]:
    """Along each axis, where the step changes."""
    starts = []
    for axis, size in enumerate(steps.shape):
        changes = np.diff(steps, axis=axis).any(tuple(other for other in range(steps.ndim) if other != axis))
        first = np.flatnonzero(np.append(True, changes))
        starts.append(np.arange(size) if len(first) > max(size // 2, 1) else first)
    return starts


def _block_numbers(first: np.ndarray, size: int) -> np.ndarray:
    return np.searchsorted(first, np.arange(size), side="right") - 1


def _spread(table: np.ndarray, starts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    return table[np.ix_(*map(_block_numbers, starts, shape))]


def _width(span: int) -> int:
    return next(bits for bits in _WIDTHS if span < 2**bits)


def _middle(bits: int) -> int:
    return 2 ** (bits - 1) if bits >= 8 else 0


def _unpacked(packed: Any, bits: int, shape: list[int]) -> Any:
    shifted = [paddle.floor(packed.astype("float32") * 0.5**shift) for shift in range(0, 9, bits)]
    digits = [low - high * 2.0**bits for low, high in pairwise(shifted)]
    return paddle.concat(digits)[: math.prod(shape)].reshape(shape)
