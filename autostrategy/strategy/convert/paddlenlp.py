"""The arguments of the Trainer in PaddleNLP, PaddleFormers and ERNIEKit."""

from typing import Literal

from autostrategy.strategy.convert import code, common, degrees, paddlenlp_script
from autostrategy.strategy.convert.conversion import Conversion, Count, Degree
from autostrategy.strategy.tree import nearest

_STAGES = {"stage1": 1, "stage2": 2, "stage3": 3}
# Other names of the degrees, from before and from PaddleFormers, where the Trainer lives now.
_RENAMED = {
    "data_parallel_degree": "data_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size sharding_degree",
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "virtual_pp_degree": "virtual_pipeline_model_parallel_size",
    "sep_parallel_degree": "sep_parallel_size",
    "context_parallel_degree": "context_parallel_size",
    "expert_parallel_degree": "expert_model_parallel_size",
}
_AMP = {
    "fp16_opt_level": "amp.level",
    "amp_master_grad": "amp.use_master_grad",
    "amp_custom_black_list": "amp.custom_black_list",
    "amp_custom_white_list": "amp.custom_white_list",
}
_PIPELINE = {"pipeline_schedule_mode": "pipeline.schedule_mode"}
_FUSIONS = {
    "fused_linear": "fused_gemm_epilogue_pass",
    "use_fused_linear": "fused_gemm_epilogue_pass",
    "fused_linear_param_grad_add": "fused_linear_param_grad_add_pass",
}
_OFFLOAD = ("offload_optim", "tensorwise_offload_optimizer")
_OVERLAP = "sharding.enable_overlap"
# For each key that holds flags: the field without which they are idle, why, and the field that each turns on.
_FLAGS = {
    "sharding_parallel_config": (
        "sharding.enable",
        "sharding is off",
        dict.fromkeys(
            "enable_overlap enable_stage1_overlap enable_stage2_overlap enable_stage1_broadcast_overlap "
            "enable_stage1_allgather_overlap".split(),
            _OVERLAP,
        ),
    ),
    "tensor_parallel_config": (
        "mesh.mp",
        common.NO_MP,
        {
            "enable_mp_async_allreduce": "mp_optimization.allreduce_matmul_grad_overlapping",
            "replace_with_c_embedding": "mp_optimization.replace_with_c_embedding",
            "replace_with_parallel_cross_entropy": "mp_optimization.replace_with_parallel_cross_entropy",
        },
    ),
    "pipeline_parallel_config": (
        "mesh.pp",
        common.NO_PP,
        {
            "enable_send_recv_overlap": "pipeline.enable_send_recv_overlap",
            "enable_overlap_p2p_comm": "pipeline.enable_send_recv_overlap",
            "enable_split_backward": "pipeline.split_backward",
        },
    ),
}
# PaddleFormers has a switch of its own for each flag, named without "enable_". These have other names.
_SWITCHES = {
    "sd_sharding_comm_overlap": "enable_overlap",
    "sd_shardingv1_comm_overlap": "enable_overlap",
    "pp_sharding_comm_overlap": "enable_overlap",
    "tp_async_allreduce": "enable_mp_async_allreduce",
}
_ComputeType = Literal["bf16", "fp16", "float32", "fp8", "wint8", "wint4", "wint4/8", "nf4"]
# Keys that only the commands of ERNIEKit and PaddleFormers read. Their compute_type is bf16 unless it is set.
_COMMAND_KEYS = ("compute_type", "train_dataset_type", "fine_tuning")
_UNMAPPED = {
    "data_parallel_config sequence_parallel_config": "gradients are always reduced once per update, already weighted",
    "fuse_sequence_parallel_allreduce fuse_allreduce_split_to_reducescatter": "mesh.sp does this by itself",
    "expert_tensor_parallel_degree expert_tensor_model_parallel_size": degrees.EXPERT_TP,
    "expert_max_capacity expert_min_capacity moe_capacity moe_expert_capacity_factor moe_token_drop_policy": (
        degrees.ROUTING
    ),
    "hybrid_parallel_expert_grad_scale": "the experts' gradients are those of one device, and need no scale",
    "deepspeed": "convert that file, or name it in _base_",
    "use_flash_attention use_fused_rope use_fused_rms_norm use_fused_dropout_add use_fast_layer_norm "
    "eliminate_transpose": common.KERNELS,
    "enable_auto_parallel to_static use_intermediate_api hybrid_parallel_topo_order": (
        "the model is always compiled, and the ranks have one order"
    ),
    "virtual_pipeline_seg_method pp_seg_method": "it names a class; stages are cut between repeated blocks, or as "
    "pipeline.vpp_seg_method says",
    "recompute_use_reentrant pp_recompute_interval refined_recompute recompute_modules": (
        "see the recompute section for what is kept"
    ),
    "unified_checkpoint unified_checkpoint_config save_sharded_model load_sharded_model "
    "auto_parallel_resume_form_hybrid_parallel": common.ANY_LAYOUT,
    "patch_size": common.IN_SCRIPT,  # and no slip for batch_size
    "release_grads flatten_param_grads": common.ALWAYS_FLAT,
}


def convert(config: Conversion) -> None:
    config.copy({"seed": "seed"})
    split = common.degree(config, _spelt(config, "tensor_parallel_degree"), "mesh.mp") > 1
    common.copy_if(config, split, {"sequence_parallel": "mesh.sp"}, common.NO_MP)
    _pipeline(config)
    sharding = _context(config, _sharding(config))
    dp = _data_parallel(config, sharding)
    _experts(config, dp, sharding)
    _batch(config, dp)
    for key in _FLAGS:
        _flags(config, key)
        _switches(config, key)
    _precision(config)
    _recompute(config)
    common.fusions(config, _FUSIONS)
    paddlenlp_script.convert(config)
    config.skip(_UNMAPPED)
    config.finish(common.IN_SCRIPT)


def _spelt(config: Conversion, key: str) -> str:
    return config.first(key, *_RENAMED[key].split())


def _words(config: Conversion, key: str) -> list[str]:
    return " ".join(config.read(key, list[str], [])).replace(",", " ").lower().split()


def _pipeline(config: Conversion) -> None:
    staged = common.degree(config, _spelt(config, "pipeline_parallel_degree"), "mesh.pp") > 1
    chunks = _spelt(config, "virtual_pp_degree")
    common.copy_if(config, staged, _PIPELINE, common.NO_PP)
    if not staged:
        config.say(chunks, f"not converted: {common.NO_PP}")
    elif common.degree(config, chunks, "pipeline.vpp_degree") > 1:
        common.interleave(config, chunks)


def _sharding(config: Conversion) -> int | None:
    """The ranks that share one copy of the state; None for all."""
    words, key = _words(config, "sharding"), _spelt(config, "sharding_parallel_degree")
    degree, stages = config.read(key, Degree, -1), [_STAGES[word] for word in words if word in _STAGES]
    if set(words) - {*_STAGES, "offload"} or len(stages) > 1 or (words and not stages):
        config.refuse("sharding", f'expected stage1, stage2 or stage3, perhaps with offload, got "{" ".join(words)}"')
    if not stages or degree == 1:
        if stages or degree > 1:
            config.say(f"sharding {key}", "not converted: sharding needs both a stage and a degree other than 1")
        config.skip({" ".join(["sharding_comm_buffer_size_MB", *_OFFLOAD]): "sharding is off"})
        return 1
    config.put("sharding.enable", True, "sharding")
    config.put("sharding.stage", stages[0], "sharding")
    config.put("sharding.degree", degree if degree > 1 else common.ALL_RANKS, key)
    if (size := config.read("sharding_comm_buffer_size_MB", float, 0)) > 0:
        config.put("sharding.comm_buffer_size_MB", size, "sharding_comm_buffer_size_MB")
    if [key for key in _OFFLOAD if config.read(key, bool)] or "offload" in words:
        config.put("offload.optimizer.device", "cpu", "sharding")
    return degree if degree > 1 else None


def _context(config: Conversion, sharding: int | None) -> int | None:
    """Returns how many of the `sharding` ranks have samples of their own."""
    key = degrees.one_of(config, _spelt(config, "sep_parallel_degree"), _spelt(config, "context_parallel_degree"))
    # PaddleFormers takes these ranks from those that shard. In PaddleNLP they are an axis, as sep is in both.
    if key == "context_parallel_size" and sharding:
        return degrees.context_within_sharding(config, key, sharding)
    degrees.context(config, key)
    if key == "context_parallel_degree" and (sharding or 1) > 1:
        config.say(key, "read as an axis beside the sharding ranks; if it lies among them, write context_parallel_size")
    return sharding


def _experts(config: Conversion, dp: int | None, sharding: int | None) -> None:
    key, switch = _spelt(config, "expert_parallel_degree"), "use_expert_parallel"
    is_on, group = config.read(switch, bool), config.read("moe_group", str, "").lower()
    if degrees.size(config, key) > 1:
        # Beside this degree the Trainer allows no data-parallel ranks but those that shard.
        is_fixed = sharding != 1 and not code.flag(config, "enable_auto_parallel")
        degrees.experts(config, key, dp or (sharding if is_fixed else None))
        if group not in ("ep", "expert"):
            config.say("moe_group", f"not converted: {key} replaces it")
    elif group in ("dp", "data") or (is_on and not group):
        replicas = dp // sharding if dp and sharding else None
        degrees.experts_over(config, "moe_group" if group else switch, replicas, "data-parallel")
    elif group == "sharding":
        degrees.experts_over(config, "moe_group", sharding, "sharding")
    elif group in ("world", "all", "none"):
        degrees.experts_over(config, "moe_group", dp, "dp")
    elif group in ("mp", "tp", "model"):
        config.say("moe_group", f"not converted: {degrees.EXPERTS_ON_MP}")
    elif group:
        config.say(f"moe_group {switch}", f"not converted: it spreads no experts without {key}")


def _data_parallel(config: Conversion, sharding: int | None) -> int | None:
    key = _spelt(config, "data_parallel_degree")
    dp = config.read(key, Degree, 0)
    if dp < 1:
        return None
    if sharding is None:
        config.say(key, "not converted: sharding takes every rank that mp, cp and pp leave")
        return None
    if sharding > 1:
        config.say(key, f"mesh.dp is {key} x the sharding ranks with samples of their own, {dp} x {sharding}")
    config.put("mesh.dp", dp * sharding, key)
    return dp * sharding


def _batch(config: Conversion, dp: int | None) -> None:
    steps_key, total_key = "gradient_accumulation_steps", "global_batch_size"
    # ERNIEKit overwrites the Trainer's key with its own.
    micro_key = config.first(*["batch_size"] * _is_command(config), "per_device_train_batch_size")
    micro, steps = config.read(micro_key, Count), config.read(steps_key, Count)
    total = max(config.read(total_key, Degree, 0), 0)
    if total and micro and not steps and total % micro == 0:
        arithmetic = common.accumulate_by_size(config, total, micro, micro_key)
    else:
        common.accumulate(config, steps or 1, steps_key)
        arithmetic = common.per_rank_batch(micro, steps or 1, dp)
        if total:
            config.say(total_key, f"not converted: the batch is the script's; pass batch_size={total} to keep it")
    common.say_batch(config, f"{micro_key} {steps_key}", arithmetic)


def _is_command(config: Conversion) -> bool:
    return any(map(config.peek, _COMMAND_KEYS))


def _switches(config: Conversion, key: str) -> None:
    needs, otherwise, fields = _FLAGS[key]
    for switch, flag in ({flag.removeprefix("enable_"): flag for flag in fields} | _SWITCHES).items():
        if flag in fields and config.read(switch, bool):
            if config.got(needs):
                config.put(fields[flag], True, switch)
            else:
                config.say(switch, f"not converted: {otherwise}")


def _flags(config: Conversion, key: str) -> None:
    needs, otherwise, fields = _FLAGS[key]
    flags = _words(config, key)
    if flags and not config.got(needs):
        config.say(key, f"not converted: {otherwise}")
        return
    for flag in flags:
        if flag in fields:
            config.put(fields[flag], True, key)
        elif near := nearest(flag, fields, cutoff=0.92):
            config.refuse(key, f'unknown flag "{flag}"; did you mean "{near[0]}"?')
    if others := [flag for flag in flags if flag not in fields]:
        config.say(key, f"{', '.join(others)} not converted: buffers and traffic are arranged by the compiler")


def _precision(config: Conversion) -> None:
    dtype, key = _dtype(config)
    if dtype and common.is_float32(config, "fp16_opt_level"):
        dtype = None
    if dtype:
        config.put("amp.enable", True, key)
        config.put("amp.dtype", dtype, key)
    common.copy_if(config, bool(dtype), _AMP, "mixed precision is off")
    common.copy_if(config, dtype == "float16", {"scale_loss": "amp.init_loss_scaling"}, "only fp16 scales the loss")


def _dtype(config: Conversion) -> tuple[str | None, str]:
    """The low-precision type, if there is one, and the key that says so."""
    fp16, bf16 = config.read("fp16", bool), config.read("bf16", bool)
    if kind := config.read("compute_type", _ComputeType):
        if (fp16 and kind != "fp16") or (bf16 and kind in ("fp16", "float32")):
            config.say("fp16 bf16", "not converted: compute_type replaces it")
        if kind not in ("bf16", "fp16", "float32"):
            config.say("compute_type", f"amp is in bfloat16, as with {kind}, but the weights are not stored quantized")
        return {"fp16": "float16", "float32": None}.get(kind, "bfloat16"), "compute_type"
    if fp16 and bf16:
        config.refuse("bf16", "fp16 is set too; set only one of them")
    if fp16 is None and bf16 is None and _is_command(config):
        key = next(filter(config.peek, _COMMAND_KEYS))
        config.say(key, "amp is in bfloat16, as ERNIEKit's compute_type is bf16 unless it is set")
        return "bfloat16", key
    return ("float16", "fp16") if fp16 else ("bfloat16" if bf16 else None, "bf16")


def _recompute(config: Conversion) -> None:
    switches = ["recompute", "gradient_checkpointing", "use_recompute"]
    switches += [f"{block}.use_recompute" for block in ("model_config", "ernie_model_config")]
    switch = config.first(*sorted(switches, key=lambda key: not code.flag(config, key)))  # any one turns it on
    # PaddleFormers has no switch, and names a method instead.
    on = config.read(switch, bool, any(code.given(config, f"recompute_{name}") for name in ("method", "modules")))
    config.put("recompute.enable", on, switch)
    config.skip({"recompute_method recompute_num_layers": "each repeated block is a segment"})
    common.copy_if(config, on, {"no_recompute_layers": "recompute.no_recompute_segments"}, "recompute is off")
    if on:
        common.granularity(config, "recompute_granularity")
        common.refined_ops(config, "refined_ops_patterns")
    config.skip({"recompute_granularity refined_ops_patterns": "recompute is off"})
