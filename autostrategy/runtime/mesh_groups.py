"""This rank's place in the mesh, and its process groups."""

from collections.abc import Container, Iterable

from autostrategy.comm import Group, P2PChannel, World
from autostrategy.graph import Mesh
from autostrategy.graph.mesh import DATA, PIPELINE


class MeshGroups:
    def __init__(self, world: World, mesh: Mesh) -> None:
        self.world, self.mesh = world, mesh
        self.data_rank, self.stage = self.index(DATA), self.index(PIPELINE)
        self._groups: dict[tuple[str, str], Group] = {}

    def ranks(self, axis: str) -> tuple[int, ...]:
        return tuple(self.mesh.line(self.world.rank, axis))

    def index(self, axis: str) -> int:
        return self.mesh.index(self.world.rank, axis)

    def has_first_copy(self, differing: Container[str] = ()) -> bool:
        """Of a tensor that is equal on all ranks with this stage and these samples, but along the axes `differing`."""
        return not any(self.index(axis) for axis in self.mesh.model_axes if axis not in differing)

    def group(self, axis: str, thread: str = "main") -> Group:
        """The ranks along `axis`. Each thread has a group of its own."""
        if (axis, thread) not in self._groups:
            self._groups[axis, thread] = self.world.group(self.ranks(axis), thread)
        return self._groups[axis, thread]

    @property
    def alone(self) -> Group:
        return self.world.group((self.world.rank,))

    def stages(self, stages: Iterable[int]) -> Group:
        """The group of some of the pipeline's ranks."""
        return self.world.group(tuple(self.ranks(PIPELINE)[stage] for stage in sorted(set(stages))))

    def link(self, source: int, target: int) -> P2PChannel:
        """From one pipeline rank to another."""
        return self.world.link(self.ranks(PIPELINE)[source], self.ranks(PIPELINE)[target])
