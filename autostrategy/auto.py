"""The public interface. A script for `paddle.distributed.fleet.auto` moves over by importing this instead."""

import importlib
from typing import TYPE_CHECKING, Any

from autostrategy.errors import CheckpointError, ModelError, StrategyError
from autostrategy.strategy import Strategy
from autostrategy.utils import blas

if TYPE_CHECKING:
    from autostrategy.annotations.experts import experts
    from autostrategy.annotations.fetch import fetch
    from autostrategy.annotations.mesh import ProcessMesh, create_mesh, get_mesh, set_mesh
    from autostrategy.annotations.regions import amp_guard, exclude_ops_in_recompute, recompute
    from autostrategy.annotations.seed import parallel_manual_seed
    from autostrategy.annotations.shard import shard_op, shard_tensor
    from autostrategy.compiler.pass_manager import Pass, PassManager, new_pass, register_pass
    from autostrategy.engine.engine import Engine
    from autostrategy.engine.static import parallelize

__all__ = [
    "CheckpointError",
    "Engine",
    "ModelError",
    "Pass",
    "PassManager",
    "ProcessMesh",
    "Strategy",
    "StrategyError",
    "amp_guard",
    "create_mesh",
    "exclude_ops_in_recompute",
    "experts",
    "fetch",
    "get_mesh",
    "new_pass",
    "parallel_manual_seed",
    "parallelize",
    "recompute",
    "register_pass",
    "set_mesh",
    "shard_op",
    "shard_tensor",
]

# Imported on first use, so that a Strategy needs no Paddle.
_LAZY = {
    "annotations.experts": ("experts",),
    "annotations.fetch": ("fetch",),
    "annotations.regions": ("amp_guard", "exclude_ops_in_recompute", "recompute"),
    "annotations.mesh": ("ProcessMesh", "create_mesh", "get_mesh", "set_mesh"),
    "annotations.shard": ("shard_op", "shard_tensor"),
    "annotations.seed": ("parallel_manual_seed",),
    "compiler.pass_manager": ("Pass", "PassManager", "new_pass", "register_pass"),
    "engine.engine": ("Engine",),
    "engine.static": ("parallelize",),
}

blas.tune()


def __getattr__(name: str) -> Any:
    module = next((module for module, names in _LAZY.items() if name in names), None)
    if module is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = getattr(importlib.import_module(f"autostrategy.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise ModuleNotFoundError(
            f"auto.{name} needs PaddlePaddle; install autostrategy with its cpu or its gpu extra",
            name="paddle",
        ) from None
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
