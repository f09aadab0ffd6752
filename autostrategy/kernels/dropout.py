"""Dropout whose mask is a hash of the seed and the position, so that it need not be stored."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.jit.declare import In1, Out1, Part, inline, kernel
from autostrategy.kernels.jit.vector import LANES, at, element
from autostrategy.kernels.threads import split
from autostrategy.kernels.views import flat


def hash_keys(seed: int, rate: float) -> tuple[int, int, int]:
    """Two keys, so that one seed's mask is not another's shifted, and the hash below which an element is dropped."""
    first, second = np.random.SeedSequence(seed).generate_state(2).tolist()
    return first, second, round(rate * 2**24)


def dropout(out: np.ndarray, x: np.ndarray, seed: int, rate: float, factor: float) -> None:
    """out = x * factor, but x * 0 with probability `rate`. Applied to a gradient, it is its own gradient."""
    out, x = flat(out, x)
    _dropout(out, x, *hash_keys(seed, rate), factor, split(len(x), 2 * len(x), LANES))


@inline
def _stirred(bits: np.uint32, shift: int, factor: int) -> np.uint32:
    return np.uint32(np.uint32(bits ^ (bits >> np.uint32(shift))) * np.uint32(factor))


@inline
def is_kept(position: int, key: int, threshold: int) -> np.bool_:
    bits = np.uint32(_stirred(np.uint32(position), 16, 0x9E3779B1) ^ np.uint32(key))
    bits = _stirred(_stirred(bits, 16, 0x85EBCA6B), 13, 0xC2B2AE35)
    return np.int32(bits >> np.uint32(8)) >= np.int32(threshold)


@kernel
def _dropout(out: Out1, x: In1, first: int, key: int, threshold: int, factor: float, part: Part) -> None:
    own, given = at(out, part[0]), at(x, part[0])
    for i in range(part[1] - part[0]):
        own[i] = element(given, i) * (factor if is_kept(first + part[0] + i, key, threshold) else np.float32(0))
