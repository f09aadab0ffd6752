"""Telling other tools' configs from our own files, without importing the converters."""

from collections.abc import Iterator, Mapping
from typing import Any

from autostrategy.strategy.tree import Node, nearest

DEEPSPEED, NEOX, FLEETX, PADDLENLP = "DeepSpeed", "gpt-neox", "PaddleFleetX", "PaddleNLP"
PADDLECLAS, PADDLEOCR, DETECTION, ACCELERATE = "PaddleClas", "PaddleOCR", "PaddleDetection", "Accelerate"

TAGGED = (PADDLECLAS, PADDLEOCR, DETECTION)  # their YAML may name classes with tags
DETECTION_BASE = "_BASE_"

# Top-level keys that give a format away. The first match wins, as gpt-neox holds DeepSpeed's keys too.
_MARKERS = {
    DETECTION: f"{DETECTION_BASE} OptimizerBuilder LearningRate TrainReader TrainDataset snapshot_epoch "
    "pretrain_weights use_fused_allreduce_gradients",
    PADDLEOCR: "Architecture",
    PADDLECLAS: "Arch",
    FLEETX: "Global Engine Distributed Model Optimizer FusedPasses",
    ACCELERATE: "distributed_type compute_environment",
    NEOX: "pipe_parallel_size model_parallel_size checkpoint_activations train_iters checkpoint_num_layers "
    "lr_decay_style",
    DEEPSPEED: "zero_optimization train_batch_size train_micro_batch_size_per_gpu gradient_clipping steps_per_print "
    "wall_clock_breakdown zero_allow_untested_optimizer torch_autocast quantize_training autotuning",
    PADDLENLP: "model_name_or_path per_device_train_batch_size tensor_parallel_degree pipeline_parallel_degree "
    "sharding_parallel_degree fp16_opt_level enable_auto_parallel max_grad_norm do_train sharding_parallel_size "
    "compute_type tensor_model_parallel_size pipeline_model_parallel_size",
}
# Blocks that only group a config's keys, which mean the same at the top level.
_WRAPPERS = {
    "trainer_args": PADDLENLP,
    "training_args": PADDLENLP,
    "model_args": None,
    "data_args": None,
    "PreTraining": FLEETX,
    "deepspeed_extra_args": NEOX,
}
# The same, in a file that is no known tool's but for this block.
_DEEPSPEED_WRAPPERS = ("deepspeed", "ds_config")
# Accelerate's blocks. A Trainer's arguments may have them too.
_PLUGINS = {"deepspeed_config", "fsdp_config", "megatron_lm_config", "parallelism_config", "mixed_precision"}
# DeepSpeed blocks under everyday names, with a key that DeepSpeed puts in each.
_BLOCKS = {
    "fp16": "enabled",
    "bf16": "enabled",
    "bfloat16": "enabled",
    "optimizer": "type",
    "scheduler": "type",
    "tensor_parallel": "autotp_size",
    "expert_parallel": "autoep_size",
}
# Sections that a PaddleFleetX file may hold alone when its base has the rest.
_FLEETX_EXTRAS = {"Data", "Tuning", "Quantization", "Generation", "Compress", "Profiler", "Inference"}
# Our top-level names that some other format has as well.
_SHARED = {"seed", "timeout", "dataset", "use_cache", "activation_checkpointing", "compression_training"}
_SHARED_SECTIONS = {"amp", "pipeline", "sharding", "recompute", "profiler", "offload"}


def format_of(tree: Node, fields: Mapping[str, Any], inherited: str | None = None) -> str | None:
    """The format of `tree`, or None for ours, whose top-level `fields` are given.

    One key that only we have makes a file ours, so that a stray key in it is an error and not a note.
    """
    if not isinstance(tree.value, dict):
        return None
    outer = {_key(key): node.value for key, node in tree.value.items()}
    if outer.keys() <= fields.keys() or any(_is_ours(key, value, fields) for key, value in outer.items()):
        return None
    entries = {_key(key): node.value for key, node in unwrapped(tree)}
    found = _marked(entries) or [name for key, name in _WRAPPERS.items() if name and key in outer]
    if found in ([], [FLEETX]) and (vision := _vision(entries, inherited)):
        return vision
    # A Trainer's arguments may repeat DeepSpeed's keys, but have a switch or a word where the others have a block.
    if PADDLENLP in found and any(isinstance(entries.get(key), bool | str) for key in ("fp16", "bf16", "sharding")):
        return PADDLENLP
    if found:
        return found[0]
    if "output_dir" in entries and str(entries.get("sharding")).startswith("stage"):
        return PADDLENLP
    if any(isinstance(entries.get(block), dict) and key in entries[block] for block, key in _BLOCKS.items()):
        return DEEPSPEED
    if entries.keys() - _SHARED == {"gradient_accumulation_steps"}:
        return DEEPSPEED
    if not entries.keys().isdisjoint(_PLUGINS) and entries.keys().isdisjoint(fields):
        return ACCELERATE
    return FLEETX if inherited == FLEETX and entries.keys() <= _FLEETX_EXTRAS else None


def unwrapped(tree: Node) -> Iterator[tuple[str, Node]]:
    """The top-level entries of `tree`, with those of each block that only groups keys in its place."""
    wrappers = {*_WRAPPERS, *(() if _marked(tree.value) else _DEEPSPEED_WRAPPERS)}
    for key, node in tree.value.items():
        if _key(key) in wrappers and isinstance(node.value, dict):
            yield from node.value.items()
        else:
            yield key, node


def _key(written: str) -> str:
    return written.strip().replace("-", "_")


def _marked(entries: Mapping[str, Any]) -> list[str]:
    keys = set(map(_key, entries))
    return [name for name, markers in _MARKERS.items() if not keys.isdisjoint(markers.split())]


def _vision(entries: Mapping[str, Any], inherited: str | None) -> str | None:
    """The format of a part of a vision library's config that does not name the model."""

    def holds(block: str, keys: str) -> bool:
        return isinstance(entries.get(block), dict) and not entries[block].keys().isdisjoint(keys.split())

    if not entries.keys().isdisjoint(("Engine", "Distributed", "Model", "FusedPasses")):
        return None
    if inherited in (PADDLECLAS, PADDLEOCR) and all(key[:1].isupper() for key in entries):
        return inherited
    if holds("Global", "use_amp epoch_num"):
        return PADDLEOCR
    if (
        holds("AMP", "use_amp scale_loss use_pure_fp16")
        or holds("Global", "update_freq")
        or {"AMP", "Global"} <= entries.keys()
    ):
        return PADDLECLAS
    switched = isinstance(entries.get("amp"), bool) and not entries.keys().isdisjoint(("amp_level", "epoch"))
    return DETECTION if switched or isinstance(entries.get("architecture"), str) else None


def _is_ours(key: str, value: Any, fields: Mapping[str, Any]) -> bool:
    if key in _SHARED:
        return False
    if key in _SHARED_SECTIONS:
        # PaddleNLP's are scalars, and the keys in DeepSpeed's `amp` and `pipeline` are not ours.
        theirs = key in ("amp", "pipeline")
        return isinstance(value, dict) and not (theirs and value.keys().isdisjoint(fields[key].annotation.model_fields))
    if key in fields:
        return True
    # A misspelling of a section that only we have. PaddleFleetX's are capitalised.
    only_ours = fields.keys() - _SHARED - {"amp", "pipeline"}
    return isinstance(value, dict) and key.islower() and bool(nearest(key, only_ours, cutoff=0.85))


def stray(key: str) -> str | None:
    """What to say of an unknown top-level key that belongs to another format."""
    owners = {marker: name for name, markers in _MARKERS.items() for marker in markers.split()}
    owners |= dict.fromkeys([*_BLOCKS, "gradient_accumulation_steps"], DEEPSPEED)
    owners |= {key: name for key, name in _WRAPPERS.items() if name}
    if key in owners:
        return (
            f"unknown field; {owners[key]} has this key, but the file is read as a strategy. "
            f"Keep the {owners[key]} config in a file of its own and name that in _base_"
        )
    near = nearest(key, owners, cutoff=0.85)
    return f'unknown field; did you mean {owners[near[0]]}\'s "{near[0]}"?' if near else None
