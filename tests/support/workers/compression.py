"""Compression under each layout, beside the same compression on one device."""

import os
from pathlib import Path

import numpy as np
from cases import case, run_cases
from parity import ATOL, RTOL, Task, assert_same_weights, clipped_sgd, merged, sharded, tokens

from autostrategy import auto
from autostrategy.models.gpt import GPT

TASK = Task(lambda: GPT(32, 16, 4, 3, 8), tokens())


def technique(modules=None, params=None, related=None, **shared):
    group = {"params": params, "modules": modules, "related_modules": related}
    groups = {"different_groups": {"g": group}} if modules else {}
    return {"shared_parameters": {"enabled": True, "schedule_offset": 0, **shared}, **groups}


def bits(start, target=None, period=1):
    return {"start_bits": start, "target_bits": target or start, "quantization_period": period}


HALF = {"dense_ratio": 0.5}
RECIPES = {
    "learnt": {
        "layer_reduction": {"enabled": True, "teacher_layer": [0, 2]},
        "row_pruning": technique(["mlp.up"], HALF, [["mlp.down"]], method="topk", schedule_offset=1),
        "head_pruning": technique(["attn.out"], HALF, [["qkv"]], num_heads=4),
        "sparse_pruning": technique(["qkv"], HALF, schedule_offset=1),
        "weight_quantization": technique(["mlp", "tokens"], bits(5, 4), quantize_weight_in_forward=True),
    },
    "measured": {
        "layer_reduction": {"enabled": True, "keep_number_layer": 2},
        "sparse_pruning": technique(method="snip_momentum", dense_ratio=0.5, schedule_offset=1, schedule_offset_end=2),
        "weight_quantization": technique(["mlp"], bits(5), quantize_groups=2, rounding="stochastic"),
        "activation_quantization": technique(["mlp.down"], {"bits": 3}, range_calibration="static"),
    },
}
BATCHES = TASK.batches([4, 4, 4])


def engine_for(recipe, layout, optimizer=clipped_sgd):
    model = TASK.build()
    strategy = {"compression_training": RECIPES[recipe], "seed": 1, **layout}
    return auto.Engine(model, TASK.loss, optimizer(model), strategy=strategy)


def trained(engine, batches=BATCHES):
    return [engine.step(*batch) for batch in batches], engine.state_dict()


LAYOUTS = {
    "stage1": sharded(1),
    "stage3": merged(2, **sharded(3), recompute={"enable": True}),
    "mp": {"mesh": {"mp": 2}},
    "pp": {"mesh": {"pp": 2}, "pipeline": {"enable": True, "accumulate_steps": 2}},
}


@case(2, **{f"{recipe}_{name}": (recipe, layout) for recipe in RECIPES for name, layout in LAYOUTS.items()})
def every_layout_agrees_with_one_device(recipe, layout):
    checkpoint = Path(os.environ["COMPRESSION_EXPECTED"], recipe)  # of one device, in the middle of the schedules
    expected, engine = np.load(f"{checkpoint}.npz"), engine_for(recipe, layout)
    for done in (0, 1):
        if done:
            engine.load(checkpoint)
        losses, weights = trained(engine, BATCHES[done:])
        np.testing.assert_allclose(losses, expected["losses"][done:], rtol=RTOL, atol=ATOL)
        assert_same_weights(weights, {key: expected[key] for key in expected if key != "losses"})
    if layout is LAYOUTS["mp"]:
        products = [op for op in engine._session.plan.graph.ops if op.kind == "matmul" and op.layer.endswith("mlp.up")]
        assert products[0].result.shape[-1] == 32


if __name__ == "__main__":
    run_cases()
