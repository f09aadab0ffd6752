"""The arrangement of ranks that annotations refer to."""

import math
import operator
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from autostrategy import limits
from autostrategy.backend.capture import marks
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import MESH

_entered: list[tuple["ProcessMesh", AbstractContextManager[None]]] = []
_global: Any = None
_is_in_use = False


class ProcessMesh:
    """An array of ranks with a name for each dimension. Ops that are built within `with mesh:` run on its ranks."""

    def __init__(
        self,
        mesh: Any = None,
        dim_names: Sequence[str] | None = None,
        shape: Sequence[int] | None = None,
        process_ids: Iterable[int] | None = None,
    ) -> None:
        given = process_ids if mesh is None else mesh
        if isinstance(given, range):  # which costs nothing until it is listed
            limits.RANKS.check((given.stop - given.start) // given.step, "auto.ProcessMesh", "list fewer", ModelError)
        try:
            ranks = np.array(list(process_ids or ())).reshape(shape or -1) if mesh is None else np.array(mesh)
        except ValueError as error:
            raise ModelError(f"auto.ProcessMesh: the ranks do not form an array: {error}") from None
        limits.RANKS.check(ranks.size, "auto.ProcessMesh", "list fewer", ModelError)
        if not ranks.ndim or ranks.dtype.kind not in "iu" or ranks.min() < 0 or len(np.unique(ranks)) < ranks.size:
            raise ModelError(
                f"auto.ProcessMesh was given {ranks.tolist()}; pass nested lists of distinct ranks, "
                "such as [[0, 1], [2, 3]]"
            )
        names = [f"d{axis}" for axis in range(ranks.ndim)] if dim_names is None else list(dim_names)
        if isinstance(dim_names, str) or not len(set(names)) == len(names) == ranks.ndim:
            raise ModelError(f"auto.ProcessMesh: dim_names is {dim_names!r}; pass a list of {ranks.ndim} unlike names")
        self.mesh, self.dim_names = ranks, names
        global _is_in_use
        _is_in_use = True

    @property
    def shape(self) -> list[int]:
        return list(self.mesh.shape)

    @property
    def ndim(self) -> int:
        return self.mesh.ndim

    @property
    def process_ids(self) -> list[int]:
        return self.mesh.ravel().tolist()

    def _axis(self, dim: str | int) -> int:
        if dim in self.dim_names or dim in range(-self.ndim, self.ndim):
            return self.dim_names.index(dim) if isinstance(dim, str) else dim
        raise ModelError(f"{self} has no dimension {dim!r}; choose one of {self.dim_names}")

    def get_dim_size(self, dim: str | int | None) -> int:
        return 1 if dim is None else self.shape[self._axis(dim)]

    def get_rank_by_dim_and_process_id(self, dim: str | int, process_id: int) -> int:
        """The index of a rank along a dimension, or -1 if it is not in the mesh."""
        places = np.argwhere(self.mesh == process_id)
        return int(places[0][self._axis(dim)]) if len(places) else -1

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """This mesh with that dimension first, or its slice at `index`."""
        names = [dim_name, *(name for name in self.dim_names if name != dim_name)]
        moved = ProcessMesh(np.moveaxis(self.mesh, self._axis(dim_name), 0), names)
        return moved if index is None else moved[index]

    def get_submesh_with_dim(self, dim_name: str) -> "ProcessMesh | None":
        """The ranks along that dimension through this rank, or None if it is not in the mesh."""
        lines = np.moveaxis(self.mesh, self._axis(dim_name), -1).reshape(-1, self.get_dim_size(dim_name))
        return next((ProcessMesh(line, [dim_name]) for line in lines if paddle.distributed.get_rank() in line), None)

    def get_group(self, dim_name: str | None = None) -> Any:
        """Paddle's group of those ranks, for its own collectives."""
        return paddle.distributed.ProcessMesh(self.mesh, self.dim_names).get_group(dim_name)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.get_submesh_with_dim(index)
        items = index if isinstance(index, tuple) else (index,)
        kept = [name for name, item in zip(self.dim_names, items) if isinstance(item, slice)]
        return ProcessMesh(np.atleast_1d(self.mesh[index]), kept + self.dim_names[len(items) :] or None)

    def __enter__(self) -> "ProcessMesh":
        marking = marks.marking(MESH, ranks_mark(self))
        marking.__enter__()
        _entered.append((self, marking))
        return self

    def __exit__(self, *error: Any) -> None:
        _entered.pop()[1].__exit__(*error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and np.array_equal(self.mesh, other.mesh)

    def __hash__(self) -> int:
        return hash((*self.shape, *self.process_ids))

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names})"


def is_in_use() -> bool:
    """Whether this process has made a mesh, so that a model's forward may have annotations."""
    return _is_in_use


def ranks_mark(mesh: ProcessMesh) -> str:
    return ",".join(map(str, mesh.process_ids))


def resolved(mesh: Any, caller: str) -> ProcessMesh:
    """The mesh that an annotation means: the one given, which may be Paddle's, or else the one in force."""
    if mesh is None:
        mesh = _entered[-1][0] if _entered else _global
    if not all(hasattr(mesh, name) for name in ("process_ids", "shape", "dim_names")):
        raise ModelError(
            f"auto.{caller} was given the mesh {mesh!r}; pass an auto.ProcessMesh, or leave it out within "
            "`with mesh:` or after auto.set_mesh"
        )
    return ProcessMesh(None, mesh.dim_names, mesh.shape, mesh.process_ids)


def get_mesh() -> ProcessMesh | None:
    """What `set_mesh` or `create_mesh` last set."""
    return _global


def set_mesh(mesh: ProcessMesh | None) -> None:
    """Set the mesh of the annotations that name none."""
    global _global
    if mesh is not None:
        resolved(mesh, "set_mesh")
    _global = mesh


def create_mesh(mesh_dims: Sequence[tuple[str, int]]) -> ProcessMesh:
    """Set and return a mesh of the ranks from 0 up, given each dimension's name and size, outermost first."""
    try:
        names, sizes = zip(*mesh_dims)
        count = math.prod(map(operator.index, sizes))
        ranks = np.arange(count).reshape(sizes) if count <= limits.RANKS.most else None
    except (TypeError, ValueError):
        raise ModelError(
            f'auto.create_mesh was given {mesh_dims!r}; pass names and sizes, as in [("dp", 2), ("mp", 4)]'
        ) from None
    limits.RANKS.check(count, "auto.create_mesh", "make a dimension smaller", ModelError)
    set_mesh(mesh := ProcessMesh(ranks, names))
    return mesh
