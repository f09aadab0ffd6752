"""Writes to the weights, changes to the optimizer and sparse gradients, on two ranks."""

import tempfile

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from paddle import nn
from parity import (
    MLP_TASK,
    Task,
    assert_matches,
    assert_same_weights,
    eager_step,
    engine_on,
    merged,
    sgd,
    sharded,
    weights_of,
)
from rounding import amp, rounded

from autostrategy import auto
from autostrategy.backend import modes

BATCH = MLP_TASK.batches([6])[0]
MP = {"mesh": {"mp": 2}}
PP = {"mesh": {"pp": 2}, "pipeline": {"enable": True, "accumulate_steps": 2}}
O2 = amp("bfloat16", "o2")


def offloaded():
    disk = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
    return sharded(3) | {"offload": {"param": disk, "optimizer": disk}}


def load_some(model):
    rng = np.random.default_rng(1)
    model[2].set_state_dict(
        {key: rng.normal(size=p.shape).astype("float32") for key, p in model[2].state_dict().items()}
    )


def in_place(model):
    for param in model.parameters():
        param.clip_(-0.25, 0.25).data.scale_(2.0)
    model[0].weight[1:3] = 0.5
    model[6].bias.detach().add_(paddle.arange(5, dtype="float32"))


def past_the_methods(model):
    paddle.assign(paddle.full([7, 12], 0.25), model[0].weight)
    nn.initializer.Constant(0.5)(model[2].bias)
    model[4].weight.data = paddle.eye(12)
    model[4].weight.scale_(0.5)
    model[4].bias.data.copy_(paddle.ones([12]), True)
    model[6].bias.get_tensor().set(np.ones(5, "float32"), modes.place())


def at_random(model):
    paddle.seed(3)
    model[0].bias.normal_()
    nn.initializer.Normal()(model[2].weight)
    model[6].weight.uniform_()


def assert_writes_take_effect(strategy, before=lambda engine: None):
    """The next update equals the first one of an engine that starts from a plain model with the same writes."""
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    engine = engine_on(MLP_TASK, model, sgd(model), strategy)
    engine.step(*BATCH)
    for writes in ((in_place, load_some), (past_the_methods, at_random)):
        plain.set_state_dict(engine.state_dict())
        before(engine)
        with paddle.no_grad():
            for write in writes:
                write(model), write(plain)
        expected = weights_of(plain)
        if strategy.get("amp", {}).get("level") == "o3":
            expected = {key: rounded(value, "bfloat16").numpy() for key, value in plain.state_dict().items()}
        if in_place in writes:  # the other writes are first met by an update
            np.testing.assert_equal(engine.state_dict(), expected)
        twin = MLP_TASK.build()
        twin.set_state_dict(expected)
        fresh = engine_on(MLP_TASK, twin, sgd(twin), strategy)
        assert engine.step(*BATCH) == fresh.step(*BATCH)
        np.testing.assert_equal(engine.state_dict(), fresh.state_dict())


@case(2, dp=O2, stage1=sharded(1) | O2, stage3=sharded(3), offload=offloaded(), mp=MP | O2, pp=PP | O2)
def writes_take_effect(strategy):
    assert_writes_take_effect(strategy)


@case(2)
def writes_before_and_after_parking_both_count():
    model = MLP_TASK.build()
    engine = engine_on(MLP_TASK, model, sgd(model), PP)
    engine.step(*BATCH)
    model[0].bias.set_value(np.ones(12, "float32"))
    engine.offload_states(nvme_path=tempfile.gettempdir())
    model[0].bias.scale_(3.0)
    assert (engine.state_dict()["0.bias"] == 3).all()


@case(2, dp={}, stage3=sharded(3), mp=MP, pp=PP)
def a_write_on_one_rank_is_refused_until_all_make_it(strategy):
    model = MLP_TASK.build()
    engine = engine_on(MLP_TASK, model, sgd(model), strategy)
    engine.step(*BATCH)
    ones = np.ones((12, 5), "float32")
    if paddle.distributed.get_rank() == 0:
        model[6].weight.set_value(ones)
    for _ in range(2):
        with pytest.raises(auto.ModelError, match=r"6.weight was written .* differs between ranks 0 and 1"):
            engine.step(*BATCH)
    model[6].weight.set_value(ones)
    np.testing.assert_equal(engine.state_dict()["6.weight"], ones)


@case(2, offload=offloaded(), mp=MP, pp=PP)
def a_new_group_and_new_settings_keep_the_moments(strategy):
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    own, theirs = (
        paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=[{"params": each[3:].parameters()}])
        for each in (model, plain)
    )
    engine = engine_on(MLP_TASK, model, own, strategy)
    for update in range(4):
        for each, optimizer in ((model, own), (plain, theirs)):
            optimizer._param_groups[0]["beta1"] = 0.9 - update / 10
            if update == 2:
                optimizer._add_param_group({"params": each[:3].parameters(), "learning_rate": 0.5})
                each[0].bias.set_value(np.ones(12, "float32"))
        engine.step(*BATCH)
        eager_step(plain, MLP_TASK.loss, theirs, *BATCH)
        plain.clear_gradients(False)
    assert_same_weights(engine.state_dict(), weights_of(plain))


class Tables(nn.Layer):
    """A table that is looked up twice and has padding, one with a regularizer, and one that is also the head."""

    def __init__(self, sparse):
        super().__init__()
        decayed = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.1))
        self.words = nn.Embedding(23, 6, padding_idx=1, sparse=sparse)
        self.decayed = nn.Embedding(23, 6, sparse=sparse, weight_attr=decayed)
        self.hidden = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        self.tied = nn.Embedding(23, 6, sparse=sparse)

    def forward(self, ids):
        # The last id's row is looked up, but gets a gradient of zero.
        words = (self.words(ids) * paddle.to_tensor([[1.0], [1.0], [0.0]])).sum(1) + self.decayed(ids[:, 0])
        hidden = self.hidden(words) + self.words(22 - ids[:, 0]) + self.tied(ids[:, 1])
        return paddle.matmul(hidden, self.tied.weight, transpose_y=True)


def ids_and_labels(rng, samples):
    ids = rng.integers(0, 23, (samples, 3))
    ids[0, 1] = 1
    return ids, rng.integers(0, 23, samples)


_MAKERS = {True: lambda: Tables(True), False: lambda: Tables(False)}


def tables(sparse):
    return Task(_MAKERS[sparse], ids_and_labels, MLP_TASK.loss)


class SparseAdam(paddle.optimizer.Adam):
    pass


def adam(**options):
    clip = nn.ClipGradByGlobalNorm(0.5)
    return lambda m: paddle.optimizer.Adam(0.05, epsilon=1e-3, parameters=m.parameters(), grad_clip=clip, **options)


SPARSE = {"lazy": adam(lazy_mode=True), "every_row": adam(), "amsgrad": adam(lazy_mode=True, amsgrad=True), "sgd": sgd}


def assert_sparse_matches(strategy, optimizer):
    assert_matches(tables(True), strategy, optimizer, sizes=(4, 3, 4))


@case(
    2,
    dp=merged(2),
    stage2=sharded(2) | {"fused_passes": {"enable": True}, "recompute": {"enable": True}},
    offload=offloaded(),
    mp=MP | {"mp_optimization": {"replace_with_c_embedding": True}},
    pp=PP,
)
def lazy_adam_steps_the_rows_of_the_whole_batch(strategy):
    assert_sparse_matches(strategy, SPARSE["lazy"])


if __name__ == "__main__":
    run_cases()
