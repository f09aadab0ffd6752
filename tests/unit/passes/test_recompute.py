import logging
from collections import Counter
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import (
    CONV_TASK,
    GPT_TASK,
    LLAMA_TASK,
    MLP_TASK,
    Task,
    assert_matches,
    assert_same_weights,
    clipped_sgd,
    features,
    merged,
    sgd,
    tokens,
)
from runs import dry, peak_of_update, trained
from static_scripts import assert_static_matches

from autostrategy import auto
from autostrategy.graph import blocks
from autostrategy.models.gpt import GPT

ON = {"recompute": {"enable": True}}


def on(**fields):
    return {"recompute": {"enable": True, **fields}}


def options(**fields):
    return {"activation_checkpointing": fields}


def copies(run):
    return [op for op in run.plan(0).graph.ops if op.origin == "recompute" and op.role == "backward"]


def products(run):
    """How many matrix products each layer runs again."""
    return Counter(op.layer for op in copies(run) if op.kind == "matmul")


def blocks_in(run):
    return sorted({int(layer.split(".")[1]) for layer in products(run)})


@pytest.mark.parametrize(
    ("task", "strategy", "optimizer"),
    [
        (GPT_TASK, ON, sgd),
        (LLAMA_TASK, merged(2, **ON), clipped_sgd),
        (CONV_TASK, options(number_checkpoints=2), sgd),
        (GPT_TASK, merged(2, **options(number_checkpoints=3, contiguous_memory_optimization=True)), sgd),
        (GPT_TASK, on(checkpoints=["attn$"], refined_ops_patterns=[{"main_ops": ["softmax"]}]), sgd),
    ],
    ids=["blocks", "merged", "convolutions", "one_buffer", "refined"],
)
def test_weights_match_plain_paddle(task, strategy, optimizer):
    assert copies(dry(task, strategy))
    assert_matches(task, strategy, optimizer, sizes=(6, 6))


def test_only_what_backward_reads_is_computed_again():
    # The last product of a block feeds only the residual sum, whose gradient reads no operand.
    each = {"attn.qkv": 1, "attn": 2, "attn.out": 1, "mlp.up": 1}
    assert products(dry(GPT_TASK, ON)) == {f"blocks.{n}.{name}": k for n in range(4) for name, k in each.items()}


def test_the_measured_peak_falls():
    task = Task(lambda: GPT(32, 32, 4, 8, 64), tokens(64))
    plain, imported = (peak_of_update(task, each) for each in ({}, options(contiguous_memory_optimization=True)))
    assert peak_of_update(task, ON) < 0.3 * plain
    assert imported < 0.3 * plain


def test_a_flat_model_gets_segments_long_enough_to_save_memory():
    task = Task(lambda: nn.Sequential(*(m for _ in range(25) for m in (nn.Linear(32, 32), nn.Tanh()))), features(32))
    assert peak_of_update(task, ON, samples=2048) < 0.55 * peak_of_update(task, {}, samples=2048)


class Noisy(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(7, 7), nn.BatchNorm1D(7), nn.Linear(7, 7)

    def forward(self, x):
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.3)
        return x + self.second(hidden * paddle.rand(hidden.shape))


def test_random_ops_are_replayed_and_batch_norm_statistics_update_once():
    task = Task(lambda: nn.Sequential(Noisy(), Noisy()), features(7))
    assert {"dropout", "uniform", "batch_norm_"} <= {op.kind for op in copies(dry(task, ON))}
    np.testing.assert_equal(trained(task, merged(2, **ON)), trained(task, merged(2)))


def test_a_trainable_block_behind_a_frozen_embedding_gets_its_gradient():
    def make():
        model = GPT(32, 16, 4, 2, 16)
        model.tokens.weight.stop_gradient = model.positions.weight.stop_gradient = True
        return model

    assert_matches(Task(make, tokens()), ON, sizes=(4,))


class Annotated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(7, 7) for _ in range(5)])

    def middle(self, x):
        x = auto.exclude_ops_in_recompute(self.layers[2])(paddle.sin(self.layers[1](x)))
        return paddle.sin(self.layers[3](paddle.sin(x)))

    def forward(self, x):
        x = auto.recompute(self.middle)(paddle.sin(self.layers[0](x)))
        return paddle.sin(self.layers[4](x))


ANNOTATED = Task(Annotated, features(7))


def test_annotations_mark_the_segments_and_what_they_keep():
    run = dry(ANNOTATED, on(checkpoints=["layers"]))
    assert products(run) == {"layers.1": 1, "layers.3": 1}
    assert run.notes == ["recompute.checkpoints has no effect: auto.recompute in the model marks the segments"]
    assert_matches(ANNOTATED, ON, sizes=(4, 4))


def test_an_annotation_without_the_strategy_is_reported():
    run = dry(ANNOTATED, {})
    assert not copies(run)
    assert run.notes == ["auto.recompute in the model has no effect, as recompute.enable is off"]


def test_an_annotation_takes_a_callable():
    with pytest.raises(auto.ModelError, match="pass a layer or a function"):
        auto.recompute(paddle.ones([2]))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"checkpoints": [r"blocks\.[12]$"]}, [1, 2]),
        ({"checkpoints": ["^blocks$"]}, [0, 1, 2, 3]),
        ({"checkpoints": ["*"]}, [0, 1, 2, 3]),
        ({"no_recompute_segments": [0, 2]}, [1, 3]),
    ],
)
def test_fields_choose_the_segments(fields, expected):
    assert blocks_in(dry(GPT_TASK, on(**fields))) == expected


def test_sr_exempts_the_first_chunks_of_each_rank():
    pipeline = {"enable": True, "pp_degree": 2, "vpp_degree": 2, "schedule_mode": "VPP", "accumulate_steps": 2}
    assert {op.stage for op in copies(dry(GPT_TASK, {**on(sr=1), "pipeline": pipeline}, 2))} == {2, 3}


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ({"main_ops": ["matmul_v2"], "num": 1}, {"attn.qkv"}),
        ({"main_ops": ["matmul", "elementwise_add"], "suf_ops": ["gelu"]}, {"mlp.up"}),
        ({"pre_ops": ["layer_norm"], "main_ops": ["matmul"]}, {"attn.qkv", "mlp.up"}),
    ],
)
def test_refined_patterns_keep_results(pattern, kept):
    again = products(dry(GPT_TASK, on(refined_ops_patterns=[pattern])))
    assert set(again) == {
        f"blocks.{n}.{x}" for n in range(4) for x in {"attn.qkv", "attn", "attn.out", "mlp.up"} - kept
    }


def test_number_checkpoints_cuts_even_segments_at_narrow_places():
    graph = dry(GPT_TASK, options(number_checkpoints=4, contiguous_memory_optimization=True)).plan(0).graph
    (buffer,) = (op.result for op in graph.ops if op.kind == "checkpoint_buffer")
    puts = [op for op in graph.ops if op.kind == "put_checkpoint"]
    assert [(op.args[0], op.result.shape) for op in puts] == [(buffer, (8, 8, 16))] * 3
    assert [op.layer.split(".")[1] for op in puts] == ["1", "2", "3"]


def test_a_static_script_names_its_segments_by_parameters():
    assert_static_matches(on(checkpoints=["^first"]), declared=-1, sizes=(8, 5))
    with pytest.raises(auto.StrategyError, match=r"'frist' matches no parameter; the nearest are first"):
        assert_static_matches(on(checkpoints=["frist"]), declared=-1, sizes=(8,))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (on(checkpoints=["blocks.0.atn"]), r"checkpoints: 'blocks.0.atn' matches no layer; .* blocks.0.attn,"),
        (on(no_recompute_segments=[4]), "no_recompute_segments: there is no segment 4; the model has 4"),
        (on(refined_ops_patterns=[{"main_ops": ["sofmax"]}]), 'refined_ops_patterns: .* did you mean "softmax"'),
        (options(number_checkpoints=999), "number_checkpoints: .* too few for 999 segments"),
    ],
)
def test_refusals(strategy, message):
    with pytest.raises(auto.StrategyError, match=message):
        dry(GPT_TASK, strategy)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (options(cpu_checkpointing=True), "cpu_checkpointing has no effect"),
        (options(partition_activations=True), "partition_activations has no effect: mesh.mp is 1"),
        (options(synchronize_checkpoint_boundary=True), "synchronize_checkpoint_boundary has no effect"),
        (on(sr=1), "recompute.sr exempts 1 of each rank's chunks"),
        (on(no_recompute_segments=[0, 1, 2, 3]), "every segment is exempt"),
    ],
)
def test_settings_without_effect_are_reported(strategy, message):
    (note,) = dry(GPT_TASK, strategy).notes
    assert message in note


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_gpu_program_copies_checkpoints_to_the_host_and_waits_at_boundaries(contiguous):
    strategy = options(
        cpu_checkpointing=True, synchronize_checkpoint_boundary=True, contiguous_memory_optimization=contiguous
    )
    run = dry(GPT_TASK, strategy, device="gpu")
    kinds = Counter(op.kind for op in run.plan(0).graph.ops)
    assert kinds["put_checkpoint" if contiguous else "checkpoint_to_host"] == kinds["checkpoint_to_device"] == 4
    assert kinds["synchronize"] == 4 * 4
    assert not run.notes
    # The same ops, with both ends of each copy on this device.
    assert_same_weights(trained(GPT_TASK, strategy, device="gpu"), trained(GPT_TASK, {}))


@contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.args)
    logging.getLogger("autostrategy").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("autostrategy").removeHandler(handler)


def test_profile_logs_each_segment_once_per_update():
    with logged() as lines:
        trained(GPT_TASK, merged(2, **options(profile=True)), sizes=(4, 4))
    assert [segment for segment, _, _ in lines] == [0, 1, 2, 3] * 2
    assert all(forward > 0 and again > 0 for _, forward, again in lines)


def test_a_new_batch_shape_keeps_the_order_in_which_weights_are_gathered():
    strategy = {**options(number_checkpoints=3), "sharding": {"enable": True, "stage": 3, "grad_bucket_size_numel": 2}}
    model = GPT(32, 16, 4, 4, 128)
    engine = auto.Engine(model, GPT_TASK.loss, sgd(model), strategy=strategy)
    orders = []
    for shape in ((2, 2), (1, 128)):
        engine.step(np.ones(shape, "int64"), np.ones(shape, "int64"))
        orders.append([op.attrs["bucket"].number for op in engine._session.plan.graph.ops if op.kind == "all_gather"])
    assert orders[0] == orders[1] != []


def pair(width=7):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (GPT_TASK, [f"blocks.{n}" for n in range(4)]),
        (Task(lambda: nn.Sequential(nn.Linear(7, 7), pair(), pair(), nn.Linear(7, 5)), features(7)), ["1", "2"]),
        (
            Task(lambda: nn.Sequential(*(nn.Sequential(pair(), pair()) for _ in range(2))), features(7)),
            ["0.0", "0.1", "1.0", "1.1"],
        ),
        (MLP_TASK, []),
    ],
    ids=["transformer", "same_class_as_the_model", "stages_of_blocks", "flat"],
)
def test_repeated_layers_are_found(task, expected):
    graph = dry(task, {}).history[0][1]
    paths = {span: call.path for call, span in blocks.call_spans(graph.ops).items()}
    assert [paths[span] for span in blocks.repeated_layers(graph)] == expected
