"""Completing a strategy with what the model's annotations and `dist.shard_optimizer` ask for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from autostrategy.annotations.roles import Annotations
from autostrategy.backend.capture.marks import eager_marks
from autostrategy.backend.capture.model import Model
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.strategy import Strategy
from autostrategy.strategy.tree import nested

SHARDING = "autostrategy_sharding"  # the attribute of an optimizer that holds its ShardingRequest


class ShardingRequest(NamedTuple):
    stage: int
    degree: int


class MeshChange(Exception):
    """The first trace has annotations that ask for another mesh than it was being compiled for."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy


def with_sharding(strategy: Strategy, optimizer: Any, note: Callable[[str], None]) -> Strategy:
    request: ShardingRequest | None = getattr(optimizer, SHARDING, None)
    if request is None:
        return strategy
    asked = {"sharding.enable": True, "sharding.stage": request.stage, "sharding.degree": request.degree}
    assigned = strategy.assigned()
    for field, value in asked.items():
        if assigned.get(field, value) != value:
            note(
                f"{strategy.where(field)} is {str(assigned[field]).lower()}, which goes before the optimizer's "
                f"ShardingStage{request.stage} over {request.degree} ranks"
            )
    if assigned.get("sharding.enable") is False:
        return strategy
    return _with(strategy, {field: value for field, value in asked.items() if field not in assigned})


class AnnotatedMesh:
    """The weights' annotations are known at once, and those in forward with the first trace."""

    def __init__(self, given: Strategy, model: Model) -> None:
        self._model, self._where = model, given.where
        self._set = {field: size for field, size in given.assigned().items() if size is not None}
        if given.pipeline.pp_degree > 1:
            self._set.setdefault("mesh.pp", given.pipeline.pp_degree)

    def _annotations(self, graph: Graph | None) -> Annotations:
        return Annotations((eager_marks(weight.param) for weight in self._model.weights.values()), graph)

    def completed(self, strategy: Strategy, graph: Graph | None = None) -> Strategy:
        """`strategy` itself if the annotations add nothing to it."""
        annotations = self._annotations(graph)
        sizes = {f"mesh.{axis}": size for axis, size in annotations.sizes().items()}
        fields: dict[str, Any] = {field: size for field, size in sizes.items() if size > 1 and field != "mesh.dp"}
        # Sizes that the strategy sets otherwise stay, and the passes say which annotation does not fit them.
        if any(self._set.get(field, sizes[field]) != sizes[field] for field in ("mesh.dp", "mesh.mp", "mesh.pp")):
            fields = {field: size for field, size in fields.items() if field in ("mesh.ep", "mesh.cp")}
        if annotations.is_sequence_parallel and "mesh.sp" not in self._set:
            fields["mesh.sp"] = True
        for field, size in fields.items():
            if self._set.get(field, size) != size:
                raise StrategyError(
                    f"{self._where(field)}: is {self._set[field]}, but the annotations' mesh has {size} ranks along "
                    "that dimension; remove the field, or change the annotations"
                )
        now = strategy.assigned()
        return _with(strategy, {field: size for field, size in fields.items() if now.get(field) != size})

    def check_ranks(self, world_size: int, graph: Graph | None = None) -> None:
        """Annotations in forward may name the ranks that the weights' leave, so only with a graph are too few known."""
        if self._set.keys() & {"mesh.dp", "mesh.mp", "mesh.pp"} or not (named := self._annotations(graph).world_size):
            return
        if named > world_size or (graph is not None and named < world_size):
            raise StrategyError(
                f"the annotations' meshes go up to rank {named - 1}, but the job has {world_size} "
                f"rank{'s' * (world_size > 1)}; start {named} (--nproc_per_node, or a command's --nproc or "
                "--world-size), or change the meshes"
            )

    def check_trace(self, strategy: Strategy, world_size: int, graph: Graph) -> None:
        self.check_ranks(world_size, graph)
        if (wanted := self.completed(strategy, graph)) is not strategy:
            raise MeshChange(wanted)


def _with(strategy: Strategy, fields: dict[str, Any]) -> Strategy:
    if fields:
        strategy = Strategy(strategy)
        strategy.from_dict(nested(fields))
    return strategy
