"""The ranks of a job, as a grid with named axes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# The runtime divides the batch along one axis and the stages along another. All others mean what their passes make
# of them, and reach the runtime only through the shardings of values and the `axis` of ops.
DATA, PIPELINE = "dp", "pp"
TENSOR = "mp"
SHARD, REPLICA = "shard", "replica"  # the factors of DATA: a group that shares one copy of the state, and the groups
WORLD = "world"


class _Axis(NamedTuple):
    size: int
    stride: int


class Mesh:
    """Ranks count along mp first, as it talks most and should stay within a host, and along dp last."""

    def __init__(self, *, sp: bool = False, **sizes: int) -> None:
        inner = sizes.pop(TENSOR, 1)
        self.shape: Mapping[str, int] = {DATA: 1, PIPELINE: 1, **sizes, TENSOR: inner}
        self.sp, self.size = sp, math.prod(self.shape.values())
        self._axes, stride = {WORLD: _Axis(self.size, 1)}, self.size
        for name, size in self.shape.items():
            stride //= size
            self._axes[name] = _Axis(size, stride)
        self.dp, self.pp, self.mp = self[DATA], self[PIPELINE], self[TENSOR]

    def __getitem__(self, axis: str) -> int:
        """The number of ranks along `axis`."""
        return self._axes[axis].size

    def __contains__(self, axis: str) -> bool:
        return axis in self._axes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self._axes, self.sp) == (other._axes, other.sp)

    def __hash__(self) -> int:
        return hash((frozenset(self._axes.items()), self.sp))

    def resized(self, **sizes: int) -> "Mesh":
        return Mesh(sp=self.sp, **{**self.shape, **sizes})

    def factored(self, axis: str, outer: str, inner: str, inner_size: int) -> "Mesh":
        """The same ranks, with two more names: for groups of `inner_size` neighbours along `axis`, and across them."""
        mesh, (size, stride) = self.resized(), self._axes[axis]
        factors = {inner: _Axis(inner_size, stride), outer: _Axis(size // inner_size, stride * inner_size)}
        mesh._axes = self._axes | factors
        return mesh

    def index(self, rank: int, axis: str) -> int:
        size, stride = self._axes[axis]
        return rank // stride % size

    def rank(self, at: Mapping[str, int]) -> int:
        """The rank at these indices, and at 0 along all other axes."""
        return sum(index * self._axes[axis].stride for axis, index in at.items())

    def line(self, rank: int, axis: str) -> range:
        """The ranks along `axis` through `rank`."""
        size, stride = self._axes[axis]
        first = rank - self.index(rank, axis) * stride
        return range(first, first + size * stride, stride)

    @property
    def model_axes(self) -> list[str]:
        """Those along which ranks run the same stage on the same samples."""
        return [axis for axis in self.shape if axis not in (DATA, PIPELINE)]

    @property
    def shown_axes(self) -> list[str]:
        """In the order in which users write them. An unusual axis is left out while it has one rank."""
        usual = [DATA, TENSOR, PIPELINE]
        return usual + [axis for axis, size in self.shape.items() if axis not in usual and size > 1]

    def to_dict(self) -> dict[str, int]:
        return {**self.shape, "sp": self.sp}

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={value}' for name, value in self.to_dict().items())})"

    def __str__(self) -> str:
        return " x ".join(f"{axis}={self[axis]}" for axis in self.shown_axes)
