"""Mappings and reasons that several formats share."""

import json
from collections.abc import Mapping

from autostrategy.strategy.convert.conversion import Conversion, Degree
from autostrategy.strategy.tree import Node, from_python

# sharding.degree is capped at dp x cp, so this shards over every data-parallel rank.
ALL_RANKS = 65536

IN_SCRIPT = "the model, the data and the training loop are the script's"
ALWAYS_FLAT = "weights and gradients always lie in flat buffers"
ANY_LAYOUT = "a checkpoint loads under any layout, and state_dict() gives whole weights"
KERNELS = "kernels are chosen by fused_passes; enable it with an empty list for all that apply"
NO_MP = "there is one tensor-parallel rank"
NO_PP = "there is one pipeline stage"
WHOLE_BLOCKS = "whole blocks are recomputed; for less, name the attention layers in recompute.checkpoints"


def degree(config: Conversion, key: str, field: str) -> int:
    """Map a parallel degree, where 1, 0 and -1 all mean none."""
    size = max(config.read(key, Degree, 1), 1)
    if size > 1:
        config.put(field, size, key)
    return size


def copy_if(config: Conversion, applies: bool, table: Mapping[str, str], otherwise: str, within: str = "") -> None:
    if applies:
        config.copy(table, within)
    else:
        config.skip({" ".join(table): otherwise}, within)


def accumulate(config: Conversion, steps: int, key: str) -> None:
    """Split each rank's share of the batch into `steps`. Call it once mesh.pp is mapped."""
    if config.got("mesh.pp"):
        config.put("pipeline.enable", True, key)
        config.put("pipeline.accumulate_steps", steps, key)
    elif steps > 1:
        config.put("gradient_merge.enable", True, key)
        config.put("gradient_merge.k_steps", steps, key)


def accumulate_by_size(config: Conversion, total: int, micro: int, key: str) -> str:
    """The same where the number of pieces depends on the number of ranks. Returns the arithmetic."""
    if micro == 1:  # which pipeline.micro_batch_size reads as unset
        accumulate(config, total, key)
        return f"{total} = 1 x accumulation x dp, and a rank runs only pieces with a sample; pass batch_size={total}"
    config.put("pipeline.enable", True, key)
    config.put("pipeline.micro_batch_size", micro, key)
    return (
        f"{total} = {micro} x accumulation x dp, so pipeline.micro_batch_size sets the accumulation "
        f"to {total // micro} / dp; pass batch_size={total}"
    )


def say_batch(config: Conversion, keys: str, arithmetic: str) -> None:
    config.say(keys, f"a batch here is the global one, micro-batch x accumulation x dp: {arithmetic}")


def per_rank_batch(micro: int | None, steps: int, dp: int | None) -> str:
    product = f"{micro or 'micro-batch'} x {steps} x {dp or 'dp'}"
    return f"pass batch_size={micro * steps * dp} ({product})" if micro and dp else f"pass batch_size = {product}"


def fusions(config: Conversion, table: Mapping[str, str]) -> None:
    """`table` maps switches to the names of fusions."""
    if chosen := [key for key in table if config.read(key, bool)]:
        config.put("fused_passes.enable", True, chosen[0])
        config.put("fused_passes.fused_passes_list", list(dict.fromkeys(table[key] for key in chosen)), chosen[0])


def is_float32(config: Conversion, level: str) -> bool:
    """Whether the key `level` says O0, which undoes the switch of mixed precision."""
    node = config.peek(level)
    if not node or str(node.value).strip().lower() != "o0":
        return False
    config.say(level, "O0 is float32, so amp stays off")
    return True


def grad_scaler(config: Conversion, key: str, scale: float, dynamic: bool) -> None:
    """Loss scaling as a GradScaler of Paddle's or PyTorch's does it, whose defaults are not the amp section's."""
    rules = {"incr_every_n_steps": 2000, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    for name, value in {
        "init_loss_scaling": scale,
        **(rules if dynamic else {"use_dynamic_loss_scaling": False}),
    }.items():
        config.put(f"amp.{name}", value, key)


def granularity(config: Conversion, key: str) -> None:
    if config.read(key, str, "full") not in ("full", ""):
        config.say(key, WHOLE_BLOCKS)


def interleave(config: Conversion, key: str) -> None:
    """Several chunks on a stage need a schedule that interleaves them."""
    mode = config.got("pipeline.schedule_mode")
    if mode not in ("VPP", "ZBVPP"):
        config.put("pipeline.schedule_mode", "VPP", key)
        if mode:
            config.say(key, f"{mode} runs one chunk on each stage, so the schedule becomes VPP")


def refined_ops(config: Conversion, key: str) -> None:
    """Patterns of ops whose results recompute keeps, as a list or as JSON text."""
    node = config.take(key)
    if node and isinstance(node.value, str):
        try:
            node = from_python(json.loads(node.value or "[]"), node.place)
        except (ValueError, RecursionError):
            config.refuse(key, "expected a list of patterns, or one written as JSON text")
            return
    if node and isinstance(node.value, list):
        keeping = [item for item in node.value if not isinstance(item.value, dict) or item.plain().get("num") != 0]
        if len(keeping) < len(node.value):
            config.say(key, "patterns with num: 0 keep nothing, and are left out")
        node = Node(keeping, node.place)
    if node and node.value:
        config.put("recompute.refined_ops_patterns", node, key)
