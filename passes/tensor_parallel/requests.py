"""Reading annotations against the strategy's mesh, and refusing those that it cannot honour."""

import math
from collections.abc import Mapping, Sequence

from autostrategy.annotations.roles import Annotations
from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Mesh, Op, Value
from autostrategy.graph.annotation import ANNOTATION, MESH, SHARD, ShardSpec

_AXES = ("dp", "mp", "pp")


def asked_axes(graph: Graph, context: Context) -> dict[Value | Op, int | None]:
    """For each annotated weight and each annotation op, the axis to split over mp, or None to keep it whole."""
    mesh, annotations = context.mesh, Annotations((), graph)
    asked: dict[Value | Op, int | None] = {}
    for name, variable in graph.variables.items():
        if SHARD in variable.marks:
            value = variable.value
            axis = _mp_axis(name, ShardSpec.decode(variable.marks[SHARD]), annotations, mesh, has_batch=False)
            if axis is not None and value.shape[axis] % mesh.mp:
                raise StrategyError(
                    f"{name}: shard_tensor splits {value.shape[axis]} elements over {mesh.mp} ranks, which does "
                    "not divide; change the size or the annotation"
                )
            if variable.is_weight:
                asked[value] = axis
            elif axis is not None:
                context.note(f"{name} is a buffer, so every rank holds it whole and slices it where it is read")
    for op in graph.ops:
        place = op.source or op.layer or "the model"
        if op.impl is ANNOTATION:
            axis = _mp_axis(place, ShardSpec.decode(op.marks[SHARD]), annotations, mesh, has_batch=True)
            if axis is not None and (op.args[0].shape[axis] % mesh.mp or not op.args[0].is_static):
                context.note(f"{place}: an annotated axis stays whole where its length does not divide by {mesh.mp}")
                axis = None
            asked[op] = axis
    for ranks, op in {op.marks[MESH]: op for op in reversed(graph.ops) if MESH in op.marks}.items():
        _check_fit(op.source or op.layer or "the model", [int(rank) for rank in ranks.split(",")], {}, {}, mesh)
    return asked


def _mp_axis(place: str, spec: ShardSpec, annotations: Annotations, mesh: Mesh, has_batch: bool) -> int | None:
    """Experts and the context are split by their own passes, which find the tensors themselves."""
    needs: dict[str, int] = {}
    found = None
    # Several dimensions may make up dp, as "dp" and "ep" do.
    rest = [name for name, role in annotations.known_roles(spec).items() if role not in ("mp", "pp", "cp")]
    is_dp_the_rest = math.prod(spec.sizes[name] for name in rest) == mesh.dp
    for axis, name in enumerate(spec.names):
        if name is None or spec.sizes[name] == 1:
            continue
        size = spec.sizes[name]
        only_mp_fits = size == mesh.mp != mesh.dp and not any(spec.names[1:])
        role = annotations.role(spec, axis, may_be_batch=not only_mp_fits)
        if role is None or role in ("ep", "cp"):
            continue
        if role == "pp" or role in needs or (role == "dp" and not has_batch):
            raise StrategyError(
                f"{place}: the shard spec {spec.names} cannot be honoured, as only the batch is split over dp, and "
                f"one other axis over mp; write None for {name!r}, or Replicate(), and divide weights over dp with "
                "sharding: {enable: true, stage: 3}, or dist.ShardingStage3"
            )
        needs[role] = mesh.dp if role == "dp" and is_dp_the_rest else size
        found = axis if role == "mp" else found
    _check_fit(place, spec.ranks, needs, spec.sizes, mesh)
    return found


def _check_fit(
    place: str, ranks: Sequence[int], needs: Mapping[str, int], sizes: Mapping[str, int], mesh: Mesh
) -> None:
    """The ranks must make up whole pipeline stages, and the axes in `needs` must have those sizes."""
    are_stages = max(ranks) < mesh.size and len(ranks) % (mesh.size // mesh.pp) == 0
    if are_stages and all(getattr(mesh, axis) == size for axis, size in needs.items()):
        return
    stage = max(len(ranks) // sizes.get("pp", 1) // mesh.cp, 1)
    known = {axis: size for axis, size in sizes.items() if axis in _AXES} | dict(needs)
    mp = known.get("mp") or (stage // known["dp"] if "dp" in known else 1 if stage % mesh.mp else mesh.mp)
    pp = -(-max(max(ranks) + 1, mesh.size) // (stage * mesh.cp))
    raise StrategyError(
        f"{place}: the annotation on the ranks {list(ranks)} does not fit the strategy's mesh {mesh}; write "
        f"mesh: {{dp: {stage // mp}, mp: {mp}, pp: {pp}}} and start {stage * pp * mesh.cp} ranks, or change the "
        "annotation"
    )
