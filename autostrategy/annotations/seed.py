"""A seed for the random ops alone."""

import zlib
from numbers import Integral

from autostrategy.errors import ModelError

_seed: int | None = None


def parallel_manual_seed(seed: int, name: str = "") -> None:
    """Seed dropout and the other random ops of engines that start later, but not the weights' initializers.

    Each `name` gives another stream. A strategy's own `seed` goes first.
    """
    global _seed
    if not isinstance(seed, Integral) or seed < 0:
        raise ModelError(f"auto.parallel_manual_seed was given {seed!r}; pass an integer of at least 0")
    _seed = int(seed) ^ (zlib.crc32(name.encode()) << 31)


def manual_seed() -> int | None:
    return _seed
