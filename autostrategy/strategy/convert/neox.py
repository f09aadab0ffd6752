"""gpt-neox's YAML: DeepSpeed's keys among Megatron's."""

from typing import Literal

from autostrategy.strategy.convert import code, common, deepspeed, deepspeed_script, degrees, schedules, script, zero
from autostrategy.strategy.convert.conversion import Conversion, Count

_CHECKPOINTING = {
    "checkpoint_in_cpu": "activation_checkpointing.cpu_checkpointing",
    "contiguous_checkpointing": "activation_checkpointing.contiguous_memory_optimization",
    "synchronize_each_layer": "activation_checkpointing.synchronize_checkpoint_boundary",
    "profile_backward": "activation_checkpointing.profile",
}
_PARTITION = {"partition_activations": "activation_checkpointing.partition_activations"}
_DTYPES = {"fp16": "float16", "bfloat16": "bfloat16", "fp32": None}
_SCHEDULE = "lr_decay_style lr_decay_iters warmup min_lr"
_UNMAPPED = {
    "scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_gelu_fusion bias_dropout_fusion "
    "rope_fusion layernorm_fusion rmsnorm_fusion": common.KERNELS,
    "pipe_partition_method": "stages are cut from the graph; see pipeline.vpp_seg_method",
    "moe_token_dropping moe_train_capacity_factor moe_eval_capacity_factor moe_min_capacity": degrees.ROUTING,
    "enable_expert_tensor_parallelism": degrees.EXPERT_TP,
    "distributed_backend global_num_gpus world_size": "the launcher chooses the backend and the ranks",
    "zero_reduce_scatter zero_contiguous_gradients zero_reduce_bucket_size zero_allgather_bucket_size": (
        "write it in zero_optimization, without zero_"
    ),
    "deepspeed_activation_checkpointing": "checkpoint_activations alone turns recompute on",
}


def convert(config: Conversion) -> None:
    split = common.degree(config, "model_parallel_size", "mesh.mp") > 1
    common.degree(config, "pipe_parallel_size", "mesh.pp")
    common.copy_if(config, split, {"sequence_parallel": "mesh.sp"}, common.NO_MP)
    _recompute(config, split)
    _precision(config)
    if not config.node("zero_optimization") and (stage := config.read("zero_stage", int)):
        zero.shard(config, stage, "zero_stage")
    dp = deepspeed.convert_shared(config, config.first("gradient_accumulation_steps", "gas"))
    degrees.context(config, "context_parallel_size")
    _experts(config, dp, split)
    scheduled = bool(config.node("lr_decay_style"))
    clips = deepspeed_script.clipping(config), script.clipping(config, "clip_grad")
    deepspeed_script.optimizer(config, scheduled, clips[0] or clips[1], decay_key="weight_decay")
    if scheduled:
        total = code.count(config, "lr_decay_iters", code.count(config, "train_iters", "total_steps"))
        scheduler = schedules.warm_then_decay(
            str(code.given(config, "lr_decay_style")),
            code.real(config, "optimizer.params.lr", "lr", "lr"),
            code.real(config, "min_lr", 0.0),
            code.times(code.real(config, "warmup", 0.01), total),
            total,
        )
        script.schedule(config, _SCHEDULE, scheduler)
    config.skip(_UNMAPPED)
    config.skip_rest("zero_optimization", "the sharding and offload sections have no such setting")
    config.finish(common.IN_SCRIPT)


def _experts(config: Conversion, dp: int | None, split: bool) -> None:
    key = "moe_expert_parallel_size"
    degrees.experts(config, key, dp)
    # The versions without that key spread the experts over the mp ranks.
    if split and not config.node(key) and code.given(config, "moe_num_experts", 1) != 1:
        config.say("moe_num_experts", degrees.EXPERTS_ON_MP)


def _recompute(config: Conversion, split: bool) -> None:
    on = config.read("checkpoint_activations", bool, False)
    config.put("recompute.enable", on, "checkpoint_activations")
    off = "checkpoint_activations is off"
    common.copy_if(config, on, _CHECKPOINTING, off)
    common.copy_if(config, on and split, _PARTITION, common.NO_MP if on else off)
    each, layers = config.read("checkpoint_num_layers", Count, 1), code.given(config, "num_layers")
    if on and each > 1 and isinstance(layers, int):
        config.put("activation_checkpointing.number_checkpoints", -(-layers // each), "checkpoint_num_layers")
    elif each > 1:
        config.say("checkpoint_num_layers", f"not converted: {'it needs num_layers' if on else off}")


def _precision(config: Conversion) -> None:
    dtype = _DTYPES[config.read("precision", Literal["fp16", "bfloat16", "fp32"], "fp32")]
    blocks = [block for block in ("fp16", "bf16") if config.read(f"{block}.enabled", bool)]
    if dtype and not blocks:
        deepspeed.half_precision(config, "fp16" if dtype == "float16" else "bf16", dtype)
        config.put("amp.enable", True, "precision")
    elif blocks and config.read("precision", str):
        theirs = "bfloat16" if blocks[0] == "bf16" else code.given(config, "fp16.type", "float16")
        if _DTYPES.get(str(theirs), theirs) != dtype:
            config.refuse("precision", f"contradicts {blocks[0]}.enabled; keep only one of them")
    if dtype or blocks:
        config.copy({"fp32_allreduce": "amp.use_master_grad"})
