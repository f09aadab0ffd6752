"""The Strategy object: fields, assignment, rules and conversion."""

import copy
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from paths import ROOT

from autostrategy.errors import StrategyError
from autostrategy.strategy import AmpConfig, Strategy, field_paths
from autostrategy.strategy.reference import generated_files, json_schema

GROUP = {"params": {"start_bits": 8, "target_bits": 4}, "modules": ["fc"]}
RICH = {
    "seed": 3,
    "mesh": {"dp": 2, "pp": 2},
    "amp": {"enable": True, "level": "o2", "init_loss_scaling": 1e20, "custom_black_list": ["1e3", "nULL"]},
    "sharding": {"enable": True, "stage": 3, "degree": 8},
    "recompute": {"checkpoints": ["*", r"blocks\.\d"], "refined_ops_patterns": [{"main_ops": ["matmul"]}]},
    "offload": {"param": {"device": "nvme", "nvme_path": "/tmp/交换"}},
    "compression_training": {
        "weight_quantization": {"shared_parameters": {"enabled": True}, "different_groups": {"a.b": GROUP}}
    },
}


def refusal(action, *args):
    with pytest.raises(StrategyError) as caught:
        action(*args)
    return str(caught.value)


def compression(technique, shared, groups=None):
    return {"compression_training": {technique: {"shared_parameters": shared, "different_groups": groups}}}


def test_every_paddle_field_has_the_same_name_and_default():
    from paddle.distributed.auto_parallel import constants

    ours = Strategy().to_dict()
    assert len(constants._g_default_config) >= 14
    for category, defaults in constants._g_default_config.items():
        section = ours if category == "base" else ours[category]
        assert {name: section[name] for name in defaults} == defaults


def test_a_section_answers_as_paddles_does():
    from paddle.distributed.fleet import auto

    ours, theirs = Strategy().gradient_merge, auto.Strategy().gradient_merge
    for section in (ours, theirs):
        section.from_dict({"k_steps": 4})
    assert repr(ours) == repr(theirs)
    assert ours.to_dict() == theirs.to_dict()
    assert (ours.get("k_steps"), ours.get("absent", 9)) == (4, 9)


def test_defaults_of_the_added_sections():
    strategy = Strategy()
    assert strategy.timeout == 1800
    assert strategy.mesh.to_dict() == {"dp": None, "mp": 1, "pp": None, "ep": 1, "cp": 1, "sp": False}
    assert (strategy.offload.param.buffer_count, strategy.offload.optimizer.buffer_count) == (5, 4)
    techniques = strategy.compression_training
    assert techniques.weight_quantization.shared_parameters.schedule_offset == 0
    assert techniques.row_pruning.shared_parameters.schedule_offset == 1000
    assert techniques.head_pruning.shared_parameters.method == "topk"


@pytest.mark.parametrize("config", [None, RICH])
def test_every_form_loads_back_equal(config, tmp_path):
    strategy = Strategy(config)
    (tmp_path / "s.yaml").write_text(strategy.to_yaml(), encoding="utf-8")
    (tmp_path / "s.json").write_text(json.dumps(strategy.to_dict()))
    for source in (tmp_path / "s.yaml", tmp_path / "s.json", strategy.to_dict(), strategy):
        assert Strategy(source) == strategy
        assert Strategy(source).changed() == strategy.changed()
    assert pickle.loads(pickle.dumps(strategy)) == strategy
    assert strategy != Strategy({"seed": 99})


def test_to_yaml_holds_what_was_set_and_changed_what_differs():
    strategy = Strategy({"sharding": {"stage": 1}, "pipeline": None})
    strategy.seed = 0
    strategy.amp.custom_white_list.append("exp")
    assert strategy.to_yaml() == "seed: 0\namp:\n  custom_white_list:\n  - exp\nsharding:\n  stage: 1\n"
    assert strategy.changed() == {"seed": 0, "amp.custom_white_list": ["exp"]}
    assert Strategy().changed() == {}


def test_field_paths_are_the_leaves():
    paths = field_paths()
    assert {"timeout", "offload.param.device", "compression_training.row_pruning.different_groups"} < set(paths)
    assert "offload.param" not in paths


@pytest.mark.parametrize("duplicate", [copy.deepcopy, Strategy])
def test_copies_share_nothing(duplicate):
    original = Strategy(RICH)
    other = duplicate(original)
    other.amp.custom_black_list.append("exp")
    other.recompute.refined_ops_patterns[0].num = 5
    assert original == Strategy(RICH)
    assert refusal(setattr, other.mesh, "mp", 0) == "mesh.mp: expected an integer >= 1, got 0"


@pytest.mark.parametrize(
    ("section", "name", "given", "stored"),
    [
        ("amp", "level", "O2", "o2"),
        ("amp", "dtype", "BF16", "bfloat16"),
        ("amp", "dtype", np.dtype("float16"), "float16"),
        ("amp", "enable", "True", True),
        ("amp", "enable", np.bool_(True), True),
        ("amp", "incr_every_n_steps", "1e3", 1000),
        ("amp", "init_loss_scaling", 8, 8.0),
        ("amp", "custom_black_list", {"sum", "exp"}, ["exp", "sum"]),
        ("amp", "custom_black_list", "exp", ["exp"]),
        ("sharding", "stage", np.int64(2), 2),
        ("sharding", "tuning_range", (0, "3"), [0, 3]),
        ("pipeline", "schedule_mode", "fthenb", "FThenB"),
        ("recompute", "checkpoints", [SimpleNamespace(name="fc_0.tmp_1"), "*"], ["fc_0.tmp_1", "*"]),
        ("profiler", "trace_path", Path("trace.json"), "trace.json"),
        ("mesh", "dp", "None", None),
    ],
)
def test_values_are_normalized(section, name, given, stored):
    target = getattr(Strategy(), section)
    setattr(target, name, given)
    assert repr(getattr(target, name)) == repr(stored)


@pytest.mark.parametrize(
    ("section", "name", "given", "message"),
    [
        ("sharding", "stage", 4, "sharding.stage: expected an integer >= 1 and <= 3, got 4"),
        ("sharding", "stage", True, "got true"),
        ("sharding", "stage", 1.5, "got 1.5"),
        ("sharding", "stage", None, "got no value"),
        ("sharding", "stgae", 2, 'sharding.stgae: unknown field; did you mean "stage"?'),
        ("sharding", "k_steps", 2, 'did you mean "gradient_merge.k_steps"?'),
        ("sharding", "partition_algor", "greedy", 'did you mean "greedy_even"?'),
        ("amp", "enable", 2, "expected true or false"),
        ("amp", "incr_ratio", True, "expected a number"),
        ("amp", "init_loss_scaling", float("inf"), "expected a number > 0"),
        ("amp", "init_loss_scaling", 10**400, "expected a number > 0"),
        ("amp", "custom_white_list", ["exp", 3], "got 3 in the list"),
        ("recompute", "checkpoints", ["*.fc"], '"*.fc" is not a regular expression'),
        ("recompute", "refined_ops_patterns", [{"main_op": []}], "patterns.0.main_op: unknown field"),
        ("recompute", "refined_ops_patterns", {"main_ops": []}, "expected a list of mappings"),
        ("offload", "param", {"pin_memory": True, "device": "gpu"}, "offload.param.device: expected one of"),
        ("offload", "param", True, 'offload.param: expected fields such as "device: ..."'),
    ],
)
def test_a_refused_assignment_changes_nothing(section, name, given, message):
    strategy = Strategy()
    assert message in refusal(setattr, getattr(strategy, section), name, given)
    assert strategy.to_yaml() == "{}\n"


def test_reading_a_misspelt_field_suggests_the_right_one():
    with pytest.raises(AttributeError, match='did you mean "sharding"'):
        _ = Strategy().shardng


def test_assigning_a_section_replaces_it_and_from_dict_merges():
    strategy = Strategy({"amp": {"level": "o2"}, "sharding": {"degree": 2}})
    held = strategy.sharding
    strategy.amp = AmpConfig({"enable": True})
    strategy.mesh = {"mp": 2}
    strategy.from_dict({"sharding": {"stage": 2}})
    refusal(strategy.from_dict, {"seed": 1, "mesh": {"mp": 0}})
    assert held is strategy.sharding
    assert strategy.changed() == {"mesh.mp": 2, "amp.enable": True, "sharding.stage": 2, "sharding.degree": 2}


def test_other_spellings():
    strategy = Strategy(
        {
            "sharding": {"enable": True, "segment_broadcast_MB": 0.5},
            "offload": {"offload_optimizer": {"device": "cpu", "pipeline_write": True}},
            "activation_checkpointing": {"partitioned_activations": True},
        }
    )
    strategy.dp_optimization.overlap_comm_calc = False
    assert strategy.sharding.comm_buffer_size_MB == strategy.sharding.segment_broadcast_MB == 0.5
    assert strategy.offload.optimizer.pipeline
    assert strategy.activation_checkpointing.partition_activations
    assert not strategy.dp_optimization.overlap_comm_cacl
    both = {"overlap_comm_cacl": True, "overlap_comm_calc": False}
    assert 'duplicate of "overlap_comm_cacl"' in refusal(Strategy, {"dp_optimization": both})


def test_check_validates_edits_made_in_place():
    strategy = Strategy()
    strategy.recompute.refined_ops_patterns.append({"main_ops": ["matmul"], "num": "2"})
    strategy.recompute.checkpoints.append(SimpleNamespace(name="fc"))
    strategy.check()
    assert strategy.recompute.refined_ops_patterns[0].num == 2
    assert strategy.recompute.checkpoints == ["fc"]
    strategy.amp.custom_white_list.append(["exp"])
    assert refusal(strategy.check).startswith("amp.custom_white_list: expected a list of strings")


def test_rules_wait_for_check():
    strategy = Strategy()
    strategy.offload.param.device = "nvme"
    assert len(refusal(strategy.check).splitlines()) == 2
    strategy.offload.param.nvme_path = "/tmp/swap"
    strategy.sharding.stage = 3
    strategy.sharding.enable = True
    strategy.check()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mesh": {"pp": 2}, "pipeline": {"pp_degree": 4}}, "mesh.pp: is 2, but pipeline.pp_degree is 4"),
        ({"offload": {"optimizer": {"device": "cpu"}}}, "needs sharded optimizer state"),
        ({"amp": {"custom_white_list": ["exp"], "custom_black_list": ["exp"]}}, "exp is in custom_white"),
        ({"tuning": {"profile_start_step": 5}}, "comes after profile_end_step"),
        ({"recompute": {"refined_ops_patterns": [{"num": 1}]}}, "main_ops: required"),
        (compression("row_pruning", {"enabled": True}), "different_groups: required when enabled"),
        (compression("row_pruning", {}, {"a": {}}), "a.params.dense_ratio: required"),
        (compression("head_pruning", {"enabled": True}), "num_heads: required"),
        (compression("sparse_pruning", {"schedule_offset_end": 5}), "raise it to 1000 or more"),
        (compression("sparse_pruning", {"block_pattern": "4:2"}), "expected a block such as 4x1"),
        (
            compression("weight_quantization", {}, {"a": {"params": {"start_bits": 4, "target_bits": 8}}}),
            "target_bits: is above start_bits",
        ),
        ({"compression_training": {"layer_reduction": {"enabled": True}}}, "teacher_layer: required"),
        ({"timeout": 0}, "timeout: expected a number > 0, got 0"),
        ({"sharding.stage": 2}, 'nest "stage" under "sharding"'),
        (3, "expected a path, a dict or a Strategy, got 3"),
    ],
)
def test_refused_on_load(config, message):
    assert message in refusal(Strategy, config)


def test_snip_momentum_needs_no_groups():
    strategy = Strategy(compression("sparse_pruning", {"enabled": True, "method": "snip_momentum"}))
    assert strategy.compression_training.sparse_pruning.different_groups == {}


def test_a_dict_that_contains_itself_is_refused():
    config = {}
    config["amp"] = config
    assert "contain themselves" in refusal(Strategy, config)


def test_override_is_all_or_nothing():
    strategy = Strategy()
    strategy.override(["sharding.stage=2", "amp.custom_black_list=[exp, sum]", "mesh={mp: 2}"])
    expected = {"mesh.mp": 2, "amp.custom_black_list": ["exp", "sum"], "sharding.stage": 2}
    assert strategy.changed() == expected
    assert strategy.where("sharding.stage") == "sharding.stage"
    assert refusal(strategy.override, ["seed=1", "stage", "mesh.mp=0"]).splitlines() == [
        "--set stage: expected FIELD=VALUE, such as sharding.stage=2",
        "--set mesh.mp=0: mesh.mp: expected an integer >= 1, got 0",
    ]
    assert refusal(strategy.override, ["seed=[1"]).startswith("--set seed=[1: not valid YAML")
    flag = "offload.param.device=cpu"
    assert refusal(strategy.override, [flag]).startswith(f"--set {flag}: offload.param.device: needs")
    assert strategy.changed() == expected


@pytest.mark.parametrize("name", ["docs/fields.md", "configs/strategy.schema.json"])
def test_generated_files_are_current(name):
    current = (ROOT / name).read_text(encoding="utf-8") == generated_files()[name]
    assert current, "run python -m autostrategy.strategy.reference"


def test_the_editor_schema_agrees_with_the_loader():
    schema = json_schema()
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for good in (RICH, Strategy(RICH).to_dict(), {"_base_": "a.yaml", "amp": {"level": "O2"}, "mesh": None}):
        validator.validate(good)
    for bad in ({"sharding": {"stage": 4}}, {"sharding": {"stgae": 1}}, {"amp": {"level": "o4"}}):
        assert not validator.is_valid(bad)
