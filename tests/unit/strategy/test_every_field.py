"""Every field of the schema changes the plan or the run, or is reported as having no effect, with the reason.

A case changes one field of a strategy and nothing else. A new field fails here until it has one.
"""

import json
import re
from functools import cache
from typing import NamedTuple, get_origin

import mixtures
import pytest
from effects import (
    DROPPING,
    GUARDED,
    LINEAR,
    WIDE,
    Compiled,
    Trained,
    engine_for,
    log_of_training,
    logged,
    profile,
    skipped_updates,
    swaps,
    type_of_predictions,
    world_sizes,
)
from paddle import nn
from parity import CONV_TASK, MLP_TASK, Task, features, tokens
from workers.every_field import ON_RANKS

from autostrategy import auto
from autostrategy.models.gpt import GPT
from autostrategy.strategy.section import section_type

# Shown by tests/unit/engine/test_autotune.py and tests/unit/planner/test_search.py, the first by
# tests/parity/test_regions_with_features.py, and the next two by tests/distributed/test_whole_batch.py.
SHOWN_ELSEWHERE = {
    "eager_regions",
    "whole_batch_loss",
    "sync_batch_norm",
    "auto_mode",
    "planner.cluster",
    "planner.memory",
    "tuning.enable",
    "tuning.profile_start_step",
    "tuning.profile_end_step",
    "tuning.run_after_tuning",
    "tuning.debug",
    "sharding.enable_tuning",
    "sharding.tuning_range",
    "recompute.enable_tuning",
}


class Case(NamedTuple):
    field: str
    value: object
    look: object  # gives what is compared, for a strategy
    base: dict
    reason: str | None  # a part of the note that says why the field has no effect


class NoEffect(NamedTuple):
    value: object
    reason: str


CASES = []


def under(section, **fields):
    """Dotted names. Two underscores stand for a dot."""
    return {f"{section}.{name}".lstrip(".").replace("__", "."): value for name, value in fields.items()}


def given(look, base, section, **fields):
    for field, value in under(section, **fields).items():
        value, reason = value if isinstance(value, NoEffect) else (value, None)
        CASES.append(Case(field, value, look, base, reason))


def stack():
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8), nn.Tanh())

    return nn.Sequential(*(block() for _ in range(4)))


STACK, TINY_GPT = Task(stack, features(8)), Task(lambda: GPT(16, 8, 4, 1, 4), tokens(4, 16))
TWO_LISTS = Task(lambda: nn.Sequential(("a", stack()), ("b", stack())), features(8))
SMALL = Task(lambda: nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)), features(8))
ONE_RANK, TWO_RANKS, FOUR_RANKS = (Compiled(MLP_TASK, ranks) for ranks in (1, 2, 4))
GPT_ON_ONE, GPT_ON_TWO, TRAINED = Compiled(TINY_GPT), Compiled(TINY_GPT, 2), Trained(SMALL)

given(
    TWO_RANKS,
    {},
    "",
    gradient_scale_using_allreduce_avg=NoEffect(True, "only summed"),
    use_cache=NoEffect(False, "always kept and used again"),
    all_ranks=NoEffect(True, "every rank compiles the whole graph"),
    reinit=NoEffect(True, "the weights that the model holds"),
)
given(type_of_predictions, {}, "", return_numpy=False)
given(Trained(DROPPING), {"seed": 1}, "", seed=2)

MP, PP = {"mesh.mp": 2}, {"mesh.pp": 2, "pipeline.accumulate_steps": 4}
given(world_sizes, {}, "mesh", dp=2)
given(TWO_RANKS, {}, "mesh", mp=2, pp=2, sp=NoEffect(True, "mesh.mp is 1"))
given(GPT_ON_TWO, MP, "mesh", sp=True)
given(GPT_ON_TWO, {}, "mesh", cp=2)
given(Compiled(mixtures.task("annotated", stacked=True, blocks=1), 2), {}, "mesh", ep=2)
TENSOR_PARALLEL = {
    "mp_optimization__allreduce_matmul_grad_overlapping": True,
    "mp_optimization__replace_with_c_embedding": True,
    "mp_optimization__replace_with_parallel_cross_entropy": True,
    "fused_linear_promotion__enable": True,
}
given(GPT_ON_TWO, MP, "", **TENSOR_PARALLEL, sp_optimization__enable=NoEffect(False, "mesh.sp is off"))
given(ONE_RANK, {}, "", **dict.fromkeys(TENSOR_PARALLEL, NoEffect(True, "mesh.mp is 1")))
given(GPT_ON_TWO, MP | {"mesh.sp": True}, "sp_optimization", enable=False)

AMP = {"amp.enable": True}
BF16 = AMP | {"amp.dtype": "bfloat16"}
given(ONE_RANK, {}, "amp", enable=True, level=NoEffect("o2", "amp.enable is off"))
given(
    ONE_RANK,
    AMP,
    "amp",
    dtype="bfloat16",
    level="o2",
    custom_black_list=["matmul_v2"],
    custom_black_varnames=["2"],
    use_master_grad=NoEffect(True, "under o1 gradients are float32"),
    use_bf16_guard=NoEffect(True, "amp.dtype is float16"),
)
given(GPT_ON_ONE, AMP, "amp", custom_white_list=["softmax"], use_promote=False)
given(ONE_RANK, AMP | {"amp.level": "o2"}, "amp", level="o3", use_master_grad=True)
given(Compiled(GUARDED), AMP, "amp", use_fp16_guard=True)
given(Compiled(GUARDED), BF16, "amp", use_bf16_guard=True)
given(Trained(LINEAR), BF16, "amp", use_dynamic_loss_scaling=NoEffect(False, "bfloat16"))
# These gradients overflow from a scale of about 2**17.
GROWING = AMP | under("amp", init_loss_scaling=2**10, incr_every_n_steps=2, incr_ratio=2**10, decr_ratio=2**-10)
given(
    skipped_updates,
    GROWING,
    "amp",
    init_loss_scaling=2**20,
    incr_every_n_steps=3,
    decr_every_n_nan_or_inf=1,
    incr_ratio=2,
    decr_ratio=0.8,
    use_dynamic_loss_scaling=False,
)

STAGE1, STAGE3 = (under("sharding", enable=True, stage=stage) for stage in (1, 3))
given(TWO_RANKS, {}, "sharding", enable=True)
given(
    FOUR_RANKS,
    STAGE1,
    "sharding",
    stage=2,
    degree=2,
    enable_overlap=True,
    param_bucket_size_numel=100,
    grad_bucket_size_numel=100,
    comm_buffer_size_MB=0.0005,
    partition_algor="use_order",
    param_comm_stream_num=NoEffect(2, "one background thread"),
    grad_comm_stream_num=NoEffect(2, "one background thread"),
    enable_hierarchical_comm=NoEffect(True, "sharding.degree"),
    release_gradients=NoEffect(True, "always free"),
    enable_tensor_fusion=NoEffect(True, "flat buffers"),
    save_unbalanced_param=NoEffect(False, "any layout"),
)
given(FOUR_RANKS, STAGE3, "sharding", stage=2)

BUCKETS = {"dp_optimization.enable": True}
given(TWO_RANKS, {}, "dp_optimization", enable=True)
given(ONE_RANK, {}, "dp_optimization", enable=NoEffect(True, "one data-parallel rank"))
for base in (BUCKETS, BUCKETS | STAGE1):
    given(
        TWO_RANKS,
        base,
        "dp_optimization",
        fuse_all_reduce_ops=False,
        fuse_grad_size_in_MB=0.0005,
        overlap_comm_cacl=False,
        gradient_sync_after_accumulate=NoEffect(True, "once per update"),
    )
UNFUSED = BUCKETS | {"dp_optimization.fuse_all_reduce_ops": False}
given(TWO_RANKS, UNFUSED, "dp_optimization", fuse_grad_size_in_MB=NoEffect(1, "fuse_all_reduce_ops is off"))

MERGED = under("gradient_merge", enable=True, k_steps=2)
given(ONE_RANK, {"gradient_merge.k_steps": 2}, "gradient_merge", enable=True)
given(ONE_RANK, MERGED, "gradient_merge", k_steps=4)
given(TRAINED, MERGED, "gradient_merge", avg=False)

RECOMPUTE, BLOCKS, BLOCKS_ON_TWO = {"recompute.enable": True}, Compiled(STACK), Compiled(STACK, 2, samples=16)
VPP = PP | under("pipeline", schedule_mode="VPP", vpp_degree=2)
KEPT = "recompute.refined_ops_patterns.0"
given(BLOCKS, {}, "recompute", enable=True)
given(BLOCKS, RECOMPUTE, "recompute", checkpoints=["^1$"], no_recompute_segments=[1])
given(BLOCKS_ON_TWO, RECOMPUTE | VPP, "recompute", sr=1)
given(
    BLOCKS,
    RECOMPUTE | under(KEPT, main_ops=["matmul", "add"]),
    KEPT,
    main_ops=["matmul"],
    pre_ops=["tanh"],
    suf_ops=["sigmoid"],
    num=1,
)
given(
    BLOCKS,
    RECOMPUTE,
    "activation_checkpointing",
    number_checkpoints=2,
    contiguous_memory_optimization=True,
    partition_activations=NoEffect(True, "mesh.mp is 1"),
    cpu_checkpointing=NoEffect(True, "in host memory already"),
    synchronize_checkpoint_boundary=NoEffect(True, "each op ends before the next starts"),
)
given(BLOCKS_ON_TWO, RECOMPUTE | MP, "activation_checkpointing", partition_activations=True)
given(
    Compiled(STACK, device="gpu"),
    RECOMPUTE,
    "activation_checkpointing",
    cpu_checkpointing=True,
    synchronize_checkpoint_boundary=True,
)
given(log_of_training, RECOMPUTE, "activation_checkpointing", profile=True)

LAYER_BY_LAYER = STAGE3 | {"sharding.param_bucket_size_numel": 40_000}
for section in ("offload.param", "offload.optimizer"):
    unused = LAYER_BY_LAYER | under(section, nvme_path="swap")
    on_disk = unused | under(section, device="nvme")
    given(swaps, unused, section, device="nvme")
    given(swaps, on_disk, section, nvme_path="elsewhere", pin_memory=NoEffect(True, "no GPU"))
    given(Compiled(WIDE), STAGE3, section, device=NoEffect("cpu", "in host memory already"))
    given(Compiled(WIDE, device="gpu"), STAGE3, section, device="cpu")
PARAMS, STATE = (
    LAYER_BY_LAYER | under(f"offload.{name}", device="nvme", nvme_path="swap") for name in ("param", "optimizer")
)
given(swaps, PARAMS, "offload.param", buffer_size=5000, max_in_cpu=0)
given(Compiled(WIDE), PARAMS, "offload.param", buffer_count=1)
given(Compiled(WIDE), PARAMS, "offload.param", buffer_count=NoEffect(8, "at most 2 buffers"))
given(swaps, STATE, "offload.optimizer", pipeline_read=True, pipeline_write=True, fast_init=True, ratio=0.5)
given(swaps, STATE | {"offload.optimizer.pipeline_read": True}, "offload.optimizer", buffer_count=1)
given(swaps, STATE, "offload.optimizer", buffer_count=NoEffect(2, "pipeline_read and pipeline_write"))

given(ONE_RANK, {"pipeline.accumulate_steps": 2}, "pipeline", enable=True)
given(TWO_RANKS, {"pipeline.enable": True}, "pipeline", pp_degree=2, micro_batch_size=2)
given(
    BLOCKS_ON_TWO,
    PP,
    "pipeline",
    schedule_mode="FThenB",
    accumulate_steps=2,
    split_backward=True,
    program_runtimes=NoEffect([1, 5, 1, 34, 3], "the order of 1F1B is fixed"),
    memory_limit_times=NoEffect(2, "the order of 1F1B is fixed"),
    generation_batch_size=NoEffect(2, "as training does"),
    job_schedule_profiler_start=NoEffect(1, "profiler.trace_path"),
    job_schedule_profiler_stop=NoEffect(2, "profiler.trace_path"),
    auto_parallel_sync_shared_params=NoEffect(True, "always kept equal"),
)
given(BLOCKS_ON_TWO, PP, "pipeline", vpp_seg_method="^[01]$")
given(BLOCKS_ON_TWO, VPP, "pipeline", vpp_degree=3)
ZERO_BUBBLE = {"mesh.pp": 4} | under("pipeline", schedule_mode="ZBH1", accumulate_steps=8)
given(Compiled(STACK, 4), ZERO_BUBBLE, "pipeline", memory_limit_times=0.5)
given(
    Compiled(STACK, 4), ZERO_BUBBLE | {"pipeline.memory_limit_times": 2}, "pipeline", program_runtimes=[9, 1, 1, 34, 3]
)

given(GPT_ON_ONE, {}, "fused_passes", enable=True)
given(GPT_ON_ONE, {"fused_passes.enable": True}, "fused_passes", fused_passes_list=["fuse_gemm_epilogue"])


@auto.register_pass("without_tanh")
class WithoutTanh(auto.Pass):
    def apply(self, graph, context):
        rewriter = context.rewriter(graph)
        for op in rewriter:
            if op.kind == "tanh":
                rewriter.replace(op.result, op.args[0])
            else:
                rewriter.keep(op)
        return rewriter.finish()


given(TRAINED, {}, "", passes=["without_tanh"])

given(TRAINED, {}, "qat", enable=True)
given(
    TRAINED,
    {"qat.enable": True},
    "qat",
    channel_wise_abs_max=False,
    weight_bits=4,
    activation_bits=4,
    not_quant_pattern=["2"],
    algo=NoEffect("KL", "moving average"),
    onnx_format=NoEffect(False, "separate ops"),
)


def averages(settings):
    engine = engine_for(SMALL, settings)
    for batch in SMALL.batches([8, 8]):
        engine.step(*batch)
    with engine.ema_weights():
        return [value.tolist() for value in engine.state_dict().values()]


given(ONE_RANK, {}, "ema", enable=True)
given(averages, {"ema.enable": True}, "ema", decay=0.5, decay_type="threshold", exclude=["bias"])

given(profile, STAGE3, "profiler", enable=True)
given(profile, {"profiler.enable": True}, "profiler", trace_path="trace.json")


def technique(name, look, group, others, **shared):
    """The cases that all techniques have. Returns the strategy, and the names of its shared fields and its group."""
    own, one = (f"compression_training.{name}.{part}" for part in ("shared_parameters", "different_groups.NAME"))
    off = under(own, schedule_offset=0, **shared) | under(one, **group)
    base = off | under(own, enabled=True)
    given(look, off, own, enabled=True)
    given(look, base, own, schedule_offset=2)
    given(look, base, one, **others)
    return base, own, one


UNRELATED = {"modules": ["2"], "related_modules": NoEffect([["2"]], "only row, head and channel pruning")}
HALF, QUARTER = {"params__dense_ratio": 0.5}, {"params__dense_ratio": 0.25}

base, own, _ = technique(
    "weight_quantization",
    TRAINED,
    {"modules": ["0"], "params__start_bits": 6, "params__target_bits": 4},
    UNRELATED | under("params", start_bits=5, target_bits=6, quantization_period=3),
)
for in_forward in (False, True):
    rounding = base | under(own, quantize_weight_in_forward=in_forward)
    given(
        TRAINED,
        rounding,
        own,
        quantization_type="asymmetric",
        rounding="stochastic",
        quantize_groups=4,
        quantize_weight_in_forward=not in_forward,
        fp16_mixed_quantize__enabled=True,
    )
    given(
        TRAINED,
        rounding | under(own, fp16_mixed_quantize__enabled=True),
        own,
        fp16_mixed_quantize__quantize_change_ratio=0.3,
    )
given(TRAINED, base, own, quantizer_kernel=NoEffect(True, "one quantizer"))
given(log_of_training, base, own, quantize_verbose=True)

base, own, _ = technique(
    "activation_quantization", TRAINED, {"modules": ["0"], "params__bits": 4}, UNRELATED | {"params__bits": 3}
)
given(TRAINED, base, own, quantization_type="asymmetric", range_calibration="static")

base, own, _ = technique("sparse_pruning", TRAINED, {"modules": ["0"], **HALF}, UNRELATED | QUARTER)
given(TRAINED, base, own, method="topk", block_pattern=NoEffect("2:4", "for the method snip_momentum"))
given(TRAINED, base, own, method="snip_momentum")
given(
    TRAINED,
    under(own, enabled=True, method="snip_momentum", schedule_offset=1, schedule_offset_end=3, dense_ratio=0.5),
    own,
    block_pattern="2x2",
    dense_ratio=0.25,
    schedule_offset_stride=2,
    schedule_offset_end=2,
    excluded_modules=["2"],
)

for name, look, first, second, reader in (
    ("row_pruning", TRAINED, "0", "2", "2"),
    ("channel_pruning", Trained(CONV_TASK, 3), "0", "3", "3"),
):
    others = {"modules": [second], "related_modules": [[reader]], **QUARTER}
    base, own, _ = technique(name, look, {"modules": [first], **HALF}, others)
    given(look, base, own, method="topk")

HEADS = Trained(TINY_GPT, 3)
others = {"modules": ["mlp.down"], "related_modules": [["qkv"]], **QUARTER}
base, own, _ = technique("head_pruning", HEADS, {"modules": ["attn.out"], **HALF}, others, num_heads=4)
given(HEADS, base, own, method="l1", num_heads=8)

STUDENT = "compression_training.layer_reduction"
TWO_KEPT = under(STUDENT, enabled=True, keep_number_layer=2)
given(BLOCKS, under(STUDENT, keep_number_layer=2), STUDENT, enabled=True)
given(
    BLOCKS,
    TWO_KEPT,
    STUDENT,
    keep_number_layer=3,
    teacher_layer=[0, 2],
    other_module_name=NoEffect(["0"], "every layer"),
)
given(Compiled(TWO_LISTS), TWO_KEPT, STUDENT, module_name_prefix="b")


def leaves(section, prefix=""):
    """Every field's dotted name and description, those inside groups and lists too."""
    for name, field in section.model_fields.items():
        if inner := section_type(field.annotation):
            item = {list: "0.", dict: "NAME."}.get(get_origin(field.annotation), "")
            yield from leaves(inner, f"{prefix}{name}.{item}")
        else:
            yield prefix + name, field.description


FIELDS = dict(leaves(auto.Strategy))


def test_every_field_has_a_case():
    assert {case.field for case in CASES} | set(ON_RANKS) | SHOWN_ELSEWHERE == set(FIELDS)


def test_the_reference_says_which_fields_never_have_an_effect():
    effective = {case.field for case in CASES if case.reason is None} | set(ON_RANKS) | SHOWN_ELSEWHERE
    for field, text in FIELDS.items():
        if field in effective:
            assert not text.startswith("Accepted for"), field
        else:
            assert re.search("no effect|where there is a GPU", text), field


@cache
def _before(look, base):
    settings = json.loads(base)
    with logged() as notes:
        seen = look(settings)
    assert look(settings) == seen, "it differs from run to run, so a difference would show nothing"
    return seen, notes


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.field}={case.value}")
def test_a_field_has_an_effect_or_says_why_not(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, earlier_notes = _before(case.look, json.dumps(case.base))
    with logged() as notes:
        after = case.look(case.base | {case.field: case.value})
    about = rf"{re.escape(case.field)}( has|:) no effect"
    said = [note for note in notes if note not in earlier_notes and re.search(about, note)]
    if case.reason is None:
        assert after != before, "nothing changed"
        assert not said
    else:
        assert len(said) == 1 and case.reason in said[0], notes
        assert after == before, "the note is false"
