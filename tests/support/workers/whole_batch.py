"""Losses, state and batch norm of the whole batch, on two ranks."""

import batch_losses
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from batch_losses import CHEAP, TASKS, Net, batch, each
from cases import case, run_cases
from paddle import nn
from parity import (
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    eager_step,
    features,
    merged,
    sgd,
    sharded,
    weights_of,
)

from autostrategy import auto
from autostrategy.comm import world

HARD = [name for name in TASKS if name not in CHEAP]
ONE_SUM = ["ignore_index", "selected", "shortcut", "root", "guarded_mean", "positive_mean"]
VARIED = ["guarded_mean", "dice", "contrastive", "hard_negatives", "on_host", "Attends", "Experts", "State"]
LAYOUTS = {
    "dp": ({}, ONE_SUM + HARD),
    "merged": (merged(2, **sharded(2), fused_passes={"enable": True}), ONE_SUM + HARD[::2]),
    "stage3": (merged(2, **sharded(3, enable_overlap=True), recompute={"enable": True}), VARIED),
    "1f1b": ({"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 3}}, [*VARIED, "centred", "Mixup", "Queue"]),
    "zero-bubble": ({"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 3, "schedule_mode": "ZBH1"}}, VARIED[:3]),
    "mp": (merged(2, mesh={"mp": 2}), VARIED[::2]),
}


@case(2, **{f"{layout}-{name}": (name, strategy) for layout, (strategy, names) in LAYOUTS.items() for name in names})
def matches(name, strategy):
    """With three samples and two merge steps, one micro-batch is a stand-in."""
    assert_matches(TASKS[name], {**strategy, "timeout": 60}, adamw if name in ONE_SUM else sgd, sizes=(7, 3))


def own(arrays):
    return [array[4:] if world().rank else array[:4] for array in arrays]


@case(2, **{name: (name,) for name in ("shortcut", "hard_negatives", "by_sample", "Mixup", "Experts", "HostAcross")})
def ranks_that_bring_their_own_shares_match(name):
    task = TASKS[name]
    model, plain = task.build(), task.build()
    engine = auto.Engine(model, task.loss, sgd(model), strategy={"split_data": False, "timeout": 60})
    for inputs, labels in task.batches([7, 7]):
        labels[:4] = np.maximum(labels[:4], name == "shortcut")  # alone, the first rank would take the shortcut
        expected = eager_step(plain, task.loss, sgd(plain), inputs, labels)
        np.testing.assert_allclose(engine.step(*own([inputs, labels])), expected, rtol=2e-5)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(2)
def a_mean_over_live_tokens_sends_a_few_scalars():
    sent = {}
    for name in ("mean", "guarded_mean"):
        model, arrays = Net(), batch(np.random.default_rng(0), 64)
        engine = auto.Engine(model, TASKS[name].loss, sgd(model), strategy=merged(4))
        engine.step(*arrays)
        before = world().sent_bytes
        engine.step(*arrays)
        sent[name] = world().sent_bytes - before
    assert 0 < sent["guarded_mean"] - sent["mean"] <= 4 * 8


@case(2)
def a_buffer_that_is_named_after_its_tensor_is_the_same_on_all_ranks():
    def anchored():
        model, _ = Net(), [paddle.to_tensor([0.0]) for _ in range(world().rank)]
        anchors = paddle.to_tensor([1.0])
        model.register_buffer(anchors.name, anchors, persistable=False)
        return model

    assert_matches(Task(anchored, batch), {}, sizes=(4,))


def normalized(norm=nn.BatchNorm2D):
    return nn.Sequential(nn.Conv2D(3, 4, 3), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1D(5))


def offset(rng, samples):
    inputs, labels = features(3, 4, 4)(rng, samples)
    return inputs * np.arange(1, samples + 1, dtype="float32")[:, None, None, None] + 3, labels


@case(2, plain=({},), fused=({**sharded(3), "recompute": {"enable": True}, "fused_passes": {"enable": True}},))
def synchronized_batch_norm_matches(strategy):
    assert_matches(Task(normalized, offset), {"sync_batch_norm": True, **strategy}, sizes=(8, 7))


@case(2)
def a_sync_batch_norm_layer_needs_no_setting():
    task = Task(lambda: normalized()[:5], offset)
    plain, model = task.build(), nn.SyncBatchNorm.convert_sync_batchnorm(task.build())
    engine = auto.Engine(model, task.loss, sgd(model))
    for inputs, labels in task.batches([8, 1]):
        engine.step(inputs, labels)
        eager_step(plain, task.loss, sgd(plain), inputs, labels)
    assert_same_weights(engine.state_dict(), weights_of(plain))


class NormInRegion(Net):
    def setup(self):
        self.norm = nn.BatchNorm1D(6)

    def middle(self, h):
        return self.norm.forward(h) * paddle.to_tensor(1 + (h.numpy() > 0).astype("float32"))


class NormOfSelection(NormInRegion):
    def middle(self, h):
        rows = paddle.nonzero(h[:, 0, 0] > h[:, 0, 0].detach().max() - 1e-4).flatten()
        return paddle.index_add(h, rows, 0, self.norm(h[rows]))


@case(2)
def a_rank_that_selects_no_row_adds_nothing_to_the_statistics():
    assert_matches(Task(NormOfSelection, batch), {"sync_batch_norm": True}, sizes=(8,))


@case(2)
def batch_norm_in_a_region_is_synchronized_too():
    assert_matches(Task(NormInRegion, batch), {"sync_batch_norm": True}, sizes=(8,))


def averaged_count(x, y, ranks):
    count = batch_losses.live(y).sum()
    if ranks > 1:
        dist.all_reduce(count)
    return (each(x, y) * batch_losses.live(y)).sum() / (count / ranks)


@case(2, whole=({},), merged=(merged(2),), apart=({"whole_batch_loss": False},), mp=({"mesh": {"mp": 2}},))
def a_count_that_the_loss_averages_itself_is_not_counted_twice(strategy):
    task = Task(Net, batch, lambda x, y: averaged_count(x, y, 2))
    model, plain = task.build(), task.build()
    engine = auto.Engine(model, task.loss, sgd(model), strategy={**strategy, "timeout": 60})
    for inputs, labels in task.batches([8, 8]):
        expected = eager_step(plain, lambda x, y: averaged_count(x, y, 1), sgd(plain), inputs, labels)
        np.testing.assert_allclose(engine.step(inputs, labels), expected, rtol=2e-5)
    assert_same_weights(engine.state_dict(), weights_of(plain))


def against_all(own_features, everyones, rank):
    labels = paddle.arange(own_features.shape[0]) + rank * own_features.shape[0]
    return nn.functional.cross_entropy(paddle.matmul(own_features, everyones, transpose_y=True), labels)


@case(2)
def a_loss_that_gathers_by_itself_gives_data_parallels_result():
    def loss(x, y):
        everyones = []
        dist.all_gather(everyones, x[:, 1])
        return against_all(x[:, 0], paddle.concat(everyones), dist.get_rank())

    def both(x, y):
        return sum(against_all(half, x[:, 1].detach(), rank) for rank, half in enumerate(x[:, 0].chunk(2))) / 2

    task = Task(Net, batch, loss)
    model, plain = task.build(), task.build()
    engine = auto.Engine(model, loss, sgd(model), strategy={"timeout": 60})
    for inputs, labels in task.batches([8, 8]):
        np.testing.assert_allclose(
            engine.step(inputs, labels), eager_step(plain, both, sgd(plain), inputs, labels), 2e-5
        )
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(2)
def an_error_before_a_collective_on_one_rank_ends_the_batch_on_all():
    def loss(x, y):
        if y.numpy().max() > 4:
            raise IndexError("no such class")
        return averaged_count(x, y, 2)

    model, (inputs, labels) = Net(), batch(np.random.default_rng(0), 8)
    engine = auto.Engine(model, loss, sgd(model), strategy={"whole_batch_loss": False, "timeout": 60})
    engine.step(inputs, labels)
    labels[-1] = 5
    with pytest.raises(auto.ModelError, match=r"no such class|do not make this call"):
        engine.step(inputs, labels)


if __name__ == "__main__":
    run_cases()
