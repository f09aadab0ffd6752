"""What compression does to each weight. It is kept with the counters, so a checkpoint alone tells it too."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compression.transforms.quantize import Grid, fake_quantize, highest

KEY = "compression"


@dataclass(frozen=True)
class Rounding:
    """A weight's quantization over the course of training."""

    start_bits: int
    target_bits: int
    period: int = 1
    offset: int = 0
    symmetric: bool = True
    groups: int = 1
    axis: int = 0
    stochastic: bool = False
    in_forward: bool = True
    easing: float | None = None  # the drop, at each update, in the share of the unrounded weight

    def _drops(self, updates: int) -> list[int]:
        """The updates since the offset after which a bit was dropped. The period doubles with each."""
        drops = (max(self.period << n, n + 1) for n in range(self.start_bits - self.target_bits))
        return [drop for drop in drops if drop <= updates - self.offset]

    def grid(self, updates: int) -> Grid | None:
        """None until it starts."""
        if updates < self.offset + (not self.in_forward):
            return None
        return Grid(self.start_bits - len(self._drops(updates)), self.symmetric, self.groups, self.axis)

    def unrounded_share(self, updates: int) -> float:
        if self.easing is None:
            return 0.0
        return max(1 - self.easing * (updates - self.offset - max(self._drops(updates), default=0)), 0.0)

    def apply(self, name: str, weight: Tensor, updates: int, seed: int) -> Tensor:
        grid = self.grid(updates)
        if grid is None:
            return weight.clone()
        draw = zlib.crc32(f"{seed} {updates} {name}".encode()) if self.stochastic else None
        rounded, share = fake_quantize(weight, grid, seed=draw), self.unrounded_share(updates)
        if not share:
            return rounded
        blend = share * tensors.cast(weight, "float32") + (1 - share) * tensors.cast(rounded, "float32")
        return tensors.cast(blend, tensors.dtype_name(weight.dtype))


@dataclass(frozen=True)
class Mask:
    """A mask over a weight. It comes from the tensor `source`, which has an entry for each unit that is pruned."""

    source: str
    shape: tuple[int, ...]  # in which it multiplies the weight
    repeat: int = 1  # neighbours that share a unit, as a head's features do
    tile: int = 1  # times that the units come round, as in a fused query, key and value
    learnt: float | None = None  # if `source` holds scores rather than a mask, the share that is kept
    offset: int = 0  # the update from which scores count
    implied: bool = False  # what it covers has no effect anyway, so forward need not multiply

    def spread(self, units: np.ndarray) -> np.ndarray:
        return np.tile(np.repeat(units.ravel(), self.repeat), self.tile).reshape(self.shape)

    def collect(self, spread: np.ndarray) -> np.ndarray:
        """The sum over each unit's places."""
        return spread.reshape(self.tile, math.prod(self.shape) // self.tile // self.repeat, -1).sum((0, 2))

    def kept(self, source: np.ndarray, updates: int) -> np.ndarray:
        if self.learnt is None:
            return self.spread(source != 0)
        return self.spread(highest(source, self.learnt)) if updates >= self.offset else np.ones(self.shape, bool)


@dataclass(frozen=True)
class Treatment:
    """A weight is rounded first, and then masked."""

    rounding: Rounding | None = None
    masks: tuple[Mask, ...] = ()

    def apply(
        self, name: str, read: Callable[[str], Tensor], updates: int, seed: int, rounded: bool = True
    ) -> np.ndarray:
        """The weight as forward uses it. `read` gives whole tensors, such as a Source's `whole`."""
        weight = read(name)
        if rounded and self.rounding and self.rounding.in_forward:
            weight = self.rounding.apply(name, weight, updates, seed)
        array = tensors.to_numpy(weight)
        for mask in self.masks:
            array = np.where(mask.kept(tensors.to_numpy(read(mask.source)), updates), array, array.dtype.type(0))
        return array


def record(metadata: dict[str, Any], found: Mapping[str, Treatment]) -> None:
    metadata.setdefault(KEY, {})["weights"] = {name: asdict(treatment) for name, treatment in found.items()}


def treatments(metadata: Mapping[str, Any]) -> dict[str, Treatment]:
    """By the weight's name, from `counters.metadata`."""
    return {name: treatment_of(metadata, name) for name in metadata.get(KEY, {}).get("weights", ())}


def treatment_of(metadata: Mapping[str, Any], name: str) -> Treatment:
    entry = metadata.get(KEY, {}).get("weights", {}).get(name)
    if entry is None:
        return Treatment()
    masks = (Mask(**{**mask, "shape": tuple(mask["shape"])}) for mask in entry["masks"])
    return Treatment(entry["rounding"] and Rounding(**entry["rounding"]), tuple(masks))
