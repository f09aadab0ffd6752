"""Models, data and comparisons that the tests of checkpoints and of the Engine share."""

import shutil

import numpy as np
import paddle
from paddle import nn
from parity import MLP_TASK, adamw, eager_step, weights_of
from paths import FIXTURES

from autostrategy import auto

# Written by workers/checkpoints.py on 4 ranks, after the first two of FIXTURE_SIZES. It must load for ever.
FIXTURE = FIXTURES / "checkpoint-v1"
FIXTURE_SIZES = (8, 8, 8, 8)


def engine_for(task=MLP_TASK, optimizer=adamw, strategy=None, seed=0, metrics=None):
    """With a seed other than 0 the weights differ from the task's, so only a load can make them agree."""
    paddle.seed(seed)
    model = task.make()
    return auto.Engine(model, task.loss, optimizer and optimizer(model), metrics, strategy=strategy)


def schedule_of(optimizer):
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def train(engine, batches):
    losses = []
    for batch in batches:
        losses.append(engine.step(*batch))
        if schedule := schedule_of(engine.optimizer):
            schedule.step()
    return losses


def plain_weights(task, optimizer, batches):
    model = task.build()
    own = optimizer(model)
    for batch in batches:
        eager_step(model, task.loss, own, *batch)
        if schedule := schedule_of(own):
            schedule.step()
    return weights_of(model)


def warm_adamw(model):
    lr = paddle.optimizer.lr
    rate = lr.LinearWarmup(lr.CosineAnnealingWarmRestarts(0.01, 2, 2), 1, 0.001, 0.01)
    return paddle.optimizer.AdamW(rate, epsilon=1e-3, parameters=model.parameters())


def rmsprop(model):
    return paddle.optimizer.RMSProp(0.01, momentum=0.5, centered=True, epsilon=1e-3, parameters=model.parameters())


def noisy():
    return nn.Sequential(nn.Linear(7, 12), nn.BatchNorm1D(12), nn.Dropout(0.3), nn.Tanh(), nn.Linear(12, 5))


def assert_identical(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], value, err_msg=key)


def shard_of(folder):
    (path,) = folder.glob("*.safetensors")
    return path


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def in_manifest(old, new):
    return lambda folder: edit(folder / "manifest.json", lambda data: data.replace(old, new))


DAMAGE = {
    "truncated": (lambda f: edit(shard_of(f), lambda data: data[:-4]), r"shard-.* bytes, but"),
    "missing": (lambda f: shard_of(f).unlink(), r"shard-.* is missing"),
    "flipped": (lambda f: edit(shard_of(f), lambda data: data[:-1] + bytes([data[-1] ^ 1])), r"shard-.*checksum"),
    "zeroed": (lambda f: edit(shard_of(f), lambda data: bytes(len(data))), r"shard-.*header"),
    "newer": (in_manifest(b'"version": 1', b'"version": 3'), "format version 3.*up to version 2"),
    "edited": (in_manifest(b'"updates": 2', b'"updates": 7'), r"manifest\.json.*checksum"),
    "cut": (lambda f: edit(f / "manifest.json", lambda data: data[:50]), r"manifest\.json.*not JSON"),
    "foreign": (lambda f: (f / "manifest.json").write_text("[]"), "not a checkpoint's manifest"),
    "unfinished": (lambda f: (f / "manifest.json").unlink(), r"has no manifest\.json"),
    "absent": (shutil.rmtree, "does not exist"),
}


class Samples(paddle.io.Dataset):
    """With `jitter`, it draws from the global generators as a transform would."""

    def __init__(self, count, seed=0, jitter=False):
        self.x, self.y = MLP_TASK.batch(np.random.default_rng(seed), count)
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = np.random.rand() + paddle.rand([]).item() if self.jitter else 0
        return self.x[index] + np.float32(noise), self.y[index]

    def batches(self, size):
        return [(self.x[start : start + size], self.y[start : start + size]) for start in range(0, len(self), size)]


class Stream(paddle.io.IterableDataset):
    def __init__(self, samples, indices=None, shuffled=False):
        self.samples, self.shuffled = samples, shuffled
        self.indices = range(len(samples)) if indices is None else indices

    def __iter__(self):
        for index in np.random.permutation(self.indices) if self.shuffled else self.indices:
            yield self.samples[index]


class AfterUpdate(paddle.callbacks.Callback):
    """Calls `action(engine)` once, after the update with that number."""

    def __init__(self, number, action):
        self.number, self.action = number, action

    def on_train_batch_end(self, step, logs=None):
        if self.model.updates == self.number:
            self.action(self.model)


class Recorder(paddle.callbacks.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, step, logs=None):
        self.steps.append(logs)
