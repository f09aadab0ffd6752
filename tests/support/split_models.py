"""Models whose attention and feed-forward layers are written in the ways that tensor parallelism must recognise."""

from itertools import pairwise

import paddle
import paddle.nn.functional as F
from paddle import nn
from parity import Task, engine_on, features

from autostrategy import auto
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun

WIDTH, HEADS, DIM = 16, 4, 4
MP = {"mesh": {"mp": 2}}
SP = {"mesh": {"mp": 2, "sp": True}}
OPTIMIZED = {
    "mp_optimization": {
        "allreduce_matmul_grad_overlapping": True,
        "replace_with_c_embedding": True,
        "replace_with_parallel_cross_entropy": True,
    },
    "fused_linear_promotion": {"enable": True},
}


def by_head(x):
    return x.reshape([0, 0, -1, DIM])


def thirds(x):
    return [by_head(part) for part in paddle.split(x, 3, axis=-1)]


def sliced(x):
    return [by_head(x[:, :, start : start + WIDTH]) for start in (0, WIDTH, 2 * WIDTH)]


def indexed(x):
    x = x.reshape([0, 0, 3, HEADS, DIM])
    return x[:, :, 0], x[:, :, 1], x[:, :, 2]


def unbound(x):
    return x.reshape([0, 0, 3, HEADS, DIM]).transpose([2, 0, 1, 3, 4]).unbind(0)


def grouped(x):
    q, k, v = [by_head(part) for part in paddle.split(x, [WIDTH, 2 * DIM, 2 * DIM], axis=-1)]
    half = paddle.concat([-q[..., DIM // 2 :], q[..., : DIM // 2]], axis=-1)
    return 0.8 * q + 0.6 * half, k.repeat_interleave(2, 2), v.unsqueeze(3).tile([1, 1, 1, 2, 1]).flatten(2, 3)


LAYOUTS = {"thirds": thirds, "sliced": sliced, "indexed": indexed, "unbound": unbound, "grouped": grouped}


class Block(nn.Layer):
    """Fused QKV, heads folded into the batch, and a fused gate."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (2 if layout is grouped else 3) * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(12, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = [t.transpose([0, 2, 1, 3]).flatten(0, 1) for t in self.layout(self.qkv(self.norm1(x)))]
        mixed = paddle.bmm(F.softmax(paddle.matmul(q, k, transpose_y=True)), v)
        x = x + self.out(mixed.reshape([batch, HEADS, length, DIM]).transpose([0, 2, 1, 3]).flatten(2))
        gate, value = paddle.chunk(self.up(self.norm2(x)), 2, axis=-1)
        return x + self.down(F.silu(gate) * value)


def sequences(rng, samples):
    return [rng.normal(size=(samples, 6, WIDTH)).astype("float32") for _ in range(2)]


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 24, dropout=0.0, activation="gelu"), 2)


def stack(*widths, between=nn.Tanh):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), between())]
    return nn.Sequential(*layers[:-1])


class Sorting(nn.Layer):
    """An op without a rule."""

    def forward(self, x):
        return paddle.sort(x, axis=-1)


class Annotated(nn.Layer):
    """Pairs the second layer with the third, and splits the fourth, none of which would happen unasked."""

    def __init__(self):
        super().__init__()
        self.mesh = auto.ProcessMesh([0, 1], dim_names=["x"])
        self.layers = nn.LayerList([nn.Linear(7, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 6)])
        auto.shard_tensor(self.layers[0].weight, self.mesh, [None, None])

    def forward(self, x):
        auto.shard_tensor(x, self.mesh, [None, None])
        for layer in self.layers[:3]:
            x = paddle.tanh(layer(x))
        return auto.shard_op(self.layers[3], self.mesh, [[None, None]], [[None, "x"]])(x)


ANNOTATED_TASK = Task(Annotated, features(7))
LAYOUTS_TASK = Task(lambda: nn.Sequential(*map(Block, LAYOUTS.values())), sequences, nn.MSELoss())
ENCODER_TASK = Task(encoder, sequences, nn.MSELoss())
SORTING_TASK = Task(lambda: stack(7, 12, 5, between=Sorting), features(7))


def compiled(task, strategy, world_size=2, samples=4, device=None):
    """The dry run of a task."""
    model = task.build()
    engine = engine_on(task, model, paddle.optimizer.SGD(0.1, parameters=model.parameters()), strategy)
    return DryRun(engine._session, Batch.of(*task.batches([samples])[0]), world_size, 0, device)


def splits(graph):
    return {name: shard for name, variable in graph.variables.items() for shard in variable.value.sharding.shards}


def count(graph, kind, role):
    return sum(op.kind == kind and op.role == role and op.attrs.get("axis") == "mp" for op in graph.ops)


class OddHead(nn.Layer):
    """Seven classes, with logits so far below zero that a zero of padding would take most of the softmax."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)

    def forward(self, ids):
        logits = 0.5 * self.head(self.table(ids)) + paddle.full([7], -10.0)
        return logits[:, :-1]


ODD_HEAD_TASK = Task(OddHead, lambda rng, n: (rng.integers(0, 7, (n, 5)), rng.integers(0, 7, (n, 4))))
