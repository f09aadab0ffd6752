"""Other tools' context and expert degrees: the mesh and the batch that they mean, and what is said of the rest."""

import json

import pytest

from autostrategy.errors import StrategyError
from autostrategy.strategy import Strategy

ZERO = {"zero_optimization": {"stage": 3}}
BATCH = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
TRAINER = {"do_train": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
SHARDED = TRAINER | {"sharding": "stage1", "sharding_parallel_degree": 4, "data_parallel_degree": 1}


def autoep(size, **more):
    return {"expert_parallel": {"enabled": True, "autoep_size": size, **more}}


def accelerate(kind, **options):
    return {"distributed_type": kind, "parallelism_config": {f"parallelism_config_{k}": v for k, v in options.items()}}


def megatron(ranks, **options):
    return {"num_processes": ranks, "megatron_lm_config": {f"megatron_lm_{k}": v for k, v in options.items()}}


def fleetx(model=None, **distributed):
    return {
        "Global": {"local_batch_size": 6, "micro_batch_size": 2},
        "Model": {"module": "GPTModule", **(model or {})},
        "Distributed": distributed,
    }


# A config, its mesh, and what its notes must say.
# fmt: off
CASES = [
    (ZERO | BATCH | {"sequence_parallel_size": 2, "data_parallel_size": 4, "train_batch_size": 24},
     {"dp": 4, "cp": 2}, ["pass batch_size=24"]),
    (BATCH | {"sequence_parallel_size": 2}, {"cp": 2}, ["pass batch_size = 2 x 3 x dp"]),
    (BATCH | {"sequence_parallel": {"size": 2}}, {}, ["DeepSpeed reads only sequence_parallel_size"]),
    (autoep(4, top_k=2, expert_tensor_parallel_size=1), {"ep": 4},
     ["top_k: not converted", "expert_tensor_parallel_size: not converted"]),
    (autoep(4, enabled=False), {}, ["expert_parallel: not converted: switched off"]),
    (BATCH | autoep(8) | {"train_batch_size": 24, "tensor_parallel": {"autotp_size": 2}},
     {"mp": 2, "ep": 4}, ["mesh.ep is 4, as it must divide dp (4)"]),
    (autoep(8) | {"sequence_parallel_size": 2}, {"cp": 2, "ep": 8}, ["lower it if dp is smaller"]),

    (accelerate("FSDP", dp_shard_size=4, cp_size=2, cp_comm_strategy="alltoall"),
     {"dp": 4, "cp": 2}, ["cp_comm_strategy: not converted"]),
    (accelerate("DEEPSPEED", cp_size=1, sp_size=2, sp_seq_length=64),
     {"cp": 2}, ["sp_seq_length: not converted"]),
    (megatron(16, tp_degree=2, context_parallel_size=2, expert_model_parallel_size=8, expert_tensor_parallel_size=1),
     {"mp": 2, "cp": 2, "ep": 4}, ["must divide dp (4)", "expert_tensor_parallel_size: not converted"]),

    ({"train_iters": 9, "context-parallel-size": 2, "moe_expert_parallel_size": 4, "moe_token_dropping": True,
      "moe_train_capacity_factor": 1.25},
     {"cp": 2, "ep": 4}, ["moe_token_dropping, moe_train_capacity_factor: not converted: routing"]),
    ({"model_parallel_size": 2, "moe_num_experts": 8}, {"mp": 2}, ["moe_num_experts: here experts are spread over dp"]),

    (SHARDED | {"sep_parallel_degree": 2, "context_parallel_degree": -1}, {"dp": 4, "cp": 2}, ["batch_size=24"]),
    (SHARDED | {"sep_parallel_size": 2}, {"dp": 4, "cp": 2}, ["batch_size=24"]),
    (SHARDED | {"context_parallel_degree": 2}, {"dp": 4, "cp": 2}, ["batch_size=24", "an axis beside"]),
    (SHARDED | {"context_parallel_size": 2}, {"dp": 2, "cp": 2}, ["batch_size=12"]),
    (TRAINER | {"sharding": "stage1", "context_parallel_size": 2}, {"cp": 2}, []),
    (SHARDED | {"expert_parallel_degree": 2, "use_expert_parallel": True, "expert_max_capacity": 64},
     {"dp": 4, "ep": 2}, ["batch_size=24", "expert_max_capacity: not converted: routing"]),
    (SHARDED | {"data_parallel_degree": -1, "tensor_model_parallel_size": 2, "expert_model_parallel_size": 8},
     {"mp": 2, "ep": 4}, ["must divide dp (4)"]),
    (SHARDED | {"context_parallel_size": 2, "expert_model_parallel_size": 4},
     {"dp": 2, "cp": 2, "ep": 2}, ["must divide dp (2)"]),
    ({"trainer_args": SHARDED | {"expert_parallel_degree": 4, "moe_group": "ep"}}, {"dp": 4, "ep": 4}, []),
    (SHARDED | {"data_parallel_degree": 2, "use_expert_parallel": True}, {"dp": 8, "ep": 2}, ["batch_size=48"]),
    (SHARDED | {"data_parallel_degree": 2, "moe_group": "sharding"}, {"dp": 8, "ep": 4}, []),
    (SHARDED | {"data_parallel_degree": 2, "moe_group": "world"}, {"dp": 8, "ep": 8}, []),
    (SHARDED | {"moe_group": "data"}, {"dp": 4}, ["moe_group: not converted: there is one data-parallel rank"]),
    (TRAINER | {"use_expert_parallel": True}, {}, ["use_expert_parallel: not converted", "set mesh.ep"]),
    (TRAINER | {"moe_group": "mp", "tensor_parallel_degree": 2}, {"mp": 2}, ["moe_group: not converted"]),
    (TRAINER | {"moe_group": "dummy"}, {}, ["moe_group: not converted"]),
    (TRAINER | {"model_config": {"ep_size": 4}}, {}, ["model_config.ep_size: not converted, but may bear"]),

    (fleetx(dp_degree=2, sep_degree=2, ep_degree=2), {"dp": 2, "cp": 2, "ep": 2}, ["batch_size=12"]),
    (fleetx(dp_degree=1, cp_degree=2, sharding={"sharding_degree": 8}), {"dp": 4, "cp": 2}, ["batch_size=24"]),
    (fleetx({"moe_configs": {"expert_mode": True, "num_experts": 2, "top_k": 2}}, dp_degree=4, mp_degree=2),
     {"dp": 4, "mp": 2, "ep": 4}, ["dp x mp (4 x 2) times as many", "top_k"]),
    (fleetx({"num_experts": 2, "moe_min_capacity": 4}, dp_degree=4), {"dp": 4}, ["moe_min_capacity: not converted"]),
]
REFUSED = [
    (ZERO | BATCH | {"sequence_parallel_size": 2, "data_parallel_size": 4, "train_batch_size": 48}, "48 is not equal"),
    (autoep(4) | {"data_parallel_size": 6}, "autoep_size: 4 does not divide the 6 ranks"),
    (autoep("EP"), "autoep_size: expected an integer"),
    (accelerate("FSDP", cp_size=2, sp_size=2), "sp_size: .*cp_size splits the sequence too"),
    (TRAINER | {"sep_parallel_degree": 2, "context_parallel_size": 2}, "sep_parallel_degree splits the sequence too"),
    (SHARDED | {"context_parallel_size": 3}, "context_parallel_size: 3 does not divide the 4 sharding ranks"),
    (SHARDED | {"expert_parallel_degree": 8}, "expert_parallel_degree: 8 does not divide the 4 ranks"),
    (TRAINER | {"expert_paralel_degree": 2}, 'did you mean "expert_parallel_degree"'),
]
# fmt: on


@pytest.mark.parametrize(("config", "mesh", "remarks"), CASES)
def test_the_mesh_and_the_notes(config, mesh, remarks):
    strategy = Strategy(config)
    changed = strategy.changed()
    assert {field.removeprefix("mesh."): changed[field] for field in changed if field.startswith("mesh.")} == mesh
    for remark in remarks:
        assert remark in "\n".join(strategy.notes)


@pytest.mark.parametrize(("config", "message"), REFUSED)
def test_refusals(config, message):
    with pytest.raises(StrategyError, match=message):
        Strategy(config)


@pytest.mark.parametrize(
    "config", [SHARDED | {"context_parallel_size": 2}, accelerate("FSDP", dp_shard_size=2, cp_size=2)]
)
def test_the_context_ranks_shard_the_state_too(config):
    strategy = Strategy(config)
    assert (strategy.mesh.dp, strategy.mesh.cp, strategy.sharding.degree) == (2, 2, 4)


def test_zero_shards_over_every_replica_beside_ulysses():
    assert Strategy(accelerate("DEEPSPEED", dp_replicate_size=4, sp_size=2)).sharding.degree >= 4


def test_degrees_of_one_are_not_remarked_on():
    ones = dict.fromkeys(["sep_parallel_degree", "context_parallel_degree", "expert_parallel_degree"], 1)
    assert Strategy(SHARDED | ones).notes == Strategy(SHARDED).notes


def test_accelerate_and_its_deepspeed_file_must_agree(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO | {"sequence_parallel_size": 2}))
    named = {"deepspeed_config": {"deepspeed_config_file": str(tmp_path / "ds.json")}}
    assert Strategy(accelerate("DEEPSPEED", sp_size=2) | named).mesh.cp == 2
    with pytest.raises(StrategyError, match="sp_size: is 4, but another key splits the sequence over 2 ranks"):
        Strategy(accelerate("DEEPSPEED", sp_size=4) | named)
