"""What the dimensions of the annotations' meshes are for, and the sizes of the mesh that follow from that."""

import json
from collections.abc import Iterable, Mapping, Sequence

from autostrategy.graph import Graph
from autostrategy.graph.annotation import ANNOTATION, MESH, SHARD, ShardSpec

# The keys of marks that weights bear for the whole model, so that they reach any engine that trains it.
DATA = "data:"  # before the name of what knows meshes, and the dimension of each that divides the batch
SEQUENCE_PARALLEL = "sequence_parallel"

ROLES = {"dp": "dp", "mp": "mp", "pp": "pp", "ep": "ep", "cp": "cp", "sep": "cp"}  # by a dimension's name

Marks = Mapping[str, str]


def data_mark(specs: Sequence[ShardSpec]) -> str:
    return json.dumps(specs)


class Annotations:
    """All that a model's marks say about the mesh."""

    def __init__(self, weights: Iterable[Marks], graph: Graph | None = None) -> None:
        held = [*weights, *(variable.marks for variable in (graph.variables.values() if graph else ()))]
        ops = graph.ops if graph else ()
        data = sorted({text for marks in held for key, text in marks.items() if key.startswith(DATA)})
        self._data = [ShardSpec(*fields) for text in data for fields in json.loads(text)]
        self._weights = _decoded(marks[SHARD] for marks in held if SHARD in marks)
        self._activations = _decoded(op.marks[SHARD] for op in ops if op.impl is ANNOTATION)
        self._specs = [*self._weights, *self._activations, *self._data]
        meshes = {marks[MESH] for marks in (*held, *(op.marks for op in ops)) if MESH in marks}
        self._ranks = [[int(rank) for rank in text.split(",")] for text in sorted(meshes)]
        self._ranks += [spec.ranks for spec in self._specs]
        self.is_sequence_parallel = any(SEQUENCE_PARALLEL in marks for marks in held)
        self._uses = {
            (name, spec.sizes[name]): role
            for role, specs in (("dp", self._data), ("mp", self._weights))
            for spec in specs
            for name in filter(None, spec.names)
        }

    @property
    def world_size(self) -> int:
        """The ranks up to the highest that is named, or 0 without annotations."""
        return max(map(max, self._ranks), default=-1) + 1

    def known_roles(self, spec: ShardSpec) -> dict[str, str | None]:
        """Of the dimensions with several ranks: by name, else mp if one splits a weight, else dp if it splits data."""
        return {name: ROLES.get(name) or self._uses.get((name, size)) for name, size in spec.sizes.items() if size > 1}

    def role(self, spec: ShardSpec, axis: int, may_be_batch: bool = True) -> str | None:
        """Of the dimension that splits a tensor's axis, if one does."""
        known, name = self.known_roles(spec), spec.names[axis]
        if name not in known:
            return None
        if role := known[name]:
            return role
        if "mp" in known.values():
            return "dp"
        return "dp" if axis == 0 and may_be_batch and "dp" not in known.values() else "mp"

    def sizes(self) -> dict[str, int]:
        """Of dp, mp, pp, ep and cp. Where annotations disagree the first counts, and the passes refuse the others."""
        found: dict[str | None, int] = {}
        for spec in self._specs:
            split = {name: self.role(spec, axis) for axis, name in enumerate(spec.names) if name}
            for name, role in (self.known_roles(spec) | split).items():
                found.setdefault(role, spec.sizes[name])
        stages = [*map(len, self._ranks), *(len(spec.ranks) // spec.sizes.get("pp", 1) for spec in self._specs)]
        stage, sizes = min(stages, default=1), {axis: found.get(axis, 1) for axis in ("mp", "ep", "cp")}
        return sizes | {"dp": max(stage // (sizes["mp"] * sizes["cp"]), 1), "pp": max(-(-self.world_size // stage), 1)}


def _decoded(texts: Iterable[str]) -> list[ShardSpec]:
    return [ShardSpec.decode(text) for text in dict.fromkeys(texts)]
