"""DeepSpeed's JSON, with the spellings that it has retired."""

from typing import Annotated, Literal

from pydantic import Field

from autostrategy.strategy.compression import CompressionTrainingConfig
from autostrategy.strategy.convert import code, common, deepspeed_script, degrees, zero
from autostrategy.strategy.convert.conversion import Amount, Conversion, Count, Degree, is_auto
from autostrategy.strategy.execution import DType
from autostrategy.strategy.memory import ActivationCheckpointingConfig

_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_Power = Annotated[int, Field(ge=0, le=127)]

_TUNING = {"start_profile_step": "profile_start_step", "end_profile_step": "profile_end_step"}
_MOQ = {
    "quantize_verbose": "quantize_verbose",
    "quantizer_kernel": "quantizer_kernel",
    "quantize_groups": "quantize_groups",
    "quantize_type": "quantization_type",
    "quantize_algo.q_type": "quantization_type",
    "quantize_algo.rounding": "rounding",
    "quantize_schedule.schedule_offset": "schedule_offset",
}
_MOQ_PARAMS = {
    "quantize_bits.start_bits": ("start_bits", 16),
    "quantize_bits.target_bits": ("target_bits", 8),
    "quantize_schedule.quantize_period": ("quantization_period", 1000),
}
_TORCH = "it concerns PyTorch or DeepSpeed's own engine"
_UNMAPPED_IN_PRECISION = {
    "min_loss_scale max_loss_scale consecutive_hysteresis": "the amp section's loss scaling has no such setting",
    "auto_cast": "inputs are always cast where an op needs it",
    "fp16 type immediate_grad_update check_grad_overflow check_overflow bf16_optimizer_states": _TORCH,
}
_UNMAPPED = {
    "steps_per_print tensorboard wandb csv_monitor comet monitor_config log_level dump_state": (
        "logging is the script's; see fit's log_freq and callbacks"
    ),
    "wall_clock_breakdown memory_breakdown flops_profiler comms_logger comms_config timers": (
        "see dry-run and the profiler section for memory, traffic and times"
    ),
    "prescale_gradients gradient_predivide_factor": "each piece's loss is weighted, so gradients are only summed",
    "communication_data_type seq_parallel_communication_data_type seq_parallel_comm_data_type fp32_allreduce "
    "allreduce_always_fp32": "gradients travel in their own type; amp.use_master_grad makes that float32",
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather sparse_gradients graph_harvesting "
    "vocabulary_size disable_python_gc managed_gradient_accumulation": _TORCH,
    "compile": "the model is always compiled; see fused_passes for fusion",
    "aio": "swap files need no I/O tuning beyond the offload section",
    "checkpoint nebula datastates": common.ANY_LAYOUT,
    "dataloader_drop_last data_efficiency curriculum_learning sparse_attention progressive_layer_drop": (
        common.IN_SCRIPT
    ),
    "eigenvalue quantize_training.eigenvalue quantize_training.quantize_eigenvalue": (
        "bits drop on a fixed schedule, not by curvature"
    ),
    "elasticity": "the global batch is the same on any number of ranks",
    "hybrid_engine weight_quantization": "it concerns DeepSpeed's inference engine",
    "sequence_parallel": "DeepSpeed reads only sequence_parallel_size",
    "use_data_before_expert_parallelism": "the ranks have one order",
}


def convert(config: Conversion) -> None:
    common.degree(config, config.first("tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size"), "mesh.mp")
    overlap = {"tensor_parallel.tp_overlap_comm": "mp_optimization.allreduce_matmul_grad_overlapping"}
    common.copy_if(config, bool(config.got("mesh.mp")), overlap, common.NO_MP)
    config.skip_rest("tensor_parallel", "weights are split by reading the graph, or as auto.shard_tensor says")
    common.degree(config, "pipeline.stages", "mesh.pp")
    dp = convert_shared(config)
    degrees.context(config, "sequence_parallel_size")
    if config.switched_on("expert_parallel"):
        degrees.experts(config, "expert_parallel.autoep_size", dp)
        config.skip({"expert_parallel.expert_tensor_parallel_size": degrees.EXPERT_TP})
        config.skip_rest("expert_parallel", "experts are found in the graph, and their routing is the model's")
    deepspeed_script.optimizer(config, bool(code.given(config, "scheduler")), deepspeed_script.clipping(config))
    config.finish("not a key of DeepSpeed's that is known here", closed=True)


def convert_shared(config: Conversion, steps_key: str = _STEPS) -> int | None:
    """The keys that gpt-neox hands on to DeepSpeed. Returns the dp size, if they imply one."""
    dp = _batch(config, steps_key)
    zero.convert(config)
    _precision(config)
    _checkpointing(config)
    if config.read("pipeline.activation_checkpoint_interval", Degree, 0) > 0:
        config.put("recompute.enable", True, "pipeline.activation_checkpoint_interval")
    config.skip_rest("pipeline", "stages are cut from the graph; see the pipeline section")
    _mixture_of_quantization(config)
    _compression(config)
    _tuning(config, config.first("autotuning", "autotuning_config"))
    config.copy({"seed": "seed"})
    if config.read("gradient_allreduce_op", Literal["mean", "sum"]) == "sum":
        config.put("gradient_scale", False, "gradient_allreduce_op")
    deepspeed_script.schedule(config)
    config.skip(_UNMAPPED)
    return dp


def _batch(config: Conversion, steps_key: str) -> int | None:
    total, micro, steps = (config.read(key, Count) for key in (_TOTAL, _MICRO, steps_key))
    if dp := config.read("data_parallel_size", Count):
        config.put("mesh.dp", dp, "data_parallel_size")
    factors = {_MICRO: micro, steps_key: steps, "data_parallel_size": dp}
    known = (micro or 1) * (steps or 1) * (dp or 1)
    if total and (total % known or (all(factors.values()) and total != known)):
        product = " x ".join(f"{key} ({size})" for key, size in factors.items() if size)
        relation = "equal to" if all(factors.values()) else "a multiple of"
        config.refuse(_TOTAL, f"{total} is not {relation} {product}; correct one of them or remove {_TOTAL}")
        return None
    if total and micro and not steps and (dp or total == micro):
        steps = total // known
    if total and micro and not steps:
        arithmetic = common.accumulate_by_size(config, total, micro, _MICRO)
    else:
        common.accumulate(config, steps or 1, steps_key)
        if total and micro:
            arithmetic = f"{total} = {micro} x {steps} x {total // (micro * steps)}; pass batch_size={total}"
        elif total:
            arithmetic = f"{total} = micro-batch x {steps or 1} x dp; pass batch_size={total}"
        else:
            arithmetic = common.per_rank_batch(micro, steps or 1, dp)
    common.say_batch(
        config, " ".join(key for key in (_TOTAL, _MICRO, steps_key) if config.read(key, Count)), arithmetic
    )
    return total // (micro * steps) if total and micro and steps else dp


def _precision(config: Conversion) -> None:
    blocks = ("fp16", config.first("bf16", "bfloat16"), "amp", "torch_autocast")
    enabled = [block for block in blocks if config.switched_on(block)]
    if "torch_autocast" in enabled[1:]:
        config.say(enabled.pop(), f"not converted: {enabled[0]} sets the precision")
    if len(enabled) > 1:
        config.refuse(f"{enabled[1]}.enabled", f"{enabled[0]} is enabled too; enable only one of them")
    elif enabled == ["amp"]:
        level = config.read("amp.opt_level", Literal["o0", "o1", "o2", "o3"], "o1")
        if level != "o0":
            mixed_precision(config, "amp", "float16", level)
        config.skip_rest("amp", "it is an option of Apex; see the amp section")
    elif enabled == ["torch_autocast"]:
        mixed_precision(config, "torch_autocast", config.read("torch_autocast.dtype", DType, "float16"), "o1")
        config.skip_rest("torch_autocast", "amp.custom_white_list names ops, not PyTorch's classes")
    elif enabled:
        half_precision(config, enabled[0], "float16" if enabled == ["fp16"] else "bfloat16")
    if config.read("data_types.grad_accum_dtype", str) in ("fp32", "float32") and config.got("amp.enable"):
        config.put("amp.use_master_grad", True, "data_types.grad_accum_dtype")
    else:
        config.say("data_types.grad_accum_dtype", "not converted: gradients keep the type of their weights")
    config.skip_rest("data_types", "the amp section decides the types")


def mixed_precision(config: Conversion, key: str, dtype: str, level: str) -> None:
    for name, value in {"enable": True, "dtype": dtype, "level": level}.items():
        config.put(f"amp.{name}", value, key)


def half_precision(config: Conversion, block: str, dtype: str) -> None:
    """Low-precision weights with float32 masters, as DeepSpeed's fp16 and bf16 blocks mean."""
    dtype = config.read(f"{block}.type", DType, dtype)
    no_masters = [config.read(f"{block}.{kind}_master_weights_and_grads", bool) for kind in ("fp16", "bf16")]
    mixed_precision(config, block, dtype, "o3" if any(no_masters) else "o2")
    dynamic = "initial_scale_power loss_scale_window hysteresis"
    if dtype == "bfloat16":
        config.skip({f"loss_scale {dynamic}": "bfloat16 needs no loss scaling"}, block)
    elif fixed := config.read(f"{block}.loss_scale", Amount):
        config.put("amp.use_dynamic_loss_scaling", False, f"{block}.loss_scale")
        config.put("amp.init_loss_scaling", fixed, f"{block}.loss_scale")
        config.skip({dynamic: "the loss scale is fixed"}, block)
    else:
        key = f"{block}.initial_scale_power"
        power = config.read(key, _Power, 16)
        if not is_auto(config.node(key)):
            config.put("amp.init_loss_scaling", 2.0**power, key)
        config.copy({"loss_scale_window": "incr_every_n_steps"}, block, "amp")
        if (patience := config.read(f"{block}.hysteresis", Degree)) is not None:
            config.put("amp.decr_every_n_nan_or_inf", max(patience, 1), f"{block}.hysteresis")
        config.put("amp.decr_ratio", 0.5, block)
    config.skip(_UNMAPPED_IN_PRECISION, block)


def _checkpointing(config: Conversion) -> None:
    block, section = "activation_checkpointing", ActivationCheckpointingConfig
    node = config.node(block)
    if not config.read(f"{block}.enabled", bool, True):
        config.switched_off(block, f"{block}.enabled")
        return
    names = {name: name for name in section.model_fields} | section._spellings
    count = f"{block}.number_checkpoints"
    if code.given(config, count) in (0, -1):  # false too
        config.say(count, "not converted: each repeated block is a segment")
        del names["number_checkpoints"]
    config.copy(names, block, block)
    # In DeepSpeed the block only configures calls that the model makes; here it is what asks for them.
    if node and node.value and isinstance(node.value, dict):
        config.put("recompute.enable", True, block)


def _compression(config: Conversion) -> None:
    for name in CompressionTrainingConfig.model_fields:
        key = f"compression_training.{name}"
        if not config.switched_on(key, "enabled" if name == "layer_reduction" else "shared_parameters.enabled"):
            continue
        if config.got(key):
            config.refuse(key, "quantize_training is enabled too; enable only one of them")
        mixed = f"{key}.shared_parameters.fp16_mixed_quantize"
        idle = name == "weight_quantization" and not config.switched_on(mixed)
        config.put(key, config.take(key, without=mixed if idle else ""), key)


def _mixture_of_quantization(config: Conversion) -> None:
    block, target = "quantize_training", "compression_training.weight_quantization"
    if not config.switched_on(block):
        return
    config.put(f"{target}.shared_parameters.enabled", True, block)
    config.copy(_MOQ, block, f"{target}.shared_parameters")
    if config.switched_on(mixed := f"{block}.fp16_mixed_quantize"):
        config.put(f"{target}.shared_parameters.fp16_mixed_quantize", config.take(mixed), mixed)
    params = {name: config.read(f"{block}.{key}", int, default) for key, (name, default) in _MOQ_PARAMS.items()}
    config.put(f"{target}.different_groups", {"all": {"params": params}}, block)


def _tuning(config: Conversion, block: str) -> None:
    if config.switched_on(block):
        config.put("tuning.enable", True, f"{block}.enabled")
        if any(config.node(f"{block}.{key}") for key in _TUNING):
            config.put("tuning.profile_start_step", 3, block)
            config.put("tuning.profile_end_step", 5, block)
        config.copy(_TUNING, block, "tuning")
        config.skip_rest(block, "tuning times its own candidates, within the job")
