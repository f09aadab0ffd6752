"""Paddle 3's distributed interface. A script for `paddle.distributed` moves over by importing this instead.

Names that are not listed here are Paddle's own: placements and plans, collectives, `fleet` and all the rest.
"""

from typing import Any

from paddle import distributed as _stock

from autostrategy.annotations.mesh import ProcessMesh
from autostrategy.annotations.shard import shard_op
from autostrategy.semi_auto.checkpoints import load_state_dict, save_state_dict
from autostrategy.semi_auto.dataloader import shard_dataloader
from autostrategy.semi_auto.dist_model import DistModel, to_static
from autostrategy.semi_auto.optimizer import ShardingStage1, ShardingStage2, ShardingStage3, shard_optimizer
from autostrategy.semi_auto.parallelize import parallelize
from autostrategy.semi_auto.placements import dtensor_from_fn, reshard, shard_layer, shard_tensor, unshard_dtensor
from autostrategy.semi_auto.ranks import barrier, get_rank, get_world_size
from autostrategy.semi_auto.strategy import Strategy
from autostrategy.utils import blas

__all__ = [
    "DistModel",
    "ProcessMesh",
    "ShardingStage1",
    "ShardingStage2",
    "ShardingStage3",
    "Strategy",
    "barrier",
    "dtensor_from_fn",
    "get_rank",
    "get_world_size",
    "load_state_dict",
    "parallelize",
    "reshard",
    "save_state_dict",
    "shard_dataloader",
    "shard_layer",
    "shard_op",
    "shard_optimizer",
    "shard_tensor",
    "to_static",
    "unshard_dtensor",
]

blas.tune()


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_stock, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}, and neither has paddle.distributed")
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_stock.__all__})
