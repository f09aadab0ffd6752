"""PaddleFleetX's YAML, also as PaddleNLP's GPT-3 recipes write it.

The first files had everything under `PreTraining`, so its keys are at the top level here.
"""

import unicodedata

from autostrategy.strategy.convert import code, common, degrees, fleetx_script
from autostrategy.strategy.convert.conversion import Conversion, Count, Degree

_SHARDING = "Distributed.sharding"


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_AMP_FIELDS = _same("dtype custom_black_list custom_white_list use_fp16_guard use_bf16_guard use_master_grad") | {
    "use_main_grad": "use_master_grad"
}
_SHARDING_FIELDS = _same("param_bucket_size_numel grad_bucket_size_numel")
_RECOMPUTE = {
    "no_recompute_layers": "recompute.no_recompute_segments",
    "sr": "recompute.sr",
}
_SCHEDULE = {
    "schedule_mode": "pipeline.schedule_mode",
    "pipeline.schedule_mode": "pipeline.schedule_mode",
    "pipeline.enable_send_recv_overlap": "pipeline.enable_send_recv_overlap",
}
_QAT = _same("channel_wise_abs_max weight_bits activation_bits onnx_format not_quant_pattern")
_TUNING = _same("profile_start_step profile_end_step run_after_tuning debug")
_FUSIONS = {
    "FusedPasses.fused_linear": "fuse_gemm_epilogue",
    "Model.fused_linear": "fuse_gemm_epilogue",
    "fused_linear": "fuse_gemm_epilogue",
    "FusedPasses.fused_adamw": "fuse_adamw",
}
_UNMAPPED = {
    f"{_SHARDING}.param_comm_stream_num {_SHARDING}.grad_comm_stream_num": (
        "each kind of traffic has one background thread"
    ),
    f"{_SHARDING}.enable_hierarchical_comm": "set sharding.degree to the ranks of one host to keep gathers within it",
    "Distributed.fuse_sequence_parallel_allreduce Optimizer.tensor_fusion tensor_fusion Fused": common.ALWAYS_FLAT,
    "Model.moe_token_dropping Model.moe_train_capacity_factor Model.moe_eval_capacity_factor Model.moe_min_capacity": (
        degrees.ROUTING
    ),
    "Model.enable_expert_tensor_parallelism": degrees.EXPERT_TP,
    "Model.use_flash_attn Model.fused_softmax_with_triangular": common.KERNELS,
    "Compress.Prune": "pruning is in compression_training, by layer patterns",
    "Profiler Profiler_auto": "see the profiler section",
}


def convert(config: Conversion) -> None:
    config.copy({config.first("Global.seed", "seed"): "seed"})
    split = common.degree(config, "Distributed.mp_degree", "mesh.mp") > 1
    common.copy_if(config, split, {"Model.sequence_parallel": "mesh.sp"}, common.NO_MP)
    _pipeline(config)
    dp = _data_parallel(config, _context(config, _sharding(config)))
    _batch(config, dp)
    _experts(config, dp)
    _precision(config)
    _recompute(config)
    common.fusions(config, _FUSIONS)
    for block, switch in {
        "Quantization": "enable",
        "Compress.Quantization": "enable",
        "quantization": "use_qat",
    }.items():
        if config.switched_on(block, switch):
            config.put("qat.enable", True, block)
            config.copy(_QAT, block, "qat")
            if kind := config.read(f"{block}.weight_quantize_type", str):
                config.put("qat.channel_wise_abs_max", kind == "channel_wise_abs_max", block)
            config.skip_rest(block, "the qat section has no such setting")
    if config.switched_on("Tuning", "enable"):
        config.put("tuning.enable", True, "Tuning")
        config.copy(_TUNING, "Tuning", "tuning")
        tuned = {"Tuning.tuning_recompute": "recompute.enable_tuning"}
        common.copy_if(config, config.got("recompute.enable"), tuned, "use_recompute is off")
    config.skip(_UNMAPPED)
    fleetx_script.convert(config)
    config.skip_rest("Distributed", "the mesh and pipeline sections have no such setting")
    config.finish(common.IN_SCRIPT)


def _pipeline(config: Conversion) -> None:
    staged = common.degree(config, "Distributed.pp_degree", "mesh.pp") > 1
    common.copy_if(config, staged, _SCHEDULE, common.NO_PP, "Distributed")
    if not staged:
        config.skip({"Model.virtual_pp_degree": common.NO_PP})
    elif common.degree(config, "Model.virtual_pp_degree", "pipeline.vpp_degree") > 1:
        common.interleave(config, "Model.virtual_pp_degree")


def _sharding(config: Conversion) -> int:
    key = f"{_SHARDING}.sharding_degree"
    degree = config.read(key, Degree, 1)
    if degree <= 1:
        config.switched_off(_SHARDING, key)
        return 1
    config.put("sharding.enable", True, key)
    config.copy({"sharding_stage": "stage", "sharding_degree": "degree"} | _SHARDING_FIELDS, _SHARDING, "sharding")
    for name in ("reduce_overlap", "broadcast_overlap"):
        config.put("sharding.enable_overlap", config.read(f"{_SHARDING}.{name}", bool, False), f"{_SHARDING}.{name}")
    if config.read(f"{_SHARDING}.sharding_offload", bool):
        config.put("offload.optimizer.device", "cpu", f"{_SHARDING}.sharding_offload")
    return degree


def _context(config: Conversion, sharding: int) -> int:
    """As in Paddle's fleet, sep is an axis and cp lies among the `sharding` ranks. Returns what cp leaves of those."""
    key = degrees.one_of(config, "Distributed.sep_degree", "Distributed.cp_degree")
    if key.endswith("cp_degree"):
        return degrees.context_within_sharding(config, key, sharding)
    degrees.context(config, key)
    return sharding


def _experts(config: Conversion, dp: int | None) -> None:
    key, block = "Distributed.ep_degree", "Model.moe_configs"
    is_spread = config.read(f"{block}.expert_mode", bool)
    if degrees.size(config, key) > 1:
        degrees.experts(config, key, dp)
    elif is_spread:
        degrees.experts_over(config, f"{block}.expert_mode", dp, "dp")
        ranks = f"{dp or 'dp'} x {config.got('mesh.mp', 1)}"
        config.say(f"{block}.num_experts", f"it counts one rank's; the model needs dp x mp ({ranks}) times as many")


def _data_parallel(config: Conversion, sharding: int) -> int | None:
    key = "Distributed.dp_degree"
    dp = config.read(key, Degree, 0)
    if dp < 1:
        return None
    # The auto-parallel recipes shard within dp_degree; the others have sharding as an axis beside it.
    module, first_files = code.given(config, "Model.module"), isinstance(code.given(config, "batch_size"), dict)
    if sharding > 1 and (
        dp % sharding or first_files or (module and "auto" not in unicodedata.normalize("NFKC", str(module)).lower())
    ):
        config.say(key, f"mesh.dp is dp_degree x the sharding ranks with samples of their own, {dp} x {sharding}")
        dp *= sharding
    config.put("mesh.dp", dp, key)
    return dp


def _batch(config: Conversion, dp: int | None) -> None:
    names = [f"{kind}_batch_size" for kind in ("global", "local", "micro")]
    blocks = ("Global", "Data.batch_size", "batch_size")
    keys = total_key, _, micro_key = [config.first(*(f"{block}.{name}" for block in blocks)) for name in names]
    total, local, micro = (config.read(key, Count) for key in keys)
    steps_key = config.first("Engine.accumulate_steps", "Global.accumulate_steps")
    stated = config.read(steps_key, Count)
    if total and (total % ((local or micro or 1) * (dp or 1)) or (local and dp and total != local * dp)):
        share = f"local_batch_size ({local})" if local else f"a multiple of micro_batch_size ({micro or 1})"
        config.refuse(total_key, f"{total} is not {share} x dp ({dp or 'any'}); correct it or leave it empty")
        return
    if total and (local or dp):
        local = local or total // (dp or 1)
        dp = total // local
    if local and micro and local % micro:
        config.refuse(micro_key, f"{micro} does not divide the local batch of {local}; choose a divisor")
        return
    if total and micro and not local:
        arithmetic = common.accumulate_by_size(config, total, micro, micro_key)
    else:
        steps = local // micro if local and micro else stated or 1
        if stated not in (None, steps):
            config.say(steps_key, f"not converted: as in PaddleFleetX, local / micro batch is {steps}")
        common.accumulate(config, steps, micro_key)
        arithmetic = f"pass batch_size={total}" if total and not micro else common.per_rank_batch(micro, steps, dp)
    common.say_batch(config, " ".join(keys), arithmetic)


def _precision(config: Conversion) -> None:
    block = config.first("Engine.mix_precision", "Global.mix_precision", "mix_precision")
    switch = config.first(f"{block}.enable", f"{block}.use_pure_fp16")
    # Files from before `enable` turn mixed precision on by naming a level.
    by_level = not config.node(switch) and bool(code.given(config, f"{block}.level"))
    if not config.read(switch, bool, by_level) or common.is_float32(config, f"{block}.level"):
        config.switched_off(block, switch)
        return
    config.put("amp.enable", True, switch)
    config.put("amp.level", "o2", block)
    config.copy({"level": "level"} | _AMP_FIELDS, block, "amp")
    scaled = config.got("amp.dtype") != "bfloat16"
    common.copy_if(config, scaled, {"scale_loss": "amp.init_loss_scaling"}, "bfloat16 needs no loss scaling", block)


def _recompute(config: Conversion) -> None:
    switch = config.first("Model.use_recompute", "Engine.use_recompute", "use_recompute")
    on = config.read(switch, bool, False)
    config.put("recompute.enable", on, switch)
    common.copy_if(config, on, _RECOMPUTE, "use_recompute is off", "Model")
    if on:
        common.granularity(config, config.first("Model.recompute_granularity", "recompute_granularity"))
        common.refined_ops(config, "Model.refined_ops_patterns")
    config.skip({"recompute_granularity refined_ops_patterns": "use_recompute is off"}, "Model")
