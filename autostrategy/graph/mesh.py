"""The ranks of a job, as a grid with named axes."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

# The runtime divides the batch along one axis and the stages along another. All others mean what their passes make
# of them, and reach the runtime only through the shardings of values and the `axis` of ops.
DATA, PIPELINE = "dp", "pp"
TENSOR, CONTEXT = "mp", "cp"
EXPERT = "ep"  # groups of neighbours along DATA
WORLD = "world"

# Ranks along these hold copies of a weight, and each computes a term of its gradient.
DATA_CONTEXT = "dp_cp"
EXPERT_DATA = "edp"  # those of DATA_CONTEXT that have the same experts
# Their factors: a group that shares one copy of the state, and the groups.
SHARD, REPLICA = "shard", "replica"
EXPERT_SHARD, EXPERT_REPLICA = "expert_shard", "expert_replica"


class _Digit(NamedTuple):
    """Of a rank's number. An axis is a run of digits, the most significant first."""

    size: int
    stride: int


class Mesh:
    """Ranks count along mp first, as it talks most and should stay within a host, then along cp, and along dp last."""

    def __init__(self, *, sp: bool = False, ep: int = 1, **sizes: int) -> None:
        inner, context = sizes.pop(TENSOR, 1), sizes.pop(CONTEXT, 1)
        sizes |= {CONTEXT: context} if context > 1 else {}
        self.shape: Mapping[str, int] = {DATA: 1, PIPELINE: 1, **sizes, TENSOR: inner}
        self.sp, self.ep, self.size = sp, ep, math.prod(self.shape.values())
        self._axes: dict[str, tuple[_Digit, ...]] = {WORLD: (_Digit(self.size, 1),), CONTEXT: ()}
        stride = self.size
        for name, size in self.shape.items():
            stride //= size
            self._axes[name] = (_Digit(size, stride),)
        self.dp, self.pp, self.mp, self.cp = self[DATA], self[PIPELINE], self[TENSOR], context
        others, self._axes[EXPERT] = self._factors(DATA, ep)
        self._axes[DATA_CONTEXT] = self._axes[DATA] + self._axes[CONTEXT]
        self._axes[EXPERT_DATA] = others + self._axes[CONTEXT]

    def __getitem__(self, axis: str) -> int:
        """The number of ranks along `axis`."""
        return math.prod(digit.size for digit in self._axes[axis])

    def __contains__(self, axis: str) -> bool:
        return axis in self._axes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self._axes, self.sp) == (other._axes, other.sp)

    def __hash__(self) -> int:
        return hash((frozenset(self._axes.items()), self.sp))

    def resized(self, **sizes: int) -> "Mesh":
        return Mesh(sp=self.sp, **{EXPERT: self.ep, **self.shape, **sizes})

    def factored(self, axis: str, outer: str, inner: str, inner_size: int) -> "Mesh":
        """The same ranks, with two more names: for groups of `inner_size` neighbours along `axis`, and across them."""
        mesh = self.resized()
        mesh._axes = self._axes | dict(zip((outer, inner), self._factors(axis, inner_size)))
        return mesh

    def _factors(self, axis: str, inner_size: int) -> tuple[tuple[_Digit, ...], tuple[_Digit, ...]]:
        outer: list[_Digit] = []
        inner: list[_Digit] = []
        for size, stride in reversed(self._axes[axis]):
            taken = math.gcd(size, inner_size)
            inner_size //= taken
            outer.insert(0, _Digit(size // taken, stride * taken))
            inner.insert(0, _Digit(taken, stride))
        return tuple(outer), tuple(inner)

    def index(self, rank: int, axis: str) -> int:
        index = 0
        for size, stride in self._axes[axis]:
            index = index * size + rank // stride % size
        return index

    def rank(self, at: Mapping[str, int]) -> int:
        """The rank at these indices, and at 0 along all other axes."""
        return sum(self.line(0, axis)[index] for axis, index in at.items())

    def line(self, rank: int, axis: str) -> Sequence[int]:
        """The ranks along `axis` through `rank`."""
        digits = [digit for digit in self._axes[axis] if digit.size > 1] or [_Digit(1, 1)]
        first = rank - sum(rank // stride % size * stride for size, stride in digits)
        (size, stride), *inner = digits
        offsets = (range(0, size * stride, stride) for size, stride in inner)
        line = range(first, first + size * stride, stride)
        return list(map(sum, product(line, *offsets))) if inner else line

    @property
    def model_axes(self) -> list[str]:
        """Those along which ranks run the same stage on the same samples."""
        return [axis for axis in self.shape if axis not in (DATA, PIPELINE)]

    @property
    def copies(self) -> str:
        """The axis along which ranks have the same weights, experts aside."""
        return DATA_CONTEXT if self.cp > 1 else DATA

    @property
    def shown_axes(self) -> list[str]:
        """In the order in which users write them. An unusual axis is left out while it has one rank."""
        usual = [DATA, TENSOR, PIPELINE]
        return usual + [axis for axis, size in self.to_sizes().items() if axis not in usual and size > 1]

    def to_sizes(self) -> dict[str, int]:
        return {**self.shape, **({EXPERT: self.ep} if self.ep > 1 else {})}

    def to_dict(self) -> dict[str, int]:
        return {**self.to_sizes(), "sp": self.sp}

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={value}' for name, value in self.to_dict().items())})"

    def __str__(self) -> str:
        axes = " x ".join(f"{axis}={self[axis]}" for axis in self.shown_axes if axis != EXPERT)
        return axes + f" with ep={self.ep}" * (self.ep > 1)
