"""Datasets and loaders of every kind, and plain Paddle's training on them."""

import multiprocessing
import random

import numpy as np
import paddle
from paddle import io
from parity import MLP_TASK, eager_step, sgd, weights_of

from autostrategy import auto

COUNT = 22
X, Y = MLP_TASK.batch(np.random.default_rng(0), COUNT)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


class Data(io.Dataset):
    """`noise(self, index)` stands for a transform. `reads` counts in workers too."""

    def __init__(self, noise=None):
        self.noise, self.rng, self.calls = noise, np.random.default_rng(1), 0
        self.reads = multiprocessing.Value("i")

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        self.calls += 1
        return X[index] + np.float32(self.noise(self, index) if self.noise else 0), Y[index]


def global_noise(data, index):
    return np.random.rand() + random.random() + paddle.rand([]).item()


def own_flips(data, index):
    return data.rng.random() < 0.1


def late_noise(data, index):
    return np.random.rand() if index == 13 else 0


def counted_noise(data, index):
    return data.calls % 5 / 5


class Stream(io.IterableDataset):
    def __iter__(self):
        info = io.get_worker_info()
        assert info is None or info.dataset is self
        own = range(COUNT)[info.id :: info.num_workers] if info else range(COUNT)
        for index in np.random.permutation(own):
            yield X[index] + np.float32(np.random.rand()), Y[index]


class Rotating(io.BatchSampler):
    """It counts its passes after the last batch, under a name of its own."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 3

    def __iter__(self):
        yield from np.roll(np.arange(COUNT), self.passes)[:18].reshape(3, 6).tolist()
        self.passes += 1


def centred(samples):
    """Gives other rows for a part of a batch, in the same shapes."""
    assert all(type(sample) is tuple and type(sample[1]) is np.int64 for sample in samples)
    x, y = map(np.stack, zip(*samples))
    return x - x.mean(0), y


def mixed_up(samples):
    x, y = map(np.stack, zip(*samples))
    return x + np.float32(0.1) * x[np.random.permutation(len(x))], y


def shuffled(noise=None, **options):
    return lambda: io.DataLoader(Data(noise), batch_size=6, shuffle=True, **options)


def sampled(sampler, **options):
    def make():
        data = Data(global_noise)
        return io.DataLoader(data, batch_sampler=io.BatchSampler(sampler=sampler(data), batch_size=6), **options)

    return make


def endless():
    rng = random.Random(0)
    while True:
        yield rng.randrange(COUNT)


def by_epoch():
    return io.DataLoader(data := Data(), batch_sampler=io.DistributedBatchSampler(data, 6, 1, 0, shuffle=True))


LOADERS = {
    "shuffled": shuffled(),
    "global_noise": shuffled(global_noise),
    "own_generator": shuffled(own_flips),
    "late_noise": shuffled(late_noise),
    "collate": shuffled(collate_fn=centred),
    "random_collate": shuffled(collate_fn=mixed_up),
    "workers": shuffled(num_workers=2),
    "workers_noise": shuffled(global_noise, num_workers=3),
    "workers_late_noise": shuffled(late_noise, num_workers=3),
    "workers_counter": shuffled(counted_noise, num_workers=2, use_shared_memory=False),
    "workers_collate": shuffled(collate_fn=mixed_up, num_workers=2),
    "persistent": shuffled(global_noise, num_workers=3, persistent_workers=True),
    "weighted": sampled(lambda data: io.WeightedRandomSampler(np.arange(1.0, COUNT + 1), 15)),
    "subset": sampled(lambda data: io.SubsetRandomSampler(list(range(3, 20))), num_workers=1),
    "generator": sampled(lambda data: io.RandomSampler(data, generator=endless())),
    "by_epoch": by_epoch,
    "own_sampler": lambda: io.DataLoader(Data(), batch_sampler=Rotating()),
    "stream": lambda: io.DataLoader(Stream(), batch_size=6, drop_last=True),
    "workers_stream": lambda: io.DataLoader(Stream(), batch_size=6, num_workers=2),
}


def plain_training(make_loader, epochs=3):
    model = MLP_TASK.build()
    optimizer, loader = sgd(model), make_loader()
    seed_all()
    for _ in range(epochs):
        for x, y in loader:
            eager_step(model, MLP_TASK.loss, optimizer, x.numpy(), y.numpy())
    if loader._iterator:
        loader._iterator._try_shutdown_all()
    return weights_of(model)


def fitted(loader, strategy=None, epochs=3, seed=0, metrics=None, **options):
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), metrics, strategy=strategy)
    seed_all(seed)
    engine.fit(loader, epochs=epochs, verbose=0, **options)
    return engine
