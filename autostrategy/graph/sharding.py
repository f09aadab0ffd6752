"""How the ranks of a mesh hold a tensor between them."""

from dataclasses import dataclass, replace

from autostrategy.graph.mesh import TENSOR


@dataclass(frozen=True)
class Shard:
    """One dimension is divided over an axis of the mesh.

    `sections` are whole lengths that are each divided on their own, such as the three of a fused QKV. A length that
    does not divide has no sections, and its last part is padded to the size of the others.
    """

    dim: int
    sections: tuple[int, ...] = ()
    mesh_axis: str = TENSOR

    def ranges(self, length: int, index: int, parts: int) -> list[tuple[int, int]]:
        """The ranges of the whole dimension that part `index` holds, in order, without its padding."""
        found, start = [], 0
        for section in self.sections or (length,):
            width = -(-section // parts)
            found.append((start + index * width, start + min((index + 1) * width, section)))
            start += section
        return found


@dataclass(frozen=True)
class Sharding:
    """Along an axis that none of the fields names, all ranks have the same values, and the same gradient.

    The data axis is never named: a graph is that of one micro-batch.
    """

    shards: tuple[Shard, ...] = ()  # by dimension
    partial: tuple[str, ...] = ()  # along these axes, each rank holds a term of a sum
    partial_grad: tuple[str, ...] = ()  # the ranks hold equal values, but each computes only a term of the gradient

    def over(self, axis: str) -> Shard | None:
        return next((shard for shard in self.shards if shard.mesh_axis == axis), None)

    def with_shard(self, shard: Shard) -> "Sharding":
        return replace(self, shards=tuple(sorted((*self.shards, shard), key=lambda each: each.dim)))

    @property
    def shard_axes(self) -> tuple[str, ...]:
        return tuple(shard.mesh_axis for shard in self.shards)

    @property
    def of_gradient(self) -> "Sharding":
        return Sharding(self.shards, self.partial_grad, self.partial) if self.partial or self.partial_grad else self


REPLICATED = Sharding()
