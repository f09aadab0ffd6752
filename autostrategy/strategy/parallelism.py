"""Sections that say how work is spread over ranks and micro-batches."""

from typing import Annotated, Literal

from pydantic import Field

from autostrategy import limits
from autostrategy.strategy.section import Section
from autostrategy.strategy.values import Index, Pattern, inert, setting


class MeshConfig(Section):
    dp: int | None = setting(
        None, "Data-parallel size. Null takes the ranks that mp, cp and pp leave.", ge=1, limit=limits.RANKS
    )
    mp: int = setting(1, "Tensor-parallel size: the ranks over which each weight is split.", ge=1, limit=limits.RANKS)
    pp: int | None = setting(
        None,
        "Pipeline stages; above 1 it turns the pipeline on. Null follows pipeline.pp_degree.",
        ge=1,
        limit=limits.RANKS,
    )
    ep: int = setting(
        1, "Expert-parallel size: the dp ranks over which experts are spread. It divides dp.", ge=1, limit=limits.RANKS
    )
    cp: int = setting(1, "Context-parallel size: the ranks over which a sequence is split.", ge=1, limit=limits.RANKS)
    sp: bool = setting(False, "Also split the sequence dimension over the mp ranks.")


class ShardingConfig(Section):
    _spellings = {"segment_broadcast_MB": "comm_buffer_size_MB"}

    enable: bool = setting(False, "Shard training state over the data-parallel ranks.")
    stage: int = setting(1, "1 shards optimizer state, 2 gradients too, 3 parameters too.", ge=1, le=3)
    degree: int = setting(
        8,
        "Ranks that share one copy of the state, capped at dp x cp. A divisor of that shards "
        "within groups and replicates across them.",
        ge=1,
    )
    enable_overlap: bool = setting(False, "Run gathers and reductions while computing.")
    param_comm_stream_num: int = inert(1, "each kind of traffic has one background thread", ge=1)
    grad_comm_stream_num: int = inert(1, "each kind of traffic has one background thread", ge=1)
    param_bucket_size_numel: int = setting(
        1, "Elements in a bucket; 1 is unset. Weights and gradients share buckets, so the smallest size set wins.", ge=1
    )
    grad_bucket_size_numel: int = setting(1, "The same as param_bucket_size_numel.", ge=1)
    enable_hierarchical_comm: bool = inert(False, "a degree of one host's ranks keeps gathers within it")
    partition_algor: Literal["greedy_even", "use_order"] = setting(
        "greedy_even", "greedy_even cuts each bucket into equal shards; use_order keeps each weight whole on one rank."
    )
    enable_tuning: bool = setting(False, "Let tuning choose the stage.")
    tuning_range: list[Annotated[int, Field(ge=0, le=3)]] = setting(
        [], "Stages that tuning tries, 0 being unsharded. Empty means all."
    )
    release_gradients: bool = inert(False, "stages 2 and 3 always free a whole gradient once it is reduced")
    comm_buffer_size_MB: float = setting(
        256.0,
        "A bucket's size in MiB of float32. With no size changed, buckets are sized from the model, up to this.",
        gt=0,
    )
    enable_tensor_fusion: bool = inert(False, "weights and gradients always lie in flat buffers")
    save_unbalanced_param: bool = inert(True, "a checkpoint loads under any layout")


class GradientMergeConfig(Section):
    enable: bool = setting(False, "Accumulate gradients over micro-batches before each update.")
    k_steps: int = setting(1, "Micro-batches into which each batch is split.", ge=1, limit=limits.MICRO_BATCHES)
    avg: bool = setting(True, "Average the micro-batches' gradients; false sums them.")


class PipelineConfig(Section):
    enable: bool = setting(False, "Run the model as stages fed with micro-batches.")
    schedule_mode: Literal["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP"] = setting(
        "1F1B", "The order in which a stage runs forward and backward passes."
    )
    pp_degree: int = setting(1, "Pipeline stages, where mesh.pp is null.", ge=1, limit=limits.RANKS)
    vpp_degree: int = setting(1, "Model chunks on each stage, for VPP and ZBVPP.", ge=1, limit=limits.CHUNKS)
    vpp_seg_method: Pattern = setting(
        "", "Pattern for a layer's class name or path. Only such layers start a stage; empty lets the graph decide."
    )
    micro_batch_size: int = setting(
        1,
        "Samples in a micro-batch. Above 1, it sets the number of them if accumulate_steps is 1.",
        ge=1,
        limit=limits.SAMPLES,
    )
    accumulate_steps: int = setting(1, "Micro-batches in each update.", ge=1, limit=limits.MICRO_BATCHES)
    generation_batch_size: int = inert(1, "predict divides a batch as training does", ge=1)
    enable_send_recv_overlap: bool = setting(False, "Send and receive between stages while computing.")
    job_schedule_profiler_start: int = inert(-1, "profiler.trace_path gives the trace", ge=-1)
    job_schedule_profiler_stop: int = inert(-1, "profiler.trace_path gives the trace", ge=-1)
    program_runtimes: list[Index] = setting(
        [61, 72, 71, 34, 3],
        "Relative times of forward, input gradient and weight gradient, for ZBH1 and ZBVPP; the last two entries "
        "are not read. Unless changed, the times are estimated from the graph.",
        min_length=5,
        max_length=5,
    )
    memory_limit_times: float = setting(
        -1.0,
        "Cap on the activations of ZBH1 and ZBVPP, as a multiple of 1F1B's. At -1, ZBH1 holds no more than 1F1B, "
        "and ZBVPP no more than VPP.",
        ge=-1,
    )
    split_backward: bool = setting(False, "Compute input gradients and weight gradients as separate jobs.")
    auto_parallel_sync_shared_params: bool = inert(False, "tied weights are always kept equal")


class DPOptimizationConfig(Section):
    _spellings = {"overlap_comm_calc": "overlap_comm_cacl"}

    enable: bool = setting(False, "Tune the data-parallel gradient reduction with the fields below.")
    fuse_all_reduce_ops: bool = setting(True, "Reduce gradients in buckets rather than one by one.")
    fuse_grad_size_in_MB: float = setting(32.0, "Size of a bucket of gradients, in MiB.", gt=0)
    overlap_comm_cacl: bool = setting(True, "Reduce finished buckets while backward continues.")
    gradient_sync_after_accumulate: bool = inert(False, "gradients are always reduced once per update")


class MPOptimizationConfig(Section):
    allreduce_matmul_grad_overlapping: bool = setting(
        False, "Reduce a matmul's input gradient while computing its weight gradient."
    )
    replace_with_c_embedding: bool = setting(False, "Split embedding tables by vocabulary.")
    replace_with_parallel_cross_entropy: bool = setting(
        False, "Compute cross entropy on logits split by vocabulary, without gathering them."
    )


class SPOptimizationConfig(Section):
    enable: bool = setting(True, "With mesh.sp, use reduce-scatter and all-gather in place of all-reduce and split.")


class DatasetConfig(Section):
    enable: bool = setting(False, "Read an iterable dataset in shards.")
    num_shards: int = setting(1, "Shards of the iterable dataset.", ge=1, limit=limits.RANKS)
