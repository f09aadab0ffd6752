"""Sharding on real ranks."""

import gc
import itertools

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from paddle import nn
from parity import (
    CONV_TASK,
    GPT_TASK,
    HOOKED_TASK,
    MLP_TASK,
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    clipped_sgd,
    eager_step,
    features,
    merged,
    sgd,
    sharded,
    tokens,
    weights_of,
)
from static_scripts import assert_static_matches

from autostrategy import auto
from autostrategy.backend.tensors import peak_bytes
from autostrategy.comm import world
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.models.gpt import GPT

SMALL = {"grad_bucket_size_numel": 170}
OVERLAP = {"enable_overlap": True, **SMALL}
WHOLE = {"partition_algor": "use_order"}
STAGES = {"stage1": 1, "stage2": 2, "stage3": 3}

TIED_TASK = Task(lambda: GPT(32, 16, 4, 1, 16), tokens(), GPT_TASK.loss)
WIDE_TASK = Task(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))), features(256))
WIDE_BYTES = 4 * 24 * 257 * 256
ONE_LAYER = {"grad_bucket_size_numel": 257 * 256}

OPTIMIZERS = {
    "sgd": lambda **common: paddle.optimizer.SGD(0.1, weight_decay=0.01, **common),
    "momentum": lambda **common: paddle.optimizer.Momentum(0.1, use_nesterov=True, weight_decay=0.01, **common),
    "adam": lambda **common: paddle.optimizer.Adam(0.01, epsilon=1e-3, weight_decay=0.01, **common),
    "adamw": lambda **common: paddle.optimizer.AdamW(0.01, epsilon=1e-3, weight_decay=0.1, **common),
    "lamb": lambda **common: paddle.optimizer.Lamb(0.01, epsilon=1e-3, **common),
}
CLIPS = {"value": nn.ClipGradByValue(0.03), "norm": nn.ClipGradByNorm(0.1), "global": nn.ClipGradByGlobalNorm(0.2)}


def optimizer_of(name, clip=None):
    return lambda model: OPTIMIZERS[name](parameters=model.parameters(), grad_clip=CLIPS.get(clip))


def allocated():
    gc.collect()
    peak_bytes(reset=True)
    return peak_bytes()


@case(2, stage1=(1, True, sgd), stage2=(2, False, adamw), stage3=(3, True, clipped_sgd))
def merged_gpt_with_a_tied_head_matches_one_device(stage, overlap, optimizer):
    strategy = sharded(stage, enable_overlap=overlap, grad_bucket_size_numel=700)
    assert_matches(TIED_TASK, merged(2, **strategy), optimizer, sizes=(8, 8, 5))


# Each optimizer and each kind of clipping meets every stage. No bucket of this model divides by 3 without padding.
@case(
    3,
    **{
        f"{name}-{clip}-stage{(i + j) % 3 + 1}": (name, clip, (i + j) % 3 + 1, OVERLAP if i % 2 else SMALL)
        for (i, name), (j, clip) in itertools.product(enumerate(OPTIMIZERS), enumerate(CLIPS))
    },
)
def every_optimizer_and_clipping_matches_one_device(name, clip, stage, fields):
    task = Task(lambda: nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5)), features(7))
    assert_matches(task, sharded(stage, **fields), optimizer_of(name, clip), sizes=(6, 6, 6))


@case(3, **STAGES)
def whole_weights_and_ranks_without_samples_match_one_device(stage):
    engine = assert_matches(CONV_TASK, merged(2, **sharded(stage, **WHOLE)), sizes=(1, 6, 4))
    for bucket in engine._session.plan.graph.buckets:
        shard = bucket.numel // 3
        assert all(member.offset // shard == (member.end - 1) // shard for member in bucket.members)


@case(
    4,
    stage1=(1, 2, OVERLAP, sgd),
    stage2=(2, 2, SMALL, clipped_sgd),
    stage3=(3, 2, OVERLAP, sgd),
    lamb=(2, 2, OVERLAP, optimizer_of("lamb", "norm")),
    alone=(3, 1, OVERLAP, clipped_sgd),
    full=(3, 4, OVERLAP, adamw),
)
def any_degree_that_divides_the_ranks_matches_one_device(stage, degree, fields, optimizer):
    assert_matches(MLP_TASK, merged(2, **sharded(stage, degree=degree, **fields)), optimizer, sizes=(8, 8, 3))


class Patchy(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.unused = nn.Linear(7, 9), nn.Linear(9, 9), nn.Linear(9, 9)
        self.detached, self.twice, self.last = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 5)
        self.frozen.weight.stop_gradient = True

    def forward(self, x):
        x = self.frozen(self.first(x).tanh())
        return self.last(self.twice(self.twice(x + self.detached(x).detach()).tanh()))


@case(2, **STAGES)
def weights_without_gradients_stay_bit_identical_and_all_others_move(stage):
    task = Task(Patchy, features(7))
    before = weights_of(task.build())
    after = assert_matches(task, sharded(stage, **OVERLAP), optimizer_of("adamw"), sizes=(4, 4)).state_dict()
    still = {key for key in before if np.array_equal(before[key], after[key])}
    assert still == {"frozen.weight", "unused.weight", "unused.bias", "detached.weight", "detached.bias"}


@case(2)
def state_survives_evaluating_first_freezing_and_a_new_length():
    model, plain = TIED_TASK.build(), TIED_TASK.build()
    engine, theirs = auto.Engine(model, TIED_TASK.loss, adamw(model), strategy=sharded(3)), adamw(plain)
    rng = np.random.default_rng(0)
    engine.evaluate(list(zip(*tokens()(rng, 2))), batch_size=2, verbose=0)
    for length, frozen in ((8, False), (5, False), (5, True)):
        model.norm.weight.stop_gradient = plain.norm.weight.stop_gradient = frozen
        batch = tokens(length)(rng, 4)
        engine.step(*batch)
        eager_step(plain, TIED_TASK.loss, theirs, *batch)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(4)
def the_global_norm_counts_every_element_once():
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([8])
    engine = auto.Engine(model, MLP_TASK.loss, clipped_sgd(model), strategy=sharded(2, degree=2, **SMALL))
    engine.step(inputs, labels)
    MLP_TASK.loss(plain(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).backward()
    grads = np.concatenate([param.grad.numpy().ravel() for param in plain.parameters()])
    assert engine.grad_norm == pytest.approx(np.linalg.norm(grads), rel=1e-5)


@case(4, stage1=(1, 4, 10, 1), stage2=(2, 4, 7, 1), stage3=(3, 4, 4, 1.5), groups=(2, 2, 10, 1))
def memory_and_traffic_follow_the_formulas_and_the_dry_run(stage, degree, bytes_each, traffic):
    before, (batch,) = allocated(), WIDE_TASK.batches([4])
    model = WIDE_TASK.build()
    engine = auto.Engine(model, WIDE_TASK.loss, adamw(model), strategy=sharded(stage, degree=degree, **ONE_LAYER))
    engine.step(*batch)
    kept, sent = allocated() - before, world().sent_bytes
    engine.step(*batch)
    peak, sent = peak_bytes() - before, world().sent_bytes - sent
    assert kept == pytest.approx(bytes_each * WIDE_BYTES / 4, rel=0.02)
    assert sent <= 1.001 * traffic * (2 * WIDE_BYTES * 3 / 4)  # plain dp's ring all-reduce
    predicted = DryRun(engine._session, Batch.of(*batch), 4, None, None).figures()[world().rank]
    assert sent == pytest.approx(predicted.sent_bytes, rel=0.001)
    assert peak == pytest.approx(predicted.peak_bytes, rel=0.1)


@case(4)
def a_lazy_model_is_never_whole_on_one_rank():
    expected, before = weights_of(WIDE_TASK.build()), allocated()
    with paddle.LazyGuard():
        model = WIDE_TASK.build()
    engine = auto.Engine(model, WIDE_TASK.loss, strategy=sharded(3, **ONE_LAYER))
    engine.evaluate(list(zip(*WIDE_TASK.batches([4])[0])), batch_size=4, verbose=0)
    assert peak_bytes() - before < 0.4 * WIDE_BYTES
    np.testing.assert_equal(engine.state_dict(), expected)


@case(2)
def the_model_follows_at_stage_2_and_says_why_not_at_stage_3():
    ((inputs, labels),) = MLP_TASK.batches([4])
    models = {stage: MLP_TASK.build() for stage in (2, 3)}
    for stage, model in models.items():
        engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=sharded(stage))
        engine.step(inputs, labels)
    assert_same_weights(weights_of(models[2]), engine.state_dict())
    for use in (lambda: model(paddle.to_tensor(inputs)), lambda: weights_of(model)):
        with pytest.raises(auto.ModelError, match=r"released.*engine\.state_dict\(\)"):
            use()


@case(2)
def seven_samples_give_the_one_device_metric_and_outputs_between_updates():
    engine = assert_matches(MLP_TASK, sharded(3, **OVERLAP), sizes=(4,), metrics=paddle.metric.Accuracy())
    plain, ((inputs, labels),) = MLP_TASK.build(), MLP_TASK.batches([7])
    plain.set_state_dict(engine.state_dict())
    logits, data = plain(paddle.to_tensor(inputs)), list(zip(inputs, labels))
    logs = engine.evaluate(data, batch_size=3, verbose=0)
    assert logs["acc"] == pytest.approx((logits.numpy().argmax(1) == labels).mean())
    assert logs["loss"] == pytest.approx(MLP_TASK.loss(logits, paddle.to_tensor(labels)).item(), rel=1e-6)
    outputs = np.concatenate([batch[0] for batch in engine.predict(data, batch_size=3, verbose=0)])
    np.testing.assert_allclose(outputs, logits.numpy(), atol=1e-6)


@case(2, **STAGES)
def a_static_script_matches_one_device(stage):
    assert_static_matches(sharded(stage, **OVERLAP), declared=-1, sizes=(8, 5, 1))


@case(
    2,
    dp={"dp_optimization": {"enable": True}},
    stage1=sharded(1, **OVERLAP),
    stage3=merged(2, **sharded(3, **OVERLAP)),
    mp={"mesh": {"mp": 2}},
    pp={"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 2, "schedule_mode": "ZBH1"}},
)
def gradient_hooks_get_whole_gradients(strategy):
    assert_matches(HOOKED_TASK, strategy, clipped_sgd)


if __name__ == "__main__":
    run_cases()
