"""Mixed precision in eager Paddle, with explicit casts around float32 kernels."""

import numpy as np
import paddle
from paddle import nn
from parity import weights_of

STEP = {"float16": 2.0**-11, "bfloat16": 2.0**-8}  # the largest relative error of one rounding


def amp(dtype, level="o1", **fields):
    return {"amp": {"enable": True, "dtype": dtype, "level": level, **fields}}


def rounded(x, dtype):
    """Backward rounds the gradient in the same way."""
    return x.astype(dtype).astype("float32")


def rounded_mlp(model, x, dtype):
    """A Sequential of Linear and ReLU layers, with every tensor in low precision."""
    x = rounded(x, dtype)
    for layer in model:
        if isinstance(layer, nn.Linear):
            x = rounded(rounded(x @ rounded(layer.weight, dtype), dtype) + rounded(layer.bias, dtype), dtype)
        else:
            x = layer(x)
    return x


def train_with_casts(task, dtype, sizes, scale=1.0, masters=True, rate=0.1):
    """The weights after SGD on `rounded_mlp`."""
    model = task.build()

    def store():
        for param in () if masters else model.parameters():
            param.set_value(rounded(param, dtype))

    store()
    for inputs, labels in task.batches(sizes):
        loss = task.loss(rounded_mlp(model, paddle.to_tensor(inputs), dtype), paddle.to_tensor(labels))
        for param, grad in zip(model.parameters(), paddle.grad(loss * scale, model.parameters())):
            param.set_value(param - grad / scale * rate)
        store()
    return weights_of(model)


def assert_same_update(task, found, expected, dtype):
    """Layouts round their partial sums apart, so each weight's update may differ by a few roundings of its norm."""
    before = weights_of(task.build())
    for key, value in expected.items():
        error, update = np.linalg.norm(found[key] - value), np.linalg.norm(value - before[key])
        assert error <= 6 * STEP[dtype] * update + 1e-6, f"{key} is off by {error / update:.2%} of its update"
