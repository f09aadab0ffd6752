"""Models that are awkward to cut, and strategies that cut them."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from parity import GPT_TASK, LLAMA_TASK, Task, features

from autostrategy import auto
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama


def piped(pp=2, steps=4, mode="1F1B", mesh=None, **fields):
    virtual = {"vpp_degree": 2} if "VPP" in mode else {}
    return {
        "mesh": {"pp": pp, **(mesh or {})},
        "pipeline": {"accumulate_steps": steps, "schedule_mode": mode, **virtual, **fields},
    }


class Stack(nn.Layer):
    """Four layers of one cost. Subclasses wire them up."""

    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(7, 7) for _ in range(4)])

    def forward(self, x):
        for layer in self.layers:
            x = paddle.tanh(layer(x))
        return x


class Skipping(Stack):
    """Every layer reads a mask of the input, and the last reads results of the first, of three types."""

    def forward(self, x):
        mask = (x > -0.5).astype("float32")
        x = first = self.layers[0](x * mask)
        positive, largest = first > 0, first.argmax(1)
        for layer in self.layers[1:]:
            x = paddle.tanh(layer(x)) * mask
        return paddle.where(positive, x, -x) + first * F.one_hot(largest, 7)


class Siamese(Stack):
    def forward(self, x):
        return super().forward(x) - super().forward(x.flip(1))


class Penalised(Stack):
    def forward(self, x):
        return super().forward(x), sum((layer.weight**2).sum() for layer in self.layers)


class Selecting(Stack):
    """How many rows pass through the middle layers depends on the data."""

    def forward(self, x):
        x = self.layers[0](x)
        rows = paddle.nonzero(x[:, 0] > -100)
        chosen = self.layers[2](paddle.tanh(self.layers[1](paddle.gather_nd(x, rows))))
        return self.layers[3](paddle.scatter_nd_add(x, rows, chosen))


class Looping(Stack):
    """Outside training the first layer runs again at the end; on long inputs it does so in training too."""

    def forward(self, x):
        again = not self.training or x.shape[1] > 1
        x = super().forward(x.mean(1))
        return self.layers[0](x) if again else x


class Reporting(Stack):
    """Returns a result of the first layer, a weight of the last, and its own input."""

    def forward(self, x):
        return super().forward(x), self.layers[0](x), self.layers[3].weight, x


class Annotated(Stack):
    def __init__(self, meshes):
        super().__init__()
        self.meshes = [None if ids is None else auto.ProcessMesh(ids) for ids in meshes]

    def forward(self, x):
        for layer, mesh in zip(self.layers, self.meshes):
            x = paddle.tanh((layer if mesh is None else auto.shard_op(layer, mesh))(x))
        return x


class Tied(Stack):
    def forward(self, x):
        return paddle.matmul(super().forward(x), self.layers[0].weight, transpose_y=True)


def frozen_but_last_block(model):
    for layer in (model.tokens, model.positions, *model.blocks[:-1]):
        for param in layer.parameters():
            param.stop_gradient = True
    return model


def normalized():
    layers = [(nn.Linear(7, 7), nn.BatchNorm1D(7), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*(layer for group in layers for layer in group))


def task(make, loss=F.cross_entropy):
    return Task(make, features(7), loss)


SHORT_GPT = Task(lambda: GPT(32, 16, 4, 2, 16), GPT_TASK.batch, GPT_TASK.loss)
SHORT_LLAMA = Task(lambda: Llama(32, 16, 4, 2, 2, 24), LLAMA_TASK.batch)
PENALISED_TASK = task(Penalised, lambda logits, penalty, labels: F.cross_entropy(logits, labels) + 0.1 * penalty)
LOOPING_TASK = Task(Looping, lambda rng, n: features(1 if n == 8 else 3, 7)(rng, n))
