"""This rank's place in the mesh, and its process groups."""

from collections.abc import Iterable

from autostrategy.comm import Group, P2PChannel, World
from autostrategy.graph import Mesh


class MeshGroups:
    def __init__(self, world: World, mesh: Mesh, shard_degree: int = 1) -> None:
        self.world, self.mesh, self.shard_degree = world, mesh, shard_degree
        self.at = mesh.coordinates(world.rank)
        self._groups: dict[tuple[str, str], Group] = {}

    def ranks(self, axis: str) -> tuple[int, ...]:
        return self.mesh.ranks(self.world.rank, axis, self.shard_degree)

    def index(self, axis: str) -> int:
        return self.ranks(axis).index(self.world.rank)

    def group(self, axis: str, thread: str = "main") -> Group:
        """The group along "dp", "mp", "pp", "shard", "replica" or "world". Each thread has its own."""
        if (axis, thread) not in self._groups:
            self._groups[axis, thread] = self.world.group(self.ranks(axis), thread)
        return self._groups[axis, thread]

    def stages(self, stages: Iterable[int]) -> Group:
        """The group of some of the pipeline's ranks."""
        return self.world.group(tuple(self.ranks("pp")[stage] for stage in sorted(set(stages))))

    def link(self, source: int, target: int) -> P2PChannel:
        """From one pipeline rank to another."""
        return self.world.link(self.ranks("pp")[source], self.ranks("pp")[target])
