"""Fusions in whole models, with optimizers, and beside the rest of a strategy."""

import os
import platform
import subprocess
import sys

import attentions
import numpy as np
import paddle
import pytest
from formulas import FUSED, Formula, kinds, weighted
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn
from parity import (
    CONV_TASK,
    GPT_TASK,
    LLAMA_TASK,
    MLP_TASK,
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    features,
    merged,
    sgd,
)

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.compiler.pass_manager import Context, new_pass
from autostrategy.errors import ModelError
from autostrategy.graph.analysis import flops
from autostrategy.kernels import threads, unfolding
from autostrategy_passes.fusion import host
from autostrategy_passes.fusion.kernel import borrowed


def only(*names):
    return {"fused_passes": {"enable": True, "fused_passes_list": list(names)}}


def dry_run(task, strategy, **options):
    model = task.build()
    engine = auto.Engine(model, task.loss, sgd(model), strategy=strategy)
    return engine.dry_run(*task.batches([2])[0], world_size=1, **options)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, attn_dropout=0.0)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 5))


@pytest.mark.parametrize(
    ("task", "gone"),
    [
        (GPT_TASK, "matmul softmax transpose layer_norm gelu add_grad"),
        (LLAMA_TASK, "matmul softmax transpose rsqrt concat expand cos"),
        (Task(encoder, features(3, 8)), "matmul softmax transpose relu"),
        (CONV_TASK, "conv2d matmul add_grad"),
    ],
    ids=["gpt", "llama", "encoder", "convolutions"],
)
def test_models_train_as_in_eager_paddle(task, gone, monkeypatch):
    monkeypatch.setattr(unfolding, "_COLUMNS", 200)  # a few samples at a time
    found = kinds(assert_matches(task, merged(2, **FUSED), sizes=(8, 8)))
    assert [kind for kind in gone.split() if found[kind]] == []


def test_fused_attention_keeps_no_scores_and_products_are_still_counted():
    task = Task(GPT_TASK.make, lambda rng, n: (rng.integers(0, 32, (n, 16)),) * 2)
    graphs = [assert_matches(task, each, sizes=(2,))._session.plan.graph for each in (None, FUSED)]
    scores = [sum(value.shape == (2, 4, 16, 16) for value in graph.producers) for graph in graphs]
    assert scores[0] > 0 == scores[1]
    plain, fused = (sum(flops(op) for op in graph.ops if op.role != "backward") for graph in graphs)
    assert plain == fused


@pytest.mark.parametrize("name", attentions.SPELLINGS)
def test_attention_is_fused_however_it_is_spelt(name):
    found = kinds(assert_matches(attentions.task(attentions.SPELLINGS[name][0]), FUSED, sizes=(4, 4)))
    assert found["attention"] == 1 and not found["fused_softmax"]


def test_attention_drops_the_weights_that_fused_dropout_does():
    task = attentions.task(attentions.with_dropout)
    engines = [
        auto.Engine(model := task.build(), task.loss, sgd(model), strategy=each)
        for each in (FUSED, only("fuse_dropout"))
    ]
    for batch in [attentions.batch(np.random.default_rng(0), 4, length=70)] * 2:
        assert_allclose(*(engine.step(*batch) for engine in engines), rtol=1e-5)
    assert_same_weights(*(engine.state_dict() for engine in engines))
    assert [kinds(engine)["fused_dropout"] for engine in engines] == [0, 2]


class MobileBlock(nn.Layer):
    """Batch norm that is live, frozen, half trained or without weights, with and without a residual."""

    def __init__(self):
        super().__init__()
        halved = nn.BatchNorm2D(4)
        halved.bias.stop_gradient = True
        self.stem = nn.Sequential(nn.Conv2D(3, 4, 3, 2, 1, bias_attr=False), nn.BatchNorm2D(4), nn.Hardswish())
        self.inner = nn.Sequential(
            nn.Conv2D(4, 4, 3, 1, 1, groups=4), nn.BatchNorm2D(4, use_global_stats=True), nn.Silu(), halved
        )
        self.skip = nn.Sequential(
            nn.Conv2D(4, 4, 1, bias_attr=False), nn.BatchNorm2D(4, weight_attr=False, bias_attr=False)
        )
        self.head = nn.Sequential(nn.LeakyReLU(), nn.Flatten(), nn.Linear(64, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.inner(x) + self.skip(x))


@pytest.mark.parametrize("more", [{}, {"recompute": {"enable": True}}], ids=["plain", "recompute"])
def test_batch_norm_takes_its_residual_and_activation_along(more):
    found = kinds(assert_matches(Task(MobileBlock, features(3, 8, 8)), FUSED | more, sizes=(8, 8)))
    assert found["fused_batch_norm_grad"] + found["fused_batch_norm_grad_add"] == 4
    assert not any(found[kind] for kind in ("batch_norm_", "fused_activation", "fused_silu", "depthwise_conv2d"))


class Recurrent(nn.Layer):
    """Its first state is learnt, and its loss reads the last one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(8, 19, 2, direction="bidirect"), nn.LSTM(38, 19)
        self.head = nn.Linear(19, 5)

    def forward(self, x):
        x, (hidden, cell) = self.first(x)
        _, (_, last) = self.second(x, (hidden[1:2] + hidden[2:3], cell[3:]))
        return self.head(last[0])


def test_an_lstm_trains_as_in_eager_paddle():
    found = kinds(assert_matches(Task(Recurrent, features(5, 8)), merged(2, **FUSED), sizes=(8, 8)))
    assert found["lstm"] == 5 and not found["rnn"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"weight_decay": 0.1, "grad_clip": nn.ClipGradByValue(0.02)}),
        ("SGD", {"weight_decay": paddle.regularizer.L1Decay(0.01)}),
        ("Momentum", {"use_nesterov": True, "grad_clip": nn.ClipGradByNorm(0.1)}),
        ("Momentum", {"weight_decay": 0.1}),
        ("Adam", {"epsilon": 1e-3, "weight_decay": 0.1}),
        ("Adam", {"epsilon": 1e-3, "amsgrad": True}),
        ("AdamW", {"epsilon": 1e-3, "weight_decay": 0.3, "grad_clip": nn.ClipGradByGlobalNorm(0.1)}),
        ("Lamb", {"epsilon": 1e-3}),
        ("RMSProp", {"epsilon": 1e-3, "grad_clip": nn.ClipGradByGlobalNorm(0.1)}),
    ],
)
def test_the_fused_update_honours_the_optimizer(kind, options):
    def optimizer(model):
        return getattr(paddle.optimizer, kind)(0.02, parameters=model.parameters(), **options)

    graph = assert_matches(MLP_TASK, only("fuse_optimizer"), optimizer)._session.plan.graph
    assert {op.impl.variant for op in graph.ops if op.kind in ("gradient_norms", "lamb_trust", "update")} == {"fused"}


def test_other_types_are_left_to_paddle():
    def batch(rng, n):
        return rng.normal(size=(n, 7)), rng.integers(0, 5, n)

    paddle.set_default_dtype("float64")
    try:
        found = kinds(assert_matches(Task(MLP_TASK.make, batch), FUSED, adamw))
    finally:
        paddle.set_default_dtype("float32")
    assert found["matmul"] and not found["linear"]


@pytest.mark.parametrize(("mode", "kept"), [("upscale_in_train", 1 / 0.75), ("downscale_in_infer", 1)])
def test_dropout_uses_one_mask_both_ways_and_another_at_each_update(mode, kept):
    ones = np.ones((4, 5000), "float32")

    def masks(seed):
        model = Formula(lambda x: paddle.nn.functional.dropout(x, 0.25, mode=mode), [ones.shape])
        optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
        engine, before = auto.Engine(model, weighted, optimizer, strategy={**FUSED, "seed": seed}), 0
        for _ in range(2):
            loss = engine.step(ones - before, ones)
            after = engine.state_dict()["weights.0"]
            mask = before - after > 0.5
            assert_allclose(before - after, mask * kept, atol=1e-6)
            assert_allclose(loss, mask.sum() * kept, rtol=1e-4)
            before = after
            yield mask
        assert kinds(engine)["fused_dropout"] == 2

    first, second = masks(1)
    assert_array_equal([first, second], list(masks(1)))
    assert abs(first.mean() - 0.75) < 0.015
    for a, b in ((first, second), (first[0], first[1]), (first[:, 1:], first[:, :-1]), (first, next(masks(2)))):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05


def test_a_label_out_of_range_is_explained():
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=FUSED)
    with pytest.raises(ModelError, match="label 9 is out of range for 5 classes"):
        engine.step(np.zeros((2, 7), "float32"), np.array([0, 9]))


def test_only_the_named_fusions_run_and_an_idle_one_says_so():
    text = dry_run(MLP_TASK, only("fused_gemm_epilogue_pass", "fused_attention"))
    assert "= linear(" in text and "fused=True" not in text
    notes = [line for line in text.splitlines() if line.startswith("note:")]
    assert len(notes) == 1 and "named as fused_attention, matches nothing" in notes[0]
    assert "note:" not in dry_run(MLP_TASK, FUSED)


def test_paddles_names_are_known():
    names = """fuse_gemm_epilogue fused_gemm_epilogue_pass fuse_adamw fuse_optimizer fuse_elewise_add_act fuse_bn_act
        fused_attention fused_feedforward fused_linear_param_grad_add_pass fused_dropout_add_pass eliminate_transpose
        fuse_bn_add_act fuse_relu_depthwise_conv fuse_dot_product_attention fuse_resunit""".split()
    assert all(new_pass(name).fusion for name in names)


@pytest.mark.parametrize("change", [{"stage": 1}, {"marks": {"recompute": "0"}}])
def test_nothing_is_fused_across_stages_or_recomputed_segments(change):
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model))
    engine.step(*MLP_TASK.batches([2])[0])
    graph = engine._session.plan.graph
    ops = tuple(op.replace(**change) if op.kind == "add" else op for op in graph.ops)
    biased = [
        [op.args[2] is not None for op in new_pass("fuse_linear").apply(each, Context()).ops if op.kind == "linear"]
        for each in (graph.replace(ops=tuple(op for op in some if op.role == "forward")) for some in (graph.ops, ops))
    ]
    assert biased == [[True] * 4, [False] * 4]


def test_a_borrowed_array_is_the_tensors_memory():
    flat = paddle.arange(12, dtype="float32")
    borrowed(tensors.window(flat, 4, 10).reshape([2, 3]))[1] = -1
    assert flat.tolist() == [0, 1, 2, 3, 4, 5, 6, -1, -1, -1, 10, 11]
    with pytest.raises(ValueError, match="contiguous"):
        borrowed(flat.reshape([3, 4]).T)


def test_ranks_share_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.delenv(host.THREADS, raising=False)
    quota = tmp_path / "cpu.max"
    for limit, ranks, expected in (("max", 1, 8), ("max", 3, 2), ("max", 16, 1), ("400000", 2, 2)):
        quota.write_text(f"{limit} 100000\n")
        monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))
        assert host.thread_count(quota) == expected
    monkeypatch.setenv(host.THREADS, "many")
    with pytest.raises(auto.StrategyError, match=host.THREADS):
        host.thread_count()


def test_threads_give_the_same_weights(monkeypatch):
    monkeypatch.setenv(host.THREADS, "3")
    monkeypatch.setattr(threads, "_GRAIN", 1)
    host._use_cores.cache_clear()
    try:
        assert_matches(LLAMA_TASK, FUSED, adamw, sizes=(4,))
        assert threads.get_threads() == 3
    finally:
        threads.set_threads(1)


_FAULTS = """
import resource, sys, numpy as np
from autostrategy.compiler.pass_manager import new_pass
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [np.ones(1 << 18, "float32") for _ in range(100)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
plain = [faults() for _ in range(3)][-1]
new_pass("reuse_memory").setting.run(None, None)
print(plain, [faults() for _ in range(3)][-1], "llvmlite" in sys.modules)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_and_llvm_loads_only_for_a_kernel():
    done = subprocess.run([sys.executable, "-c", _FAULTS], capture_output=True, text=True, check=True)
    plain, kept, llvm = done.stdout.split()
    assert int(kept) < int(plain) / 10 and llvm == "False"
