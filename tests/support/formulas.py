"""Small formulas as models, for the tests of fusions."""

from collections import Counter

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

FUSED = {"fused_passes": {"enable": True}}
HEADS = [0, 2, 1, 3]


class Formula(nn.Layer):
    """The input is shifted by a weight, whose update then shows the input's gradient."""

    def __init__(self, function, shapes):
        super().__init__()
        self.function, rng = function, np.random.default_rng(1)
        values = [np.zeros(shapes[0]), *(rng.normal(size=shape) / 2 for shape in shapes[1:])]
        starts = [nn.initializer.Assign(value.astype("float32")) for value in values]
        self.weights = nn.ParameterList(
            [self.create_parameter(shape, default_initializer=start) for shape, start in zip(shapes, starts)]
        )

    def forward(self, x):
        # Tracing does not look into lambdas, so the weights become values of the program here.
        shift, *others = [self.weights[index] for index in range(len(self.weights))]
        return self.function(x + shift, *others)


def weighted(out, weights):
    return (out * weights).sum()


def kinds(engine):
    return Counter(op.kind for op in engine._session.plan.graph.ops)


def attend(q, k, v, mask=None, scale=0.5):
    scores = paddle.matmul(q, k, transpose_y=True) * scale
    return paddle.matmul(F.softmax(scores if mask is None else scores + mask), v)


def written_layer_norm(x, scale, bias):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / paddle.sqrt(((x - mean) ** 2).mean(-1, keepdim=True) + 1e-5) * scale + bias
