"""`shard_optimizer` and its stages, which become the strategy's `sharding` section."""

from typing import Any

import paddle

from autostrategy.annotations import eager_loops
from autostrategy.annotations.mesh import ProcessMesh, get_mesh
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.engine.annotated import SHARDING, ShardingRequest
from autostrategy.errors import ModelError
from autostrategy.semi_auto.placements import annotation_of, as_mesh, data_dim, mark_data, spec_on
from autostrategy.semi_auto.ranks import get_world_size, note
from autostrategy.strategy import ShardingConfig


class ShardingStage:
    stage: int

    def __init__(self, sharding_mesh_dim: int | str, mesh: Any = None) -> None:
        name = type(self).__name__
        if not isinstance(sharding_mesh_dim, int | str):
            raise ModelError(f'dist.{name} takes a dimension of the mesh first, as in dist.{name}("dp", mesh)')
        self.sharding_mesh_dim, self.mesh = sharding_mesh_dim, None if mesh is None else as_mesh(mesh, name)


class ShardingStage1(ShardingStage):
    """Shards the optimizer's state over a dimension of the mesh."""

    stage = 1


class ShardingStage2(ShardingStage):
    """Shards the gradients too."""

    stage = 2


class ShardingStage3(ShardingStage):
    """Shards the parameters too."""

    stage = 3


STAGES = {kind.stage: kind for kind in (ShardingStage1, ShardingStage2, ShardingStage3)}


def global_mesh() -> Any:
    """What Paddle's `set_mesh`, or else `auto.set_mesh`, last set."""
    return paddle.distributed.get_mesh() or get_mesh()


def shard_optimizer(optimizer: Any, shard_fn: ShardingStage | None = None, gradient_accumulation_steps: int = 1) -> Any:
    """Returns `optimizer` itself. Its state lies as the weights do, and with a stage is sharded over dp as well."""
    if optimizer is None:
        raise ModelError("dist.shard_optimizer needs an optimizer; pass one from paddle.optimizer")
    parameters = parameters_of(optimizer)
    refuse_sharded(shard_fn, "the shard_fn of dist.shard_optimizer")
    if not isinstance(shard_fn, ShardingStage | None):
        raise ModelError(
            f"dist.shard_optimizer was given a {type(shard_fn).__name__} as its shard_fn; pass dist.ShardingStage1, "
            "2 or 3, or None"
        )
    if gradient_accumulation_steps != 1:
        note(
            "dist.shard_optimizer: gradient_accumulation_steps has no effect: each call of a DistModel is one update; "
            "pass it the whole batch, and set gradient_merge in the strategy"
        )
    request, specs = None, []
    if shard_fn is not None and (mesh := _mesh_of(shard_fn, parameters)) is not None:
        name = data_dim(mesh, shard_fn.sharding_mesh_dim, type(shard_fn).__name__)
        request, specs = ShardingRequest(shard_fn.stage, mesh.get_dim_size(name)), [spec_on(mesh, [name])]
    elif shard_fn is not None:  # over all dp ranks, at whose number a degree is capped
        request = ShardingRequest(shard_fn.stage, max(get_world_size(), ShardingConfig().degree))
    setattr(optimizer, SHARDING, request)
    mark_data(parameters, "optimizer", specs)
    eager_loops.watch_parameters(parameters)
    return optimizer


def _mesh_of(stage: ShardingStage, parameters: list[Any]) -> ProcessMesh | None:
    if stage.mesh is not None:
        return stage.mesh
    if spec := next(filter(None, map(annotation_of, parameters)), None):
        return ProcessMesh(None, list(spec.sizes), list(spec.sizes.values()), spec.ranks)
    return None if global_mesh() is None else as_mesh(global_mesh(), type(stage).__name__)
