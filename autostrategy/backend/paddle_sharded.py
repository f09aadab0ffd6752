"""Refusing the objects that Paddle's own semi-automatic interface has spread over the ranks already."""

from typing import Any

import paddle
from paddle.distributed.auto_parallel import api

from autostrategy.errors import ModelError

_MAKERS = {
    api._ShardOptimizer: "shard_optimizer",
    api._ShardingStageBase: "ShardingStage1 to 3",
    api.ShardDataloader: "shard_dataloader",
    api.DistModel: "to_static",
}


def refuse_sharded(item: Any, place: str) -> None:
    if isinstance(item, paddle.Tensor):
        maker = "shard_tensor, shard_layer, shard_dataloader or parallelize" if item.is_dist() else None
    else:
        maker = next((name for kind, name in _MAKERS.items() if isinstance(item, kind)), None)
    if maker:
        raise ModelError(
            f"{place} comes from paddle.distributed's own {maker}, whose results only Paddle can run; write "
            "`from autostrategy import dist` in place of `import paddle.distributed as dist`, also where it is made"
        )
