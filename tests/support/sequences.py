"""Decoders and other models of sequences, with the masks, positions and losses that people give them."""

from functools import cache, partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from parity import Task

from autostrategy.models.llama import rotate

WIDTH, VOCAB, PAD, END = 16, 16, 0, 1


class Attention(nn.Layer):
    def __init__(self, heads, shared, spelling, dropout):
        super().__init__()
        self.heads, self.shared, self.spelling, self.dim = heads, shared, spelling, 2 * WIDTH // heads // 2 * 2
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * self.dim, bias_attr=False) for n in (heads, shared, shared))
        self.out, self.dropout = nn.Linear(heads * self.dim, WIDTH), nn.Dropout(dropout)

    def forward(self, x, seen):
        batch, length, _ = x.shape
        q, k, v = (
            f(x).reshape([batch, length, -1, self.dim]).transpose([0, 2, 1, 3]) for f in (self.q, self.k, self.v)
        )
        q, k = rotate(q), rotate(k)
        if self.shared < self.heads:
            k, v = (each.repeat_interleave(self.heads // self.shared, 1) for each in (k, v))
        if self.spelling == "flat":
            q, k, v = (each.reshape([-1, length, self.dim]) for each in (q, k, v))
            seen = seen.expand([batch, self.heads, length, length]).reshape([-1, length, length])
            mixed = paddle.bmm(F.softmax(paddle.bmm(q, k.transpose([0, 2, 1])) + (seen.astype("float32") - 1) * 1e9), v)
            mixed = mixed.reshape([batch, self.heads, length, self.dim])
        else:
            scores = paddle.matmul(q, k, transpose_y=True) * self.dim**-0.5
            mixed = self.dropout(F.softmax(scores.masked_fill(~seen, -1e9))) @ v
        return self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))


class ClippedGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clip(-2e-3, 2e-3)


class Block(nn.Layer):
    def __init__(self, heads=4, shared=4, spelling="", dropout=0.0, between=None):
        super().__init__()
        self.norm, self.attention, self.between = (
            nn.LayerNorm(WIDTH),
            Attention(heads, shared, spelling, dropout),
            between,
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, seen):
        x = x + self.attention(self.norm(x), seen)
        if self.between:
            x = self.between(x)
        return x + self.mlp(x.reshape([-1, WIDTH])).reshape(x.shape)


def running_mean(x):
    return x + 0.1 * x.cumsum(1)


def centred(x):
    return x - x.mean(1, keepdim=True) + 0.1 * paddle.matmul(x, paddle.matmul(x, x, transpose_x=True)).tanh()


def clipped(x):
    return ClippedGradient.apply(x)


class Decoder(nn.Layer):
    def __init__(self, mask="causal", blocks=2, **options):
        super().__init__()
        self.mask, self.tokens, self.places = mask, nn.Embedding(VOCAB, WIDTH), nn.Embedding(512, WIDTH)
        self.blocks = nn.LayerList(Block(**options) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        length = ids.shape[1]
        seen = paddle.tril(paddle.ones([1, 1, length, length], "bool"))
        if self.mask == "padded":
            seen = seen & (ids != PAD)[:, None, None]
        elif self.mask == "packed":
            documents = (ids == END).astype("int64").cumsum(1)
            seen = seen & (documents[:, None, :, None] == documents[:, None, None])
        x = self.tokens(ids) + self.places(paddle.arange(length))
        for block in self.blocks:
            x = block(x, seen)
        return self.head(x)


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape([-1, VOCAB]), labels[:, 1:].reshape([-1]), ignore_index=PAD)


def picked_loss(logits, labels):
    return -paddle.take_along_axis(F.log_softmax(logits), labels.unsqueeze(-1), -1).mean()


def tokens(length):
    def batch(rng, samples):
        ids = rng.integers(1, VOCAB, (samples, length))
        ids[np.arange(length) >= rng.integers(2, length + 1, (samples, 1))] = PAD
        return ids, ids

    return batch


@cache
def task(length=8, loss=next_token_loss, **options):
    return Task(partial(Decoder, **options), tokens(length), loss)
