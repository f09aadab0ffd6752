"""From the offload settings to where each slot waits."""

from dataclasses import replace
from typing import Any

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh
from autostrategy.graph.storage import TILE, Offload

from .transfers import with_transfers

_HOST_SHARE = 1 / 16  # of the weights at most, whatever max_in_cpu allows: whoever swaps is short of memory
_FEWEST_TILES = 8  # in a shard, so that reads and writes have updates to overlap with
_SMALLEST_TILE = 1 << 14
_MOST_BUFFERS = {"param": 2, "optimizer": 3}
_FILES_ONLY = ("nvme_path", "max_in_cpu", "fast_init")


@register_pass("offload")
class OffloadState(Pass):
    phase = "update"
    sections = ("offload",)
    requires = ("shards", "update")
    provides = ("offloads",)

    def enabled(self, mesh: Mesh) -> bool:
        return self.config.param.device != "none" or self.config.optimizer.device != "none"

    def apply(self, graph: Graph, context: Context) -> Graph:
        param, optimizer = self.config.param, self.config.optimizer
        params, state = (self._target(name, context) for name in ("param", "optimizer"))
        if not params and not state:
            return graph
        shards = [bucket.numel // graph.storage.degree(bucket) for bucket in graph.buckets] or [1]
        tile = min(TILE, max(max(shards) // _FEWEST_TILES, _SMALLEST_TILE))
        if params:
            tile = max(min(tile, param.buffer_size or tile), 1)
            kept = min(_HOST_SHARE, param.max_in_cpu / sum(shards)) if params.folder else 0
            params = replace(params, tile=tile, share=1 - kept, rest_on_host=context.device != "cpu")
        if state:
            read_ahead = optimizer.pipeline_read and optimizer.buffer_count > 1
            write_behind = optimizer.pipeline_write and optimizer.buffer_count > 1 + read_ahead
            state = replace(state, tile=tile, share=optimizer.ratio, sparse=optimizer.fast_init)
            state = replace(state, read_ahead=read_ahead, write_behind=write_behind)
            for field, works in (("pipeline_read", read_ahead), ("pipeline_write", write_behind)):
                if getattr(optimizer, field) and not works:
                    context.no_effect(f"offload.optimizer.{field}", "it needs a buffer of its own; raise buffer_count")
            if not (optimizer.pipeline_read or optimizer.pipeline_write) and optimizer.buffer_count in (2, 3):
                context.no_effect(
                    "offload.optimizer.buffer_count", "without pipeline_read and pipeline_write, one is in use"
                )
        placed = graph.with_storage(offload_params=params, offload_state=state)
        return with_transfers(context.rewriter(placed), param.buffer_size if param.buffer_count > 1 else 0)

    def _target(self, name: str, context: Context) -> Offload | None:
        config = getattr(self.config, name)
        if config.device == "none":
            return None
        if config.device == "cpu" and context.device == "cpu":
            context.no_effect(
                f"offload.{name}.device", "on a CPU the state is in host memory already; nvme saves memory here"
            )
            return None
        if getattr(config, "ratio", 1) == 0:
            context.no_effect(f"offload.{name}.device", "ratio is 0")
            return None
        if config.pin_memory and context.device == "cpu":
            context.no_effect(f"offload.{name}.pin_memory", "there is no GPU to copy to")
        if _is_set(config, "buffer_count") and config.buffer_count > _MOST_BUFFERS[name]:
            context.no_effect(f"offload.{name}.buffer_count", f"at most {_MOST_BUFFERS[name]} buffers are ever in use")
        if config.device == "nvme":
            return Offload(config.nvme_path, context.where(f"offload.{name}.nvme_path"), pinned=config.pin_memory)
        for field in _FILES_ONLY:
            if _is_set(config, field):
                context.no_effect(f"offload.{name}.{field}", "it applies to nvme, and the device is cpu")
        return Offload(pinned=config.pin_memory)


def _is_set(config: Any, field: str) -> bool:
    return getattr(config, field, None) != getattr(type(config)(), field, None)
