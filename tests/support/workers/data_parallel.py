"""Data parallelism on real ranks."""

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from paddle import nn
from parity import (
    CONV_TASK,
    GPT_TASK,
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
    weights_of,
)

from autostrategy import auto
from autostrategy.comm import launched, world

BUCKETS = {"dp_optimization": {"enable": True, "fuse_grad_size_in_MB": 0.004}}


@case(2, plain=({}, sgd), buckets=(BUCKETS, clipped_sgd), merged=(merged(3, **BUCKETS), adamw))
def gpt_matches_one_device(strategy, optimizer):
    assert_matches(GPT_TASK, strategy, optimizer)


@case(2)
def a_rank_without_samples_still_gives_the_one_device_update():
    assert_matches(CONV_TASK, merged(2, **BUCKETS), sizes=(1, 3, 8))


@case(2)
def pieces_count_by_their_live_labels():
    def batch(rng, samples):
        inputs, labels = rng.integers(0, 32, (samples, 9)), rng.integers(1, 32, (samples, 9))
        labels[0, 2:], labels[2] = 0, 0  # 2, 9, none and 9 live labels
        return inputs, labels

    assert_matches(Task(GPT_TASK.make, batch, GPT_TASK.loss), merged(2), sizes=(4, 4))


@case(2)
def training_starts_from_the_weights_of_rank_0():
    paddle.seed(launched()[0])
    model = MLP_TASK.make()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model))
    plain = MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([6])
    engine.step(inputs, labels)
    eager_step(plain, MLP_TASK.loss, sgd(plain), inputs, labels)
    assert_same_weights(weights_of(model), weights_of(plain))


@case(2)
def gradients_are_reduced_once_per_update_and_as_predicted():
    model = GPT_TASK.build()
    nbytes = sum(param.numpy().nbytes for param in model.parameters())
    engine = auto.Engine(model, GPT_TASK.loss, sgd(model), strategy=merged(4, **BUCKETS))
    ((inputs, labels),) = GPT_TASK.batches([8])
    engine.step(inputs, labels)
    before = world().sent_bytes
    engine.step(inputs, labels)
    assert nbytes <= world().sent_bytes - before < 1.02 * nbytes


@case(2)
def unscaled_gradients_are_summed_over_the_ranks():
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([8])
    loss = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy={"gradient_scale": False}).step(inputs, labels)
    doubled = paddle.optimizer.SGD(0.2, parameters=plain.parameters())
    assert loss == pytest.approx(eager_step(plain, MLP_TASK.loss, doubled, inputs, labels), rel=1e-6)
    assert_same_weights(weights_of(model), weights_of(plain))


@case(2)
def each_rank_may_bring_its_own_share():
    model, plain = GPT_TASK.build(), GPT_TASK.build()
    ((inputs, labels),) = GPT_TASK.batches([7])
    own = slice(0, 2) if launched()[0] == 0 else slice(2, 7)
    auto.Engine(model, GPT_TASK.loss, sgd(model), strategy={"split_data": False}).step(inputs[own], labels[own])
    eager_step(plain, GPT_TASK.loss, sgd(plain), inputs, labels)
    assert_same_weights(weights_of(model), weights_of(plain))


@case(2)
def seven_samples_give_the_one_device_metric_and_seven_outputs():
    model = MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([7])
    logits = model(paddle.to_tensor(inputs))
    engine = auto.Engine(model, MLP_TASK.loss, metrics=paddle.metric.Accuracy())
    data = list(zip(inputs, labels))
    logs = engine.evaluate(data, batch_size=3, verbose=0)
    assert logs["acc"] == pytest.approx((logits.numpy().argmax(1) == labels).mean())
    assert logs["loss"] == pytest.approx(MLP_TASK.loss(logits, paddle.to_tensor(labels)).item(), rel=1e-6)
    outputs = np.concatenate([batch[0] for batch in engine.predict(data, batch_size=3, verbose=0)])
    np.testing.assert_allclose(outputs, logits.numpy(), atol=1e-6)


@case(2)
def dropout_masks_differ_between_ranks():
    class Dropping(nn.Linear):
        def forward(self, x):
            kept = nn.functional.dropout(paddle.ones([x.shape[0], 64]), 0.5)
            auto.fetch(kept, "kept")
            return super().forward(x) * kept.mean(1, keepdim=True)

    model = Dropping(7, 5)
    ((inputs, labels),) = MLP_TASK.batches([4])
    history = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=merged(2)).fit(
        list(zip(inputs, labels)), batch_size=4, epochs=2, verbose=0
    )
    masks = np.concatenate([fetches["kept"] for fetches in history.history["fetches"]])
    assert len(np.unique(masks, axis=0)) == 8


@case(2)
def batch_norm_statistics_are_the_mean_of_the_ranks():
    task = Task(lambda: nn.Sequential(nn.BatchNorm1D(7), nn.Linear(7, 5)), features(7))
    model = task.build()
    ((inputs, labels),) = task.batches([7])
    auto.Engine(model, task.loss, sgd(model)).step(inputs, labels)
    np.testing.assert_allclose(weights_of(model)["0._mean"], 0.1 * inputs.mean(0), atol=1e-6)


@case(2)
def a_static_script_matches_one_device():
    from static_scripts import assert_static_matches

    assert_static_matches(BUCKETS, declared=-1, sizes=(8, 5, 1))
    assert_static_matches(merged(2), declared=2, sizes=(8, 8))


@case(2)
def ranks_that_disagree_are_told_so():
    rank = launched()[0]
    ((inputs, labels),) = MLP_TASK.batches([4])

    def step(model, strategy, inputs):
        auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=strategy).step(inputs, labels)

    with pytest.raises(auto.StrategyError, match="k_steps is 2 on rank 0 but 3 on rank 1"):
        step(MLP_TASK.build(), merged(2 + rank), inputs)
    with pytest.raises(auto.ModelError, match=r"weight is float32\[7, 5\] on rank 0 but float32\[7, 6\]"):
        step(nn.Linear(7, 5 + rank), {}, inputs)
    with pytest.raises(auto.ModelError, match="is tanh in 1 on rank 0 but relu in 1 on rank 1"):
        step(nn.Sequential(nn.Linear(7, 5), nn.ReLU() if rank else nn.Tanh()), {}, inputs)
    with pytest.raises(auto.ModelError, match=r"different batches: inputs .* split_data: false"):
        step(MLP_TASK.build(), {}, inputs + rank)


@case(2)
def a_non_finite_gradient_on_one_rank_stops_all_and_changes_nothing():
    model = MLP_TASK.build()
    before = weights_of(model)
    ((inputs, labels),) = MLP_TASK.batches([4])
    inputs[3, 0] = np.nan
    with pytest.raises(FloatingPointError, match=r"the gradient of \S+ is not finite"):
        auto.Engine(model, MLP_TASK.loss, sgd(model)).step(inputs, labels)
    np.testing.assert_equal(weights_of(model), before)


if __name__ == "__main__":
    run_cases()
