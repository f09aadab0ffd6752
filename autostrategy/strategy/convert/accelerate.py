"""The YAML that `accelerate config` writes."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from autostrategy.errors import StrategyError
from autostrategy.strategy import formats, sources
from autostrategy.strategy.convert import code, common, deepspeed, degrees, inheritance, script, zero
from autostrategy.strategy.convert.conversion import Conversion, Count, Degree, is_auto
from autostrategy.strategy.tree import Node, nearest
from autostrategy.strategy.values import show

_DEEPSPEED, _FSDP, _MEGATRON = "deepspeed_config", "fsdp_config", "megatron_lm_config"
_BLOCKS = {"DEEPSPEED": _DEEPSPEED, "FSDP": _FSDP, "MEGATRON_LM": _MEGATRON}
_DTYPES = {"no": None, "fp16": "float16", "bf16": "bfloat16", "fp8": "bfloat16"}
_Device = Literal["none", "cpu", "nvme"]
# Each key of deepspeed_config: DeepSpeed's key for it, its type and Accelerate's default.
_PLUGIN: dict[str, tuple[str, Any, Any]] = {
    "zero_stage": ("zero_optimization.stage", Annotated[int, Field(ge=0, le=3)], 2),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", Count, None),
    "gradient_clipping": ("gradient_clipping", float | None, None),
    "offload_optimizer_device": ("zero_optimization.offload_optimizer.device", _Device, None),
    "offload_optimizer_nvme_path": ("zero_optimization.offload_optimizer.nvme_path", str | None, None),
    "offload_param_device": ("zero_optimization.offload_param.device", _Device, None),
    "offload_param_nvme_path": ("zero_optimization.offload_param.nvme_path", str | None, None),
}
# In PyTorch's order, as older files give the number.
_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}
_SEQUENCE_OPTIONS = (
    "cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable sp_attn_implementation"
)
_LAUNCHER = "paddle.distributed.launch starts and places the ranks"
_UNMAPPED = {
    "compute_environment machine_rank main_process_ip main_process_port main_training_function rdzv_backend "
    "same_network gpu_ids use_cpu enable_cpu_affinity mpirun_config debug": _LAUNCHER,
    "dynamo_config dynamo_backend": "the model is always compiled; see fused_passes for fusion",
    "fp8_config": "there is no 8-bit training",
}


def convert(config: Conversion) -> None:
    kind = _distributed_type(config)
    dtype = _precision(config)
    if kind == "DEEPSPEED":
        _deepspeed(config, dtype)
    elif dtype:
        # FSDP and Megatron-LM compute with low-precision copies of the weights; plain Accelerate uses autocast.
        deepspeed.mixed_precision(config, "mixed_precision", dtype, "o2" if kind in _BLOCKS else "o1")
        if dtype == "float16":
            common.grad_scaler(config, "mixed_precision", 65536.0, dynamic=True)
    if kind == "FSDP":
        _fsdp(config)
    if kind == "MEGATRON_LM":
        _megatron(config)
    _mesh(config, kind)
    _launch(config)
    config.skip({block: f"distributed_type is not {name}" for name, block in _BLOCKS.items() if name != kind})
    config.skip(_UNMAPPED)
    config.finish("it concerns Accelerate or PyTorch")


def _word(config: Conversion, key: str, choices: list[str], default: str) -> str:
    """One of `choices`, where other YAML readers have made false of "no"."""
    value = config.read(key, Any, default)
    word = "no" if value is False else str(value).strip()
    found = next((choice for choice in choices if choice.lower() == word.lower()), None)
    if found is None:
        near = "".join(f'; did you mean "{choice}"?' for choice in nearest(word, choices))
        config.refuse(key, f"expected one of {', '.join(choices)}, got {show(value)}{near}")
    return found or default


def _distributed_type(config: Conversion) -> str:
    implied = next((name for name, block in _BLOCKS.items() if code.given(config, block)), "NO")
    written = str(code.given(config, "distributed_type", "")).upper()
    plain = written if written.startswith("MULTI_") else "MULTI_GPU"  # there is one for each kind of device
    return _word(config, "distributed_type", ["NO", plain, "XLA", "TPU", "MPS", *_BLOCKS], implied)


def _precision(config: Conversion) -> str | None:
    name = _word(config, "mixed_precision", list(_DTYPES), "fp16" if config.read("fp16", bool) else "no")
    if name == "fp8":
        config.say("mixed_precision", "there is no 8-bit training, so amp is in bfloat16")
    return _DTYPES[name]


def _deepspeed(config: Conversion, dtype: str | None) -> None:
    """Make the config that Accelerate hands to DeepSpeed, and convert that."""
    key = f"{_DEEPSPEED}.deepspeed_config_file"
    name = config.read(key, str | None)
    tree = _deepspeed_file(config, key, name) if name else Node({}, config.place(_DEEPSPEED))
    if tree is None:
        return
    theirs = config.include(formats.DEEPSPEED, tree)
    for own, (target, hint, default) in _PLUGIN.items():
        own = f"{_DEEPSPEED}.{own}"
        value = config.read(own, hint, default)
        if name and not is_auto(theirs.peek(target)):
            if config.peek(own):
                config.say(own, f'not converted: {name} does not leave it to Accelerate with "auto"')
        elif value is not None:
            _set(tree, target, Node(value, config.place(own)))
    for block, enabled in {"fp16": dtype == "float16", "bf16": dtype == "bfloat16"}.items():
        if is_auto(theirs.peek(f"{block}.enabled")) or (enabled and not theirs.peek(block)):
            _set(tree, f"{block}.enabled", Node(enabled, config.place("mixed_precision")))
    deepspeed.convert(theirs)
    if dtype and config.got("amp.dtype") != dtype:
        config.say("mixed_precision", f"not converted: {name} sets the precision")
    config.skip(
        {
            "zero3_init_flag": "build the model under paddle.LazyGuard() to keep its weights sharded from the start",
            "zero3_save_16bit_model": common.ANY_LAYOUT,
            "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter": (
                _LAUNCHER
            ),
        },
        _DEEPSPEED,
    )


def _deepspeed_file(config: Conversion, key: str, name: str) -> Node | None:
    """Accelerate reads the path from the working directory. A pair of files is often moved together, though."""
    beside = Path(config.place(key).source).parent
    try:
        path = sources.first_file([Path(name), beside / name])
        if path is None:
            raise StrategyError(f"{name}: no such file here or beside this config; correct the path")
        tree = sources.read(path, config.problems)
        if not isinstance(tree.value, dict):
            raise StrategyError(f"{path}: expected a DeepSpeed config")
    except StrategyError as error:
        config.refuse(key, str(error))
        return None
    return inheritance.joined(formats.DEEPSPEED, [tree], config.problems, config.preface)


def _set(tree: Node, key: str, node: Node) -> None:
    *blocks, name = key.split(".")
    for block in blocks:
        tree = tree.value.setdefault(block, Node({}, node.place))
    tree.value[name] = node


def _fsdp(config: Conversion) -> None:
    def spelt(name: str) -> str:
        return config.first(f"{_FSDP}.fsdp_{name}", f"{_FSDP}.{name}")

    second = config.read(spelt("version"), int, 1) == 2
    key = spelt("reshard_after_forward")
    if second:
        strategy = "FULL_SHARD" if config.read(key, bool, True) else "SHARD_GRAD_OP"
        config.skip({spelt("sharding_strategy"): "FSDP2 reads reshard_after_forward"})
    else:
        if config.peek(spelt("sharding_strategy")) or isinstance(code.given(config, key), bool):
            config.say(key, "not converted: FSDP1 reads sharding_strategy")
            key = spelt("sharding_strategy")
        numbered = {str(number): name for number, name in enumerate(_STAGES, 1)}
        strategy = _word(config, key, [*_STAGES, *numbered], "FULL_SHARD")
        strategy = numbered.get(strategy, strategy)
    stage, offload = _STAGES[strategy], spelt("offload_params")
    if stage:
        zero.shard(config, stage, key)
        config.put("sharding.enable_overlap", True, key)
    if strategy.startswith("HYBRID"):
        if ranks := _ranks_per_host(config):
            config.put("sharding.degree", ranks, key)
        else:
            config.say(key, "state is sharded over all ranks; set sharding.degree to the ranks of one host")
    if config.read(offload, bool):
        for kind in {3: ("optimizer", "param"), 2: ("optimizer",), 0: ()}[stage]:
            config.put(f"offload.{kind}.device", "cpu", offload)
        if stage < 3:
            config.say(offload, "only sharded state is offloaded, so the weights stay on the device")
    recompute = spelt("activation_checkpointing")
    config.put("recompute.enable", config.read(recompute, bool, False), recompute)
    config.skip({spelt("state_dict_type"): common.ANY_LAYOUT})
    config.skip_rest(_FSDP, "buckets are sized from the model, and gathered ahead of their use")


def _megatron(config: Conversion) -> None:
    def key(name: str) -> str:
        return f"{_MEGATRON}.megatron_lm_{name}"

    split = common.degree(config, key("tp_degree"), "mesh.mp") > 1
    common.copy_if(config, split, {key("sequence_parallelism"): "mesh.sp"}, common.NO_MP)
    common.degree(config, key("pp_degree"), "mesh.pp")
    common.accumulate(config, config.read(key("num_micro_batches"), Count, 1), key("num_micro_batches"))
    if config.read(key("use_distributed_optimizer"), bool):
        zero.shard(config, 1, key("use_distributed_optimizer"))
    if config.read(key("recompute_activations"), bool):
        config.put("recompute.enable", True, key("recompute_activations"))
        config.say(key("recompute_activations"), common.WHOLE_BLOCKS)
    script.clipping(config, key("gradient_clipping"))
    degrees.context(config, key("context_parallel_size"))
    replica = math.prod(config.got(f"mesh.{axis}", 1) for axis in ("mp", "cp", "pp"))
    dp = max(config.read("num_processes", Degree, 0), 0) // replica
    degrees.experts(config, key("expert_model_parallel_size"), dp or None)
    config.skip({key("expert_tensor_parallel_size"): degrees.EXPERT_TP})


def _mesh(config: Conversion, kind: str) -> None:
    def key(name: str) -> str:
        return f"parallelism_config.parallelism_config_{name}"

    common.degree(config, config.first(key("tp_size"), "tp_config.tp_size"), "mesh.mp")
    degrees.context(config, degrees.one_of(config, key("cp_size"), key("sp_size")))
    copies, shards = (degrees.size(config, key(f"dp_{name}_size")) for name in ("replicate", "shard"))
    if copies * shards > 1:
        config.put("mesh.dp", copies * shards, key("dp_shard_size"))
    if kind == "FSDP" and config.got("sharding.enable") and copies * shards > 1:
        config.put("sharding.degree", shards * config.got("mesh.cp", 1), key("dp_shard_size"))
    elif shards > 1:
        config.say(key("dp_shard_size"), "these ranks are data-parallel, as only FSDP shards over them")
    config.skip({" ".join(map(key, _SEQUENCE_OPTIONS.split())): "mesh.cp arranges attention and its traffic by itself"})


def _ranks_per_host(config: Conversion) -> int:
    """0 where the file does not say."""
    return max(config.read("num_processes", Degree, 0), 0) // max(config.read("num_machines", Degree, 1), 1)


def _launch(config: Conversion) -> None:
    hosts = config.read("num_machines", Degree, 1)
    flags = f"--nnodes {hosts} " * (hosts > 1) + f"--nproc_per_node {_ranks_per_host(config) or 'N'}"
    config.say(
        "num_processes num_machines", f"the launcher sets the ranks: python -m paddle.distributed.launch {flags}"
    )
