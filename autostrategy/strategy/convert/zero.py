"""DeepSpeed's `zero_optimization` block."""

from typing import Annotated, Literal

from pydantic import Field

from autostrategy.strategy.convert import common
from autostrategy.strategy.convert.conversion import Conversion, Degree
from autostrategy.strategy.memory import OffloadOptimizerConfig, OffloadParamConfig
from autostrategy.strategy.section import Section

_ZERO = "zero_optimization"
_Stage = Annotated[int, Field(ge=0, le=3)]

_BUCKETS = {"reduce_bucket_size": "grad_bucket_size_numel", "allgather_bucket_size": "param_bucket_size_numel"}
# For each kind of state: its section, the first stage that can offload it, and the retired switches.
_OFFLOADS: dict[str, tuple[type[Section], int, tuple[str, ...]]] = {
    "optimizer": (OffloadOptimizerConfig, 1, ("cpu_offload",)),
    "param": (OffloadParamConfig, 3, ("cpu_offload_param", "cpu_offload_params")),
}
_NVME_ONLY = "nvme_path max_in_cpu fast_init"
_SIZED_HERE = "stage 3 gathers a bucket at a time, sized from the model; sharding.param_bucket_size_numel overrides it"


def _with_prefix(keys: str) -> str:
    return " ".join(f"{key} stage3_{key}" for key in keys.split())


_UNMAPPED = {
    _with_prefix(
        "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
        "max_reuse_distance module_granularity_threshold "
        "param_persitance_threshold"  # as DeepSpeed's first tutorial spelt it
    )
    + " leaf_module": _SIZED_HERE,
    _with_prefix("gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save")
    + " load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint": common.ANY_LAYOUT,
    "contiguous_gradients parameter_alignment": common.ALWAYS_FLAT,
    _with_prefix("use_all_reduce_for_fetch_params allgather_sequential")
    + " allgather_partitions reduce_scatter use_multi_rank_bucket_allreduce round_robin_gradients "
    "max_elements_per_comm allgather_size": "the collectives are chosen for the backend",
    "sub_group_size": "the update goes bucket by bucket",
    "zero_hpz_partition_size mics_hierarchical_params_gather": (
        "set sharding.degree to the ranks of one host to keep gathers within it"
    ),
    "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param": (
        "traffic is never quantized, as that would change the result"
    ),
    "zenflow reflow": "every weight is updated at every step, as on one device",
    "ignore_unused_parameters find_unused_parameters": "unused parameters behave as on one device",
    "cpu_offload_use_pin_memory": "it applies only to state that cpu_offload moves",
    "legacy_stage1 memory_efficient_linear override_module_apply log_trace_cache_warnings enable_sanity_checks "
    "compute_grad_norm retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory "
    "offload_optimizer.super_offload offload_optimizer.cpuadam_cores_perc": "it concerns DeepSpeed's own engine",
}


def convert(config: Conversion) -> None:
    node = config.node(_ZERO)
    if node and isinstance(node.value, bool):  # the oldest form
        if config.read(_ZERO, bool):
            shard(config, 1, _ZERO)
        config.skip({"allgather_size": "buckets are sized from the model"})
        return
    stage = config.read(f"{_ZERO}.stage", _Stage, 0)
    if not stage:
        config.switched_off(_ZERO, f"{_ZERO}.stage")
        return
    shard(config, stage, f"{_ZERO}.stage")
    if (group := config.read(f"{_ZERO}.mics_shard_size", Degree, 0)) > 0:
        config.put("sharding.degree", group, f"{_ZERO}.mics_shard_size")
    overlap = f"{_ZERO}.overlap_comm"
    config.put("sharding.enable_overlap", config.read(overlap, bool, stage == 3 and not config.node(overlap)), overlap)
    for key, field in _BUCKETS.items():
        if stage == 3:
            # DeepSpeed gathers layer by layer whatever these say. Its usual 5e8 would keep most models whole here.
            config.skip({key: _SIZED_HERE}, _ZERO)
        elif (size := config.read(f"{_ZERO}.{key}", Degree, 0)) > 1:
            config.put(f"sharding.{field}", size, f"{_ZERO}.{key}")
    for kind in _OFFLOADS:
        _offload(config, kind, stage)
    config.skip(_UNMAPPED, _ZERO)


def shard(config: Conversion, stage: int, key: str) -> None:
    for name, value in {"enable": True, "stage": stage, "degree": common.ALL_RANKS}.items():
        config.put(f"sharding.{name}", value, key)


def _offload(config: Conversion, kind: str, stage: int) -> None:
    section, first_stage, retired = _OFFLOADS[kind]
    block, target = f"{_ZERO}.offload_{kind}", f"offload.{kind}"
    switch = config.first(*(f"{_ZERO}.{key}" for key in retired))
    device = config.read(f"{block}.device", Literal["none", "cpu", "nvme"])
    old_form = config.read(switch, bool, False)
    if stage < first_stage and (old_form or device not in (None, "none")):
        config.say(f"{block} {switch}", f"not converted: it needs stage {first_stage}, in DeepSpeed too")
    elif old_form and device is None:
        config.put(f"{target}.device", "cpu", switch)
        config.copy({"cpu_offload_use_pin_memory": "pin_memory"}, _ZERO, target)
    elif device in (None, "none"):
        config.switched_off(block, f"{block}.device")
        if old_form:
            config.say(switch, f"not converted: {block} replaces it")
    else:
        idle = _NVME_ONLY if device == "cpu" else ""
        config.copy({name: name for name in section.model_fields if name not in idle.split()}, block, target)
        config.skip({idle: "it applies only to nvme"}, block)
        if kind == "optimizer" and config.read(f"{block}.pipeline", bool):
            config.put(f"{target}.pipeline_read", True, f"{block}.pipeline")
            config.put(f"{target}.pipeline_write", True, f"{block}.pipeline")
