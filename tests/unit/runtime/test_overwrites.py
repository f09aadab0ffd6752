"""No result is overwritten while something will still read it, however programs are cut and shared."""

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import GPT_TASK, MLP_TASK, Task, assert_matches, features, merged, sgd

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.backend.lower import executor
from autostrategy.compiler import plan
from autostrategy.graph import Primitive
from autostrategy.runtime.checksums import CHECK_VALUES, OverwrittenError


def frozen_norm(block, y):
    return block.norm(y)


def set_item(block, y):
    y[:, :, 0] = 0.0
    return y


def set_slice_to_tensor(block, y):
    y[:, :2] = y[:, 2:] * 0.5
    return y


def chain_in_place(block, y):
    y[:, 0] = 1.0
    y[:, :, 1] = -1.0
    return y.reshape([-1, 4, 36]).reshape(y.shape)


def view_of_a_part(block, y):
    first, second = paddle.split(y, 2, axis=1)
    return paddle.concat([paddle.sin(first.flatten(2)).reshape(first.shape), paddle.tanh(second)], axis=1)


class Block(nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle = nn.Conv2D(4, 4, 1), middle
        self.norm = nn.BatchNorm2D(4, use_global_stats=True)
        self.norm._mean.set_value(paddle.randn([4]))
        self.norm._variance.set_value(paddle.rand([4]) + 0.5)

    def forward(self, x):
        y = self.middle(self, self.conv(x))
        return paddle.sin(y) * y


def blocks(middle):
    head = lambda: (nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 5))  # noqa: E731
    return Task(lambda: nn.Sequential(*(Block(middle) for _ in range(3)), *head()), features(4, 6, 6))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv(CHECK_VALUES, "1")


def cut_at(monkeypatch, size):
    monkeypatch.setattr(plan, "_IDLE_BYTES", size)
    monkeypatch.setattr(plan, "_LARGE_BYTES", size // 4)


@pytest.mark.parametrize("middle", [frozen_norm, set_item, set_slice_to_tensor, chain_in_place, view_of_a_part])
def test_equal_blocks_share_programs_and_keep_their_own_results(middle, monkeypatch, checked):
    task = blocks(middle)
    for size in (1, 6000, 20000):
        cut_at(monkeypatch, size)
        assert_matches(task, {}, sizes=(8, 8))


@pytest.mark.parametrize(
    "strategy",
    [
        merged(2, fused_passes={"enable": True}),
        {"recompute": {"enable": True}, "activation_checkpointing": {"contiguous_memory_optimization": True}},
        {"sharding": {"enable": True, "stage": 3}},
    ],
)
def test_the_check_passes_sound_programs(strategy, checked):
    assert_matches(GPT_TASK, strategy, sizes=(4, 4))


def test_the_check_finds_a_program_that_keeps_its_memory(monkeypatch, checked):
    def outputs_only(scope):
        return [scope.find_var(name).get_tensor() for name in scope.local_var_names() if name[:2] in ("in", "ou")]

    cut_at(monkeypatch, 1)
    monkeypatch.setattr(executor, "_tensors_of", outputs_only)
    monkeypatch.setattr(executor, "_executables", {})
    with pytest.raises(OverwrittenError, match=r"the result of set_value_ \(forward, in 1.*before \w+_grad"):
        assert_matches(blocks(set_item), {})


def test_the_check_finds_an_op_that_writes_into_its_operand(checked):
    def spoil(ctx, op, x):
        tensors.view(x)[:] = 0
        return ()

    class Spoil(auto.Pass):
        def apply(self, graph, context):
            rewriter = context.rewriter(graph)
            for op in rewriter:
                rewriter.keep(op)
                if op.kind == "tanh":
                    rewriter.emit(Primitive("spoil", spoil, effect=True), [op.result], [])
            return rewriter.finish()

    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), passes=[Spoil()])
    with pytest.raises(OverwrittenError, match=r"the result of tanh .* before matmul .* read it"):
        engine.step(*MLP_TASK.batch(np.random.default_rng(0), 4))
