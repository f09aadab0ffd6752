"""Other tools' configs as strategies: recognition, mappings, notes and refusals."""

import contextlib
import copy
import json
import pickle
import re
import subprocess
import sys

import pytest
import yaml
from foreign_configs import SAMPLES, each_value_replaced

from autostrategy import cli
from autostrategy.errors import StrategyError
from autostrategy.strategy import Strategy

ZERO = {"sharding.enable": True, "sharding.degree": 65536}
BF16 = {"amp.enable": True, "amp.dtype": "bfloat16", "amp.level": "o2"}
FP16 = {"amp.enable": True, "amp.level": "o2"}
AVERAGED = {"ema.enable": True, "ema.decay": 0.9998, "ema.decay_type": "threshold"}
SCALER = {"amp.incr_every_n_steps": 2000, "amp.decr_every_n_nan_or_inf": 1, "amp.decr_ratio": 0.5}
UNSCALED = {"amp.init_loss_scaling": 1, "amp.use_dynamic_loss_scaling": False}
FSDP = ZERO | {"sharding.enable_overlap": True, "sharding.stage": 3}
STAGED = {"mesh.mp": 2, "mesh.pp": 2, "pipeline.enable": True, "pipeline.accumulate_steps": 4}
MERGED = {"gradient_merge.enable": True, "gradient_merge.k_steps": 3}
# fmt: off
EXPECTED = {
    "deepspeed.json": ZERO | MERGED | {
        "amp.enable": True, "amp.level": "o2", "amp.init_loss_scaling": 1024, "amp.incr_every_n_steps": 250,
        "amp.decr_ratio": 0.5, "sharding.stage": 2, "sharding.enable_overlap": True,
        "sharding.grad_bucket_size_numel": 3_000_000, "offload.optimizer.device": "cpu", "recompute.enable": True,
        "activation_checkpointing.number_checkpoints": 2,
    },
    "neox.yml": ZERO | BF16 | STAGED | {
        "recompute.enable": True, "activation_checkpointing.number_checkpoints": 2,
        "activation_checkpointing.partition_activations": True,
    },
    "fleetx.yaml": MERGED | {
        "seed": 7, "mesh.dp": 4, "amp.enable": True, "amp.level": "o2", "amp.init_loss_scaling": 512,
        "amp.custom_black_list": ["reduce_sum"], "sharding.enable": True, "sharding.stage": 3, "sharding.degree": 2,
        "recompute.enable": True, "recompute.no_recompute_segments": [1],
    },
    "paddlenlp.json": BF16 | STAGED | {
        "sharding.enable": True, "sharding.degree": 2, "sharding.enable_overlap": True,
        "pipeline.vpp_degree": 2, "pipeline.schedule_mode": "VPP",
    },
    "erniekit.yaml": BF16 | STAGED | {"seed": 5, "recompute.enable": True},
    "trainer_args.yaml": BF16 | STAGED | {"mesh.sp": True, "recompute.enable": True},
    "pretraining.yaml": MERGED | FP16 | {
        "seed": 7, "mesh.dp": 4, "amp.init_loss_scaling": 512, "sharding.enable": True, "sharding.stage": 2,
        "sharding.degree": 2, "recompute.enable": True,
    },
    "paddleclas.yaml": (
 MERGED | FP16 | SCALER | {"amp.init_loss_scaling": 128, "amp.use_promote": False, "sync_batch_norm": True}
),
    "paddleocr.yml": FP16 | UNSCALED | {"amp.custom_black_list": ["softmax"]},
    "paddledetection.yml": FP16 | SCALER | {"amp.init_loss_scaling": 1024, "amp.use_master_grad": True} | AVERAGED,
    "accelerate.yaml": ZERO | BF16 | MERGED | {"sharding.stage": 2, "offload.optimizer.device": "cpu"},
}

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
SPELLINGS = [
    ({"zero_optimization": True}, ZERO),
    ({"zero_optimization": {"stage": "auto", "overlap_comm": True}}, {}),
    ({"zero_optimization ": {"stage": 1.0, "_comment": "x", "mics_shard_size": 4}}, ZERO | {"sharding.degree": 4}),
    ({"zero_optimization": {"stage": 1, "offload_param": {"device": "cpu"}}}, ZERO),
    (
        {"zero_optimization": {"stage": 3, "cpu_offload_params": True, "cpu_offload_use_pin_memory": True,
                               "reduce_bucket_size": 5e8}},
        ZERO | {"sharding.stage": 3, "sharding.enable_overlap": True, "offload.param.device": "cpu",
                "offload.param.pin_memory": True},
    ),
    ({"bfloat16": {"enabled": True, "loss_scale": 8}, "data_types": {"grad_accum_dtype": "fp32"}},
     BF16 | {"amp.use_master_grad": True}),
    ({"fp16": {"enabled": True, "loss_scale": 128, "hysteresis": 5}},
     {"amp.enable": True, "amp.level": "o2", "amp.init_loss_scaling": 128, "amp.use_dynamic_loss_scaling": False}),
    ({"fp16": {"enabled": False, "loss_scale_window": 5}}, {}),
    ({TOTAL: 8, "amp": {"enabled": True, "opt_level": "O3"}}, {"amp.enable": True, "amp.level": "o3"}),
    ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, {"amp.enable": True, "amp.dtype": "bfloat16"}),
    ({"tensor_parallel": {"autotp_size": 2}, "pipeline": {"stages": 2}, STEPS: 4}, STAGED),
    ({TOTAL: 8, "activation_checkpointing": {"profile": False, "number_checkpoints": None}},
     {"recompute.enable": True}),
    ({STEPS: 3}, MERGED),
    ({TOTAL: 24, MICRO: 4}, {"pipeline.enable": True, "pipeline.micro_batch_size": 4}),
    ({TOTAL: 3, MICRO: 1}, MERGED),
    ({TOTAL: 24, MICRO: 4, "data_parallel_size": 2}, MERGED | {"mesh.dp": 2}),
    ({"Engine": {"mix_precision": {"level": "o1"}}}, {"amp.enable": True}),
    ({"Engine": {"mix_precision": {"enable": False, "level": "o2"}}}, {}),
    ({"Model": {"module": "GPTModule"}, "Distributed": {"dp_degree": 2, "sharding": {"sharding_degree": 2}}},
     {"mesh.dp": 4, "sharding.enable": True, "sharding.degree": 2}),
    ({"do_train": True, "sharding": "stage2 offload", "recompute": 0.0},
     ZERO | {"sharding.stage": 2, "offload.optimizer.device": "cpu"}),
    ({"sharding": "stage1", "sharding_parallel_degree": 1, "tensor_parallel_degree": -1}, {}),
    ({STEPS: 3, "activation_checkpointing": {"number_checkpoints": False}}, MERGED | {"recompute.enable": True}),
    ({"zero_optimization": {"stage": 1, "stage3_param_persitance_threshold": 9, "allgather_size": 9}}, ZERO),
    ({"gradient_clipping": False, "optimizer": "Adam", "scheduler": "cosine"}, {}),
    ({"gradient_clipping": -1}, {}),
    ({"fp16": {"enabled": True, "hysteresis": 0, "max_loss_scale": 8, "initial_scale_power": 15}},
     {"amp.enable": True, "amp.level": "o2", "amp.decr_every_n_nan_or_inf": 1, "amp.decr_ratio": 0.5}),
    ({"train-iters": 9, "autotuning_config": {"enabled": True}}, {"tuning.enable": True}),
    ({"Global": {"accumulate_steps": 3, "mix_precision": {"enable": True, "dtype": "bfloat16"}}}, MERGED | BF16),
    ({"Engine": {"use_recompute": True}, "Data": {"batch_size": {"local_batch_size": 6, "micro_batch_size": 2}}},
     MERGED | {"recompute.enable": True}),
    ({"Engine": {"mix_precision": {"level": "O0"}}, "Data": {"batch_size": 8}}, {}),
    ({"fp16": True, "fp16_opt_level": "O0", TOTAL: 8, "offload": False}, {}),
    ({"output_dir": "out", "sharding": "stage1", "tensorwise_offload_optimizer": True},
     ZERO | {"offload.optimizer.device": "cpu"}),
    ({"do_train": True, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, STEPS: 4,
      "sharding": "stage1", "sharding_parallel_size": 2, "recompute_method": "uniform"},
     STAGED | {"sharding.enable": True, "sharding.degree": 2, "recompute.enable": True}),
    ({"compute_type": "fp16", "bf16": True, "scale_loss": 8}, {"amp.enable": True, "amp.init_loss_scaling": 8}),
    ({"compute_type": "float32", "batch_size": 1, "patch_size": 14, "pp_sharding_comm_overlap": True}, {}),
    ({"compute_type": "float32", "bf16": True}, {}),
    ({"compute_type": "wint8", "fp16_opt_level": "O2"}, BF16),
    ({"do_train": True, "train_dataset_type": "erniekit", "fp16_opt_level": "O2"}, BF16),
    ({"do_train": True, "sharding": "stage1", "stage1_overlap": True, "split_backward": True},
     ZERO | {"sharding.enable_overlap": True}),
    ({"trainer_args": {"global_batch_size": 24, "per_device_train_batch_size": 4}},
     {"pipeline.enable": True, "pipeline.micro_batch_size": 4}),
    ({"training_args": {STEPS: 3}, "data_args": {"split": "9,1"}}, MERGED),
    ({"ds_config": {"zero_optimization": {"stage": 1}}, "epochs": 3}, ZERO),
    ({"train_iters": 9, "deepspeed_extra_args": {"bf16": {"enabled": True}}}, BF16),
    ({"Global": {}, "AMP": {"level": "O1"}}, {"amp.enable": True} | UNSCALED),
    ({"AMP": {"use_pure_fp16": True}}, FP16 | UNSCALED),
    ({"Arch": {}, "AMP": {"use_amp": False, "level": "O2"}}, {}),
    ({"Architecture": {}, "AMP": {"level": "O2"}}, FP16 | UNSCALED),
    ({"Global": {"use_amp": True, "amp_dtype": "bfloat16", "scale_loss": 8}}, BF16),
    ({"amp": True, "amp_level": "O2", "init_loss_scaling": 8}, FP16 | SCALER | {"amp.init_loss_scaling": 8}),
    ({"architecture": "YOLOv3", "amp_level": "O2"}, {}),
    ({"distributed_type": "MULTI_NPU", "mixed_precision": "fp16"},
     SCALER | {"amp.enable": True, "amp.init_loss_scaling": 65536}),
    ({"distributed_type": False, "mixed_precision": False, "deepspeed_config": {"zero_stage": 3}}, {}),
    ({"distributed_type": "DEEPSPEED"}, ZERO | {"sharding.stage": 2}),
    ({"distributed_type": "FSDP", "mixed_precision": "fp8"}, FSDP | BF16),
    ({"fsdp_config": {"fsdp_sharding_strategy": 2, "fsdp_activation_checkpointing": True}},
     FSDP | {"sharding.stage": 2, "recompute.enable": True}),
    ({"fsdp_config": {"sharding_strategy": "HYBRID_SHARD"}, "num_processes": 8, "num_machines": 2},
     FSDP | {"sharding.degree": 4}),
    ({"fsdp_config": {"fsdp_sharding_strategy": "NO_SHARD", "fsdp_offload_params": True}}, {}),
    ({"fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": False}}, FSDP | {"sharding.stage": 2}),
    ({"fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": True},
      "parallelism_config": {f"parallelism_config_{axis}_size": 2 for axis in ("tp", "dp_shard", "dp_replicate")}},
     FSDP | {"mesh.dp": 4, "mesh.mp": 2, "sharding.degree": 2, "offload.param.device": "cpu",
             "offload.optimizer.device": "cpu"}),
    ({"megatron_lm_config": {"megatron_lm_tp_degree": 2, "megatron_lm_pp_degree": 2, "megatron_lm_num_micro_batches": 4,
                             "megatron_lm_use_distributed_optimizer": True}}, STAGED | ZERO),
]

REFUSED = [
    ({TOTAL: 10, MICRO: 2, STEPS: 2}, r"train_batch_size: 10 is not a multiple of .*gpu \(2\) x .*steps \(2\)"),
    ({TOTAL: 8, MICRO: 2, STEPS: 1, "data_parallel_size": 2}, "8 is not equal to"),
    ({TOTAL: 8, "zero_optimisation": {"stage": 2}}, 'zero_optimisation: .*did you mean "zero_optimization"'),
    ({"zero_optimisation": {"stage": 2}}, "did you mean DeepSpeed's \"zero_optimization\""),
    ({"zero_optimization": {"stgae": 2}}, 'zero_optimization.stgae: .*did you mean "stage"'),
    ({"zero_optimization": {"stage": 2, "offload_optimiser": {}}}, 'did you mean "offload_optimizer"'),
    ({TOTAL: 8, "fp16": {"enable": True}}, 'fp16.enable: .*did you mean "enabled"'),
    ({TOTAL: 8, "fp16": True}, 'fp16: expected keys such as "enabled", got true'),
    ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage: expected an integer >= 0 and <= 3, got 4"),
    ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "bf16.enabled: fp16 is enabled too"),
    ({"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "nvme"}}}, "nvme needs a folder"),
    ({"model_parallel_size": 1, "precision": "bfloat16", "fp16": {"enabled": True}}, "precision: contradicts fp16"),
    ({"Global": {"global_batch_size": 8, "local_batch_size": 2}, "Distributed": {"dp_degree": 2}}, "8 is not local"),
    ({"Global": {"local_batch_size": 3, "micro_batch_size": 2}}, "2 does not divide the local batch of 3"),
    ({"Distributed": {"mp_degre": 2}}, 'did you mean "mp_degree"'),
    ({"Model": {"use_recomptue": True}}, 'did you mean "use_recompute"'),
    ({"do_train": True, "tensor_paralel_degree": 2}, 'did you mean "tensor_parallel_degree"'),
    ({"do_train": True, "sharding": "stage4"}, "sharding: expected stage1, stage2 or stage3"),
    ({"compute_type": "bf61"}, 'compute_type: expected one of .*did you mean "bf16"'),
    ({"trainer_args": {"tensor_paralel_degree": 2}}, 'did you mean "tensor_parallel_degree"'),
    ({"Arch": {}, "AMP": {"level": "O4"}}, "AMP.level: expected one of o1, o2"),
    ({"Arch": {}, "AMP": {"scale_los": 8}}, 'did you mean "scale_loss"'),
    ({"Architecture": {}, "Global": {"use_apm": True}}, 'did you mean "use_amp"'),
    ({"distributed_type": "DEEPSPED"}, 'distributed_type: expected one of .*did you mean "DEEPSPEED"'),
    ({"deepspeed_config": {"zero_stage": 4}}, "deepspeed_config.zero_stage: expected an integer"),
    ({"deepspeed_config": {"zero_stgae": 3}}, 'did you mean "zero_stage"'),
    ({"deepspeed_config": {"deepspeed_config_file": "absent.json"}}, "absent.json: no such file"),
    ({"fsdp_config": {"fsdp_sharding_strategy": "FULL"}}, "expected one of FULL_SHARD"),
]

OURS_WITH_A_SLIP = [
    {"Tuning": {"enable": True}},
    {"seed": 1, "fp16": True},
    {"AMP": {"enable": False}},
    {"seed": 1, "mixed_precision": "bf16"},
    {"mesh": {"mp": 2}, "trainer_args": {"bf16": True}},
    {"amp": {"enabled": True}},
    {"sharding": {"stage": 2}, "gradient_clipping": 1.0},
    {"shardng": {"stage": 2}, "gradient_clipping": 1.0},
    {"amp": {"level": "o2"}, "max_grad_norm": 1.0},
    {"mesh": {"mp": 2}, "Model": {}},
    {"pipeline": {"accumulate_steps": 2}, STEPS: 2},
    {"_base_": str(SAMPLES / "deepspeed.json"), "shardng": {"stage": 3}},
    {"_base_": str(SAMPLES / "fleetx.yaml"), "msh": {"mp": 2}},
]
# fmt: on


@pytest.mark.parametrize("name", EXPECTED)
def test_samples_as_files_and_as_dicts(name):
    assert Strategy(SAMPLES / name).changed() == EXPECTED[name]
    assert Strategy(yaml.safe_load((SAMPLES / name).read_text())).changed() == EXPECTED[name]


@pytest.mark.parametrize(("config", "expected"), SPELLINGS)
def test_spellings(config, expected):
    assert Strategy(config).changed() == expected


@pytest.mark.parametrize(("config", "message"), REFUSED)
def test_refusals(config, message):
    with pytest.raises(StrategyError, match=message):
        Strategy(config)


@pytest.mark.parametrize("config", OURS_WITH_A_SLIP)
def test_our_own_file_with_a_slip_is_not_taken_for_a_foreign_one(config):
    with pytest.raises(StrategyError, match="unknown field"):
        Strategy(config)


def test_compression_keeps_only_what_is_enabled():
    groups = {"g": {"params": {"start_bits": 8, "target_bits": 4}, "modules": ["fc"]}}
    on = {"shared_parameters": {"enabled": True}, "different_groups": groups}
    mixed = {"enabled": True, "rounding": "auto", "fp16_mixed_quantize": {"quantize_change_ratio": 0.5}}
    theirs = {
        "weight_quantization": on | {"shared_parameters": mixed},
        "row_pruning": {"shared_parameters": {"enabled": False, "method": "topk"}},
    }
    ours = Strategy({"compression_training": {"weight_quantization": on}})
    assert Strategy({TOTAL: 8, "compression_training": theirs}) == ours


def test_the_retired_quantize_training_block():
    block = {"enabled": True, "quantize_bits": {"start_bits": 10}, "quantize_algo": {"q_type": "asymmetric"}}
    section = Strategy({"quantize_training": block}).compression_training.weight_quantization
    assert (section.shared_parameters.enabled, section.shared_parameters.quantization_type) == (True, "asymmetric")
    params = section.different_groups["all"].params
    assert (params.start_bits, params.target_bits) == (10, 8)


def test_notes_account_for_the_rest_with_lines():
    notes = "\n".join(Strategy(SAMPLES / "deepspeed.json").notes)
    for text in (
        "48 = 4 x 3 x 4; pass batch_size=48",
        "deepspeed.json:5: gradient_clipping: not applied",
        'deepspeed.json:8: bf16.enabled: "auto" takes our default',
        "deepspeed.json:13: zero_optimization.contiguous_gradients: not converted",
        "offload_optimizer.nvme_path: not converted: it applies only to nvme",
        "zero_optimization.offload_param: not converted: switched off",
        "steps_per_print: not converted",
    ):
        assert text in notes


def test_unknown_and_misplaced_keys_are_listed():
    assert Strategy({"zero_optimization": {"stage": 1, STEPS: 4}, "invented_next_year": 1}).notes == (
        "invented_next_year: not converted: not a key of DeepSpeed's that is known here",
        f"zero_optimization.{STEPS}: not converted: DeepSpeed reads it only as {STEPS}",
    )


def test_a_misplaced_block_is_told_its_place():
    (note,) = Strategy({"zero_optimization": {"stage": 1}, "offload_param": {"device": "cpu"}}).notes
    assert note.endswith("DeepSpeed reads it only as zero_optimization.offload_param")


def test_the_optimizer_of_an_early_paddlefleetx_file():
    rate = {"decay_steps": 40, "warmup_rate": 0.25, "max_lr": 0.5}
    notes = "\n".join(Strategy({"Optimizer": {"adam_beta2": 0.95, "grad_clip": 2.0, "lr": rate}}).notes)
    assert all(text in notes for text in ("beta2=0.95", "ClipGradByGlobalNorm(2.0)", "CosineAnnealingDecay(0.5, 30,"))


def test_notes_travel_with_the_strategy_but_are_not_part_of_its_value():
    strategy = Strategy(SAMPLES / "deepspeed.json")
    assert strategy.notes and isinstance(strategy.notes, tuple)
    for twin in (Strategy(strategy), copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy))):
        assert twin.notes == strategy.notes
    plain = Strategy(strategy.to_dict())
    assert (plain, plain.notes) == (strategy, ())
    assert strategy.where("sharding.stage").endswith("deepspeed.json:10: sharding.stage")


def test_inheritance(tmp_path):
    ours = Strategy({"_base_": str(SAMPLES / "deepspeed.json"), "mesh": {"mp": 2}}, overrides=["sharding.stage=3"])
    assert ours.changed() == EXPECTED["deepspeed.json"] | {"mesh.mp": 2, "sharding.stage": 3}
    base = {"_base_": str(SAMPLES / "fleetx.yaml")}
    assert Strategy(base | {"Global": {"micro_batch_size": 3}}).gradient_merge.k_steps == 2
    assert Strategy(base | {"Tuning": {"enable": True}}).tuning.enable
    assert not Strategy(base | {"Engine": {"_inherited_": False}}).amp.enable


def test_the_last_of_a_duplicate_key_counts(tmp_path):
    (tmp_path / "c.yaml").write_text("Distributed:\n  mp_degree: 2\n  mp_degree: 4\n")
    strategy = Strategy(tmp_path / "c.yaml")
    assert strategy.mesh.mp == 4
    assert strategy.notes[0].endswith("c.yaml:3: Distributed.mp_degree: set more than once; the last value counts")


def test_accelerate_fills_in_the_deepspeed_file_that_it_names(tmp_path):
    theirs = {"zero_optimization": {"stage": 1}, STEPS: "auto", "bf16": {"enabled": "auto"}, "steps_per_print": 5}
    (tmp_path / "ds.json").write_text(json.dumps(theirs))
    plugin = {"deepspeed_config_file": "ds.json", "zero_stage": 3, STEPS: 3}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"mixed_precision": "bf16", "deepspeed_config": plugin}))
    strategy = Strategy(tmp_path / "a.yaml")
    assert strategy.changed() == ZERO | BF16 | MERGED
    notes = "\n".join(strategy.notes)
    assert "deepspeed_config.zero_stage: not converted" in notes and "ds.json:1: steps_per_print" in notes


def test_paddledetections_bases_and_tags(tmp_path):
    (tmp_path / "runtime.yml").write_text("amp: true\n")
    (tmp_path / "data.yml").write_text("EvalDataset: !COCODataSet\n  size: !!python/tuple [8, 8]\nTest: !ImageFolder\n")
    (tmp_path / "rate.yml").write_text("LearningRate:\n  schedulers:\n  - !CosineDecay {max_epochs: 9}\n")
    (tmp_path / "c.yml").write_text("_BASE_: [runtime.yml, data.yml, rate.yml]\namp_level: O2\n")
    (tmp_path / "s.yaml").write_text("_base_: c.yml\nmesh: {mp: 2}\n")
    strategy = Strategy(tmp_path / "s.yaml")
    assert strategy.changed() == FP16 | SCALER | {"amp.init_loss_scaling": 1024, "mesh.mp": 2}
    assert "9 * steps_per_epoch" in "".join(strategy.notes)
    (tmp_path / "s.yaml").write_text("_base_: c.yml\nmesh: !Mesh {mp: 2}\n")
    with pytest.raises(StrategyError, match=r"s.yaml:2: the tag !Mesh is not allowed"):
        Strategy(tmp_path / "s.yaml")


def test_a_part_of_a_paddleclas_config_overrides_its_base():
    config = {"_base_": str(SAMPLES / "paddleclas.yaml"), "Global": {"seed": 3}, "AMP": {"level": "O1"}}
    strategy = Strategy(config)
    assert (strategy.seed, strategy.amp.level, strategy.amp.init_loss_scaling) == (3, "o1", 128)


def test_a_key_in_two_blocks_is_noted():
    strategy = Strategy({"model_args": {"seed": 1}, "trainer_args": {"seed": 2}})
    assert (strategy.seed, strategy.notes) == (2, ("seed: set more than once; the last value counts",))


def test_an_unknown_key_that_sounds_like_a_strategys_gets_a_note_of_its_own():
    config = {"do_train": True, "fsdp": "full_shard", "extras": {"amp": {"level": "O2"}, "use_fp8": False, "ramp": 1}}
    (note,) = [note for note in Strategy(config).notes if "may bear on" in note]
    assert note.startswith("fsdp, extras.amp: not converted")


def _each_key_removed(config):
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from (((key, *path), config | {key: rest}) for path, rest in _each_key_removed(value))
        else:
            yield (key,), {name: other for name, other in config.items() if name != key}


# Keys of the samples that say what would hold without them.
REDUNDANT = {
    *("mp_degree", "global_batch_size", "sequence_parallel", "loss_scale", "profile", "use_amp"),
    *("distributed_type", "offload_param_device", "zero_stage"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_every_key_has_an_effect_or_a_note(name):
    config = yaml.safe_load((SAMPLES / name).read_text())
    whole = Strategy(config)
    named = {word for note in whole.notes for word in re.findall(r"\w+", note.partition(": ")[0])}
    silent = set()
    for path, rest in _each_key_removed(config):
        path = [key.replace("-", "_") for key in path]
        with contextlib.suppress(StrategyError):
            if named.isdisjoint(path) and (without := Strategy(rest)) == whole and without.notes == whole.notes:
                silent.add(path[-1])
    assert silent <= REDUNDANT


@pytest.mark.parametrize("name", EXPECTED)
def test_a_value_of_any_shape_loads_or_is_refused_in_words(name):
    refused = 0
    for other in ("auto", None, [{}], -3):
        for config in each_value_replaced(yaml.safe_load((SAMPLES / name).read_text()), other):
            try:
                Strategy(config)
            except StrategyError:
                assert other not in ("auto", None) or name != "deepspeed.json", json.dumps(config)
                refused += 1
    assert refused


@pytest.mark.parametrize("name", EXPECTED)
def test_the_commands(name, tmp_path, capsys):
    def run(*args):
        with pytest.raises(SystemExit) as caught:
            cli.main([*args, str(SAMPLES / name)])
        assert caught.value.code == 0
        return capsys.readouterr()

    strategy, (out, err) = Strategy(SAMPLES / name), run("convert")
    (tmp_path / "s.yaml").write_text(out)
    assert Strategy(tmp_path / "s.yaml") == strategy
    assert err.splitlines() == [f"note: {note}" for note in strategy.notes]
    out, err = run("check")
    assert out.endswith(": ok\n") and "autostrategy convert" in err


def test_converters_load_only_when_needed_and_without_paddle():
    code = (
        "import sys; from autostrategy.strategy import Strategy; Strategy({'seed': 1});"
        "assert 'autostrategy.strategy.convert' not in sys.modules; Strategy({'zero_optimization': True});"
        "print(sorted({'paddle', 'numpy', 'autostrategy.strategy.convert'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "['autostrategy.strategy.convert']\n"
