"""An op that mixes the samples of a batch runs on all of them, and no other op does."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from parity import Task, assert_matches, features, merged, sgd
from runs import engine_for

from autostrategy import auto

ALONG = {
    "softmax": F.softmax,
    "log_softmax": F.log_softmax,
    "layer_norm": lambda x, axis: F.layer_norm(x, 6) if axis else F.layer_norm(x.T, x.shape[0]).T,
    "flip": paddle.flip,
    "roll": lambda x, axis: x.roll(1, axis),
    "cumsum": paddle.cumsum,
    "cumprod": paddle.cumprod,
    "sort": paddle.sort,
    "topk": lambda x, axis: paddle.topk(x, x.shape[axis], axis)[0],
    "reversed": lambda x, axis: x[:, ::-1] if axis else x[::-1],
    "swapped halves": lambda x, axis: paddle.concat(paddle.split(x, 2, axis)[::-1], axis),
    "evens first": lambda x, axis: paddle.concat([x[:, ::2], x[:, 1::2]] if axis else [x[::2], x[1::2]], axis),
    "counting down": lambda x, axis: x.index_select(paddle.arange(x.shape[axis] - 1, -1, -1), axis),
    "neighbours": lambda x, axis: paddle.gather(x, (paddle.arange(x.shape[axis]) + 1) % x.shape[axis], axis),
    "take_along_axis": lambda x, axis: paddle.take_along_axis(x, (x > 0).astype("int64"), axis),
    "randperm": lambda x, axis: x.index_select(paddle.randperm(x.shape[axis]), axis),
}
MIXING = {
    "a reshape in place of a transpose": lambda x, y: x.reshape([6, -1]).T,
    "pairs of samples": lambda x, y: x.reshape([-1, 2, 6]).flip(1).reshape([-1, 6]),
    "places in the whole batch, given as labels": lambda x, y: paddle.gather(x.flatten(), y).unsqueeze(1),
    "tril": lambda x, y: paddle.tril(x),
}
APART = {
    "each sample's own element": lambda x, y: x[paddle.arange(x.shape[0]), y].unsqueeze(1),
    "the same, flattened": lambda x, y: paddle.gather(x.flatten(), paddle.arange(x.shape[0]) * 6 + y).unsqueeze(1),
    "two towers in one batch": lambda x, y: paddle.multiply(*paddle.split(paddle.concat([x, x + 1]).tanh(), 2)),
    "features first": lambda x, y: x.T.flatten().tanh().reshape([6, -1]).T,
}


def gathers(mix, samples=8, is_random=False):
    task = Task(lambda: nn.Linear(7, 6), features(7), lambda x, y: F.cross_entropy(x + mix(x, y), y))
    if not is_random:
        assert_matches(task, merged(2), sizes=[samples])
    return "batch_gather" in engine_for(task, {}).dry_run(*task.batches([samples])[0], world_size=2)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALONG)
def test_only_work_along_the_samples_gathers_them(name, axis):
    assert gathers(lambda x, y: ALONG[name](x, axis), is_random=name == "randperm") == (axis == 0)


@pytest.mark.parametrize("name", MIXING)
def test_other_ways_to_mix_samples_gather_them(name):
    assert gathers(MIXING[name])


@pytest.mark.parametrize("samples", [2, 8])
@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_are_not_gathered(name, samples):
    assert not gathers(APART[name], samples)


def test_all_micro_batches_draw_one_permutation_of_the_batch():
    model = nn.Linear(1, 1, nn.initializer.Constant(1), False)
    shuffled = lambda x, y: (x[paddle.randperm(8)] + y).mean()  # noqa: E731
    values = 2.0 ** np.arange(8, dtype="float32")[:, None]
    assert auto.Engine(model, shuffled, sgd(model), strategy=merged(4)).step(values, 0 * values) == values.mean()
