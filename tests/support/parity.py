"""Training under a strategy beside plain eager Paddle, in this process or on every rank of a launch."""

import weakref
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import nn

from autostrategy import auto
from autostrategy.graph.primitives.python import may_miss
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama

ATOL, RTOL = 2e-6, 2e-5  # float32 rounding after a few updates


def sgd(model):
    return paddle.optimizer.SGD(0.1, parameters=model.parameters())


def clipped_sgd(model):
    return paddle.optimizer.SGD(0.1, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))


def adamw(model):
    # With a tiny epsilon, Adam turns the rounding noise of a gradient that should be zero into a full step.
    clip = nn.ClipGradByGlobalNorm(0.5)
    return paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)


@dataclass
class Task:
    """`batch(rng, samples)` gives inputs and labels. Two calls of `build` give equal models."""

    make: object
    batch: object
    loss: object = field(default_factory=nn.CrossEntropyLoss)

    def build(self):
        paddle.seed(0)
        return self.make()

    def batches(self, sizes):
        rng = np.random.default_rng(0)
        return [self.batch(rng, size) for size in sizes]


def tokens(length=8, vocab=32):
    return lambda rng, n: (rng.integers(0, vocab, (n, length)), rng.integers(0, vocab, (n, length)))


def features(*shape, classes=5):
    return lambda rng, n: (rng.normal(size=(n, *shape)).astype("float32"), rng.integers(0, classes, n))


def mlp():
    return nn.Sequential(
        nn.Linear(7, 12),
        nn.Tanh(),
        nn.Linear(12, 12),
        nn.Tanh(),
        nn.Linear(12, 12),
        nn.Tanh(),
        nn.Linear(12, 5),
    )


def hooked_mlp():
    """Its gradient hooks give another result on a part of a weight, or on a part of a batch."""
    model = mlp()
    for param in model.parameters()[1:]:
        param.register_hook(lambda grad: grad / (1 + grad.norm()))
    return model


def convnet():
    stem = [
        nn.Conv2D(3, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.Conv2D(4, 8, 3, stride=2),
        nn.Tanh(),
    ]
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(72, 12), nn.Tanh(), nn.Linear(12, 5))


# A label of 0 is ignored, so the pieces of a batch have different counts of live labels.
GPT_TASK = Task(lambda: GPT(32, 16, 4, 4, 16), tokens(), nn.CrossEntropyLoss(ignore_index=0))
LLAMA_TASK = Task(lambda: Llama(32, 16, 4, 2, 4, 24), tokens())
MLP_TASK = Task(mlp, features(7))
HOOKED_TASK = Task(hooked_mlp, features(7))
CONV_TASK = Task(convnet, features(3, 8, 8))


def as_tensors(arrays):
    return [paddle.to_tensor(array) for array in (arrays if isinstance(arrays, list) else [arrays])]


def eager_step(model, loss, optimizer, inputs, labels):
    value = loss(*paddle.utils.flatten(model(*as_tensors(inputs))), *as_tensors(labels))
    value.backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    return value.item()


def weights_of(model):
    return {key: value.numpy() for key, value in model.state_dict().items()}


def assert_same_weights(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=RTOL, atol=ATOL, err_msg=key)


_traces = {}


def engine_on(task, model, optimizer, strategy, **options):
    """For a model fresh from `task.build()`. Tracing takes most of a test's time, so such engines share traces."""
    engine = auto.Engine(model, task.loss, optimizer, strategy=strategy, **options)
    traced = engine._session.model
    own, trace = weakref.proxy(traced), type(traced).trace

    def shared(mode, specs, *args):
        key = task.make, task.loss, mode, tuple(specs), own.condition(), own.spreads_experts
        if key not in _traces or not _traces[key].variables.keys() <= own.weights.keys():
            graph = trace(own, mode, specs, *args)
            if may_miss(graph) or (
                graph.assumes and (graph.assumes.guards or graph.assumes.busy)
            ):  # it belongs to this model's objects
                return graph
            _traces[key] = graph.replace(assumes=None)
        return _traces[key]

    traced.trace = shared
    return engine


def assert_matches(task, strategy, optimizer=sgd, sizes=(8, 8, 5), **options):
    """Losses and weights equal plain Paddle's after an update on a batch of each size. Returns the engine."""
    model, plain = task.build(), task.build()
    own, theirs = optimizer(model), optimizer(plain)
    engine = engine_on(task, model, own, strategy, **options)
    before = weights_of(plain)
    for inputs, labels in task.batches(sizes):
        expected = eager_step(plain, task.loss, theirs, inputs, labels)
        np.testing.assert_allclose(engine.step(inputs, labels), expected, rtol=RTOL, atol=ATOL)
        for each in (own, theirs):
            if isinstance(each._learning_rate, paddle.optimizer.lr.LRScheduler):
                each._learning_rate.step()
    after = weights_of(plain)
    assert any(np.abs(after[key] - before[key]).max() > 100 * ATOL for key in after), "nothing was learnt"
    assert_same_weights(engine.state_dict(), after)
    return engine


def merged(k_steps, **more):
    return {"gradient_merge": {"enable": True, "k_steps": k_steps}, **more}


def sharded(stage, **more):
    return {"sharding": {"enable": True, "stage": stage, **more}}
