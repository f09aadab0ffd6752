"""Models for `autostrategy.dist`, and training them beside plain eager Paddle."""

import re

import numpy as np
import paddle
from paddle import nn
from parity import ATOL, RTOL, Task, adamw, assert_same_weights, eager_step, features, mlp, tokens, weights_of

from autostrategy import dist

ROWS, COLUMNS, WHOLE = dist.Shard(0), dist.Shard(1), dist.Replicate()
MLP = Task(mlp, features(7))


def line(name="x", ranks=2):
    return dist.ProcessMesh(list(range(ranks)), [name])


def with_split_weights(model, mesh):
    """Not the pairs that the compiler would choose."""
    ahead = [WHOLE] * (mesh.ndim - 1)
    model[2].weight = dist.shard_tensor(model[2].weight, mesh, [*ahead, COLUMNS])
    model[4].weight = dist.shard_tensor(model[4].weight, mesh, [*ahead, ROWS])
    return model


def with_stages(model, first, second):
    dist.shard_layer(model[0], first)
    dist.shard_layer(model[4], second, input_fn=lambda inputs, mesh: [dist.reshard(inputs[0], mesh, [WHOLE])])
    return model


class Block(nn.Layer):
    """It mixes the positions, so a plan that leaves the sequence on the wrong axis shows."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), RunningSum()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(self.mix(self.norm(x)))))


class RunningSum(nn.Layer):
    def forward(self, x):
        return x.cumsum(1)


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8)
        self.layers = nn.LayerList([Block() for _ in range(3)])
        self.head = nn.Linear(8, 32)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


DECODER = Task(Decoder, tokens(6))


def tensor_plan():
    return {
        "embed": dist.ColWiseParallel(gather_output=True),
        "layers.*.up": dist.ColWiseParallel(),
        "layers.*.down": dist.RowWiseParallel(is_input_parallel=False),
        "head.weight": dist.ColWiseParallel(),
    }


def sequence_plan():
    return tensor_plan() | {
        "embed": [dist.ColWiseParallel(), dist.SequenceParallelBegin()],
        "layers.*.mix": dist.SequenceParallelDisable(),
        "head": dist.SequenceParallelEnd(),
    }


def loader_of(task, sizes=(8, 8, 5), **options):
    samples = [sample for batch in task.batches(sizes) for sample in zip(*batch)]
    return paddle.io.DataLoader(Samples(samples), batch_size=sizes[0], **options)


class Samples(paddle.io.Dataset):
    def __init__(self, samples):
        self._samples = samples

    def __len__(self):
        return len(self._samples)

    def __getitem__(self, index):
        return self._samples[index]


def eagerly(task, sizes, optimizer=adamw):
    """The plain model after an update on a batch of each size, and the losses."""
    model = task.build()
    own = optimizer(model)
    return model, [eager_step(model, task.loss, own, *batch) for batch in task.batches(sizes)]


def weights_in(dist_model):
    return {key: value.numpy() for key, value in dist_model.state_dict("param").items()}


def assert_trains_as_one_device(task, dist_model, loader, sizes=(8, 8, 5)):
    """Returns the plain model."""
    plain, expected = eagerly(task, sizes)
    losses = [dist_model(inputs, labels) for inputs, labels in loader()]
    np.testing.assert_allclose(losses, expected, rtol=RTOL, atol=ATOL)
    assert_same_weights(weights_in(dist_model), weights_of(plain))
    return plain


def layout_of(dist_model):
    return dist_model._session.plan.graph


def splits_of(dist_model):
    variables = layout_of(dist_model).variables
    return {name: shard.dim for name, each in variables.items() for shard in each.value.sharding.shards}


def mesh_of(dist_model):
    mesh = dist_model._session.axes.mesh
    return mesh.dp, mesh.mp, mesh.pp


def paddles_examples(name):
    """The examples in the installed Paddle's docstring, with our import."""
    blocks = getattr(paddle.distributed, name).__doc__.split(".. code-block::")[1:]
    sources = ("\n".join(re.findall(r"^\s*(?:>>>|\.\.\.) (.*)", block, re.MULTILINE)) for block in blocks)
    return [source.replace("import paddle.distributed as dist", "from autostrategy import dist") for source in sources]
