"""How ranks are arranged, and how a tensor is cut over them."""

from dataclasses import dataclass
from typing import NamedTuple


class Coordinates(NamedTuple):
    dp: int
    pp: int
    mp: int


@dataclass(frozen=True)
class Mesh:
    """Ranks count along mp first, as it talks most and should stay within a host, then pp, then dp."""

    dp: int = 1
    pp: int = 1
    mp: int = 1
    sp: bool = False

    @property
    def size(self) -> int:
        return self.dp * self.pp * self.mp

    def coordinates(self, rank: int) -> Coordinates:
        return Coordinates(rank // (self.pp * self.mp), rank // self.mp % self.pp, rank % self.mp)

    def rank(self, at: Coordinates) -> int:
        return (at.dp * self.pp + at.pp) * self.mp + at.mp

    def ranks(self, rank: int, axis: str, shard_degree: int = 1) -> tuple[int, ...]:
        return tuple(self.line(rank, axis, shard_degree))

    def line(self, rank: int, axis: str, shard_degree: int = 1) -> range:
        """The ranks along `axis` through `rank`. "shard" and "replica" are the two factors of dp."""
        here = self.coordinates(rank)
        if axis == "world":
            return range(self.size)
        if axis == "shard":
            first = here.dp - here.dp % shard_degree
            axis, line = "dp", range(first, first + shard_degree)
        elif axis == "replica":
            axis, line = "dp", range(here.dp % shard_degree, self.dp, shard_degree)
        else:
            line = range(getattr(self, axis))
        start, second, stop = (self.rank(here._replace(**{axis: i})) for i in (line[0], line[0] + line.step, line.stop))
        return range(start, stop, second - start)

    def __str__(self) -> str:
        return f"dp={self.dp} x mp={self.mp} x pp={self.pp}"


@dataclass(frozen=True)
class Shard:
    """One dimension is divided over mp.

    `sections` are whole lengths that are each divided on their own, such as the three of a fused QKV. A length that
    does not divide has no sections, and its last part is padded to the size of the others.
    """

    axis: int
    sections: tuple[int, ...] = ()

    def ranges(self, length: int, index: int, parts: int) -> list[tuple[int, int]]:
        """The ranges of the whole dimension that part `index` holds, in order, without its padding."""
        found, start = [], 0
        for section in self.sections or (length,):
            width = -(-section // parts)
            found.append((start + index * width, start + min((index + 1) * width, section)))
            start += section
        return found
