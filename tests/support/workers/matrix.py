"""A few strategies that between them turn on every pair of features, each against one device."""

import tempfile

import numpy as np
import paddle
from cases import case, run_cases
from parity import (
    ATOL,
    CONV_TASK,
    GPT_TASK,
    RTOL,
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    clipped_sgd,
    sgd,
    tokens,
)
from rounding import amp, assert_same_update
from runs import engine_for
from workers.compression import HALF, bits, technique

from autostrategy import auto
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama
from autostrategy.models.llama_variant import Experts, LlamaVariant

MIXTURE = LlamaVariant(experts=Experts(4, 2, 8, shared_hidden=8, dense_layers=frozenset({0})))
TASKS = {
    "gpt": Task(lambda: GPT(32, 16, 4, 2, 16), tokens(), GPT_TASK.loss),
    "llama": Task(lambda: Llama(32, 16, 4, 2, 2, 24), tokens()),
    "moe": Task(lambda: Llama(32, 16, 4, 2, 2, 24, MIXTURE), tokens()),
    "conv": CONV_TASK,
}
SIZES = (7, 7)
AXES = ("dp", "mp", "pipeline", "cp")


def _sharding(stage):
    return {"sharding.enable": True, "sharding.stage": stage, "sharding.enable_overlap": True}


FEATURES = {
    "dp": {"mesh.dp": 2},
    "dp_optimization": {"dp_optimization.enable": True, "dp_optimization.fuse_grad_size_in_MB": 0.004},
    "merge": {"gradient_merge.enable": True, "gradient_merge.k_steps": 2},
    "sharding1": _sharding(1),
    "sharding2": _sharding(2),
    "sharding3": _sharding(3),
    "recompute": {"recompute.enable": True},
    "amp": {"amp.enable": True, "amp.level": "o2", "amp.init_loss_scaling": 1024},
    "offload": {"offload.optimizer.device": "nvme", "offload.optimizer.pipeline_read": True},
    "fusion": {"fused_passes.enable": True},
    "pipeline": {"mesh.pp": 2, "pipeline.accumulate_steps": 2},
    "mp": {"mesh.mp": 2, "mp_optimization.allreduce_matmul_grad_overlapping": True},
    "sp": {"mesh.sp": True},
    "ep": {"mesh.ep": 2},
    "cp": {"mesh.cp": 2},
    "compression": {},
}
# With few bits, as a value on the border between two levels could fall on either side.
COMPRESSION = {
    "qat": {"enable": True, "weight_bits": 4, "activation_bits": 4, "not_quant_pattern": ["attn", "up"]},
    "compression_training": {
        "weight_quantization": technique(["mlp.up"], bits(5, 4), quantize_groups=2),
        "activation_quantization": technique(["attn.out"], {"bits": 4}),
        "sparse_pruning": technique(["mlp.down"], HALF, method="snip_momentum", schedule_offset=1),
        "row_pruning": technique(["mlp.up"], HALF, [["mlp.down"]], schedule_offset=1),
        "head_pruning": technique(["attn.out"], HALF, [["attn.q"]], num_heads=4),
    },
}

ROWS = [
    ("conv", sgd, "dp dp_optimization merge recompute fusion"),
    ("conv", clipped_sgd, "mp merge recompute fusion"),
    ("gpt", adamw, "dp dp_optimization sharding1 pipeline merge recompute offload fusion"),
    ("llama", clipped_sgd, "dp sharding2 pipeline fusion"),
    ("conv", sgd, "dp sharding3 pipeline merge recompute offload"),
    ("llama", sgd, "dp sharding1 mp sp"),
    ("gpt", sgd, "dp dp_optimization sharding2 mp sp merge recompute offload fusion"),
    ("llama", clipped_sgd, "dp dp_optimization sharding3 mp sp offload fusion"),
    ("gpt", clipped_sgd, "mp sp pipeline recompute fusion"),
    ("moe", adamw, "dp ep cp dp_optimization sharding1 merge recompute offload fusion"),
    ("moe", clipped_sgd, "dp ep sharding2 mp sp"),
    ("moe", sgd, "dp ep sharding3 pipeline"),
    ("llama", clipped_sgd, "cp sharding2 mp sp"),
    ("gpt", sgd, "cp sharding3 pipeline"),
    ("moe", sgd, "amp dp ep cp"),
    ("gpt", sgd, "amp dp dp_optimization sharding1 merge"),
    ("gpt", clipped_sgd, "amp dp sharding2 recompute fusion"),
    ("llama", sgd, "amp dp sharding3 offload"),
    ("gpt", sgd, "amp mp sp pipeline"),
    ("llama", clipped_sgd, "compression dp sharding1 mp sp"),
    ("gpt", clipped_sgd, "compression dp dp_optimization sharding2 merge recompute offload fusion"),
    ("gpt", sgd, "compression dp sharding3 pipeline"),
    ("moe", sgd, "compression dp ep cp"),
]


def strategy_of(features, folder):
    fields = {name: value for feature in features for name, value in FEATURES[feature].items()}
    if "offload" in features:
        fields["offload.optimizer.nvme_path"] = folder
        if "sharding3" in features:
            fields |= {"offload.param.device": "nvme", "offload.param.nvme_path": folder}
    base = COMPRESSION if "compression" in features else {}
    return auto.Strategy(base, overrides=[f"{name}={value}" for name, value in fields.items()])


def _trained(task, strategy, optimizer):
    engine = engine_for(task, strategy, optimizer)
    for batch in task.batches(SIZES):
        engine.step(*batch)
    return engine.state_dict()


def matches_one_device(model, optimizer, features):
    task = TASKS[model]
    with tempfile.TemporaryDirectory() as folder:
        strategy = strategy_of(features, folder)
        if "amp" in features:
            # Each rank computes the whole batch, as one device does.
            alone = {**amp("float16", "o2", init_loss_scaling=1024), "split_data": False}
            expected = _trained(task, alone, optimizer)
            assert_same_update(task, _trained(task, strategy, optimizer), expected, "float16")
            return
        if "compression" in features:
            expected = _trained(task, {**COMPRESSION, "split_data": False}, optimizer)
            assert_same_weights(_trained(task, strategy, optimizer), expected)
            return
        engine, plain = assert_matches(task, strategy, optimizer, SIZES), task.build()
        plain.set_state_dict(engine.state_dict())
        ((inputs, _),) = task.batches([7])
        (outputs,) = engine.predict([(sample,) for sample in inputs], batch_size=7, verbose=0)
        np.testing.assert_allclose(outputs[0], plain(paddle.to_tensor(inputs)).numpy(), rtol=RTOL, atol=ATOL)


for model, optimizer, text in ROWS:
    features = text.split()
    ranks = 2 ** sum(axis in features for axis in AXES)
    case(ranks, **{"-".join([model, *features]): (model, optimizer, features)})(matches_one_device)


if __name__ == "__main__":
    run_cases()
