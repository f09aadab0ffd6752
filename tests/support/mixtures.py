"""Mixtures of experts, written in the ways that people write them."""

from functools import cache, partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from parity import Task

from autostrategy import auto

WIDTH, HIDDEN, EXPERTS, VOCAB = 8, 16, 4, 16
NEVER = 3  # the expert that no token chooses, where a mixture is `starved`


class Gated(nn.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, axis=-1)
        return self.down(self.dropout(F.silu(gate) * up))


def stacked_expert(rows, up, bias, down):
    return F.gelu(rows @ up + bias) @ down


FUNCTIONS = {
    "along_axis_1": lambda rows, up, bias, down: (F.softmax(rows @ up + bias, axis=1) @ down).cos(),
    "centred": lambda rows, up, bias, down: stacked_expert(rows - rows.sum(0) / 9, up, bias, down),
    "counting": lambda rows, up, bias, down: stacked_expert(rows, up, bias, down) / (rows.shape[0] + 1),
}


class Counting(Gated):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", paddle.zeros([1]))

    def forward(self, x):
        self.load.add_(x.detach().abs().sum())
        return super().forward(x)


class Mixture(nn.Layer):
    """`how` names one of the methods below. Each gets the tokens, the chosen experts and their weights."""

    def __init__(self, how, stacked=False, starved=False, experts=EXPERTS, k=2, dropout=0.0, function=None):
        super().__init__()
        self.function = FUNCTIONS.get(function, stacked_expert)
        self.how, self.stacked, self.starved, self.size, self.k = how, stacked, starved, experts, k
        self.gate = nn.Linear(WIDTH, experts, bias_attr=False)
        if stacked:
            normal = partial(self.create_parameter, default_initializer=nn.initializer.Normal(std=0.3))
            self.up, self.bias, self.down = map(
                normal, ([experts, WIDTH, HIDDEN], [experts, HIDDEN], [experts, HIDDEN, WIDTH])
            )
        else:
            self.experts = nn.LayerList(Gated(dropout) for _ in range(experts))
        self.shared = Gated()

    def expert(self, number, rows):
        if self.stacked:
            return stacked_expert(rows, self.up[number], self.bias[number], self.down[number])
        return self.experts[number](rows)

    def forward(self, x):
        tokens = x.reshape([-1, WIDTH])
        logits = self.gate(tokens)
        if self.starved:
            logits = logits - 100 * (paddle.arange(self.size) == NEVER).astype(logits.dtype)
        scores = F.softmax(logits)
        weights, chosen = paddle.topk(scores, self.k)
        mixed = getattr(self, self.how)(tokens, chosen, weights)
        balance = (F.one_hot(chosen, self.size).sum(1).mean(0) * scores.mean(0)).sum()
        return mixed.reshape(x.shape) + self.shared(x), balance

    def gathering(self, tokens, chosen, weights, skips=False):
        out = paddle.zeros_like(tokens)
        for number in range(self.size):
            places = paddle.nonzero(chosen == number)
            if skips and places.shape[0] == 0:
                continue
            rows = self.expert(number, paddle.gather(tokens, places[:, 0]))
            out = paddle.index_add(out, places[:, 0], 0, rows * paddle.gather_nd(weights, places).unsqueeze(-1))
        return out

    def skipping(self, tokens, chosen, weights):
        return self.gathering(tokens, chosen, weights, skips=True)

    def looping_over_busy(self, tokens, chosen, weights):
        out, mask = paddle.zeros_like(tokens), F.one_hot(chosen, self.size).transpose([2, 0, 1])
        for number in paddle.nonzero(mask.sum([1, 2]) > 0):
            places = paddle.nonzero(mask[number[0]])
            rows = self.expert(number[0], paddle.gather(tokens, places[:, 0]))
            out = paddle.index_add(out, places[:, 0], 0, rows * paddle.gather_nd(weights, places).unsqueeze(-1))
        return out

    def faking(self, tokens, chosen, weights):
        """An idle expert is called all the same, so that it gets a gradient of zero."""
        out = paddle.zeros_like(tokens)
        for number in range(self.size):
            places = paddle.nonzero(chosen == number)
            if places.shape[0] == 0:
                out = out + 0 * self.expert(number, paddle.zeros([1, WIDTH]))
                continue
            rows = self.expert(number, paddle.gather(tokens, places[:, 0]))
            out = paddle.index_add(out, places[:, 0], 0, rows * paddle.gather_nd(weights, places).unsqueeze(-1))
        return out

    def sorting(self, tokens, chosen, weights):
        """On the host, and with each choice by itself, so that an expert may be called twice."""
        out = paddle.zeros_like(tokens)
        for slot, numbers in enumerate(chosen.numpy().T):
            order, ends = numbers.argsort(), np.bincount(numbers, minlength=self.size).cumsum()
            rows = paddle.gather(tokens, paddle.to_tensor(order))
            parts = [self.expert(n, rows[a:b]) for n, (a, b) in enumerate(zip([0, *ends], ends)) if a < b]
            out = out + paddle.gather(paddle.concat(parts), paddle.to_tensor(order.argsort())) * weights[:, slot, None]
        return out

    def masking(self, tokens, chosen, weights):
        dense = (F.one_hot(chosen, self.size) * weights.unsqueeze(-1)).sum(1)
        return sum(self.expert(number, tokens) * dense[:, number : number + 1] for number in range(self.size))

    def batched(self, tokens, chosen, weights):
        dense = (F.one_hot(chosen, self.size) * weights.unsqueeze(-1)).sum(1)
        hidden = F.gelu(paddle.einsum("td,edf->etf", tokens, self.up) + self.bias.unsqueeze(1))
        return (paddle.bmm(hidden, self.down) * dense.t().unsqueeze(-1)).sum(0)

    def dropping(self, tokens, chosen, weights):
        return self.annotated(tokens, paddle.where(chosen == 1, -1, paddle.where(chosen == 2, 99, chosen)), weights)

    def annotated(self, tokens, chosen, weights):
        if self.stacked:
            rows = auto.experts(self.function, tokens, chosen, self.up, self.bias, self.down)
        else:
            rows = auto.experts(self.experts, tokens, chosen)
        return (rows * weights.unsqueeze(-1)).sum(1)


class Block(nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(WIDTH), Mixture(**options)

    def forward(self, x):
        mixed, balance = self.mixture(self.norm(x))
        return x + mixed, balance


class MixtureModel(nn.Layer):
    def __init__(self, how, blocks=2, penalized=False, **options):
        super().__init__()
        self.penalized, self.tokens = penalized, nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.LayerList(Block(how=how, **options) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x, extra = self.tokens(ids), 0
        for block in self.blocks:
            x, balance = block(x)
            extra = extra + balance
        if self.penalized:
            extra = extra + sum(param.square().sum() for param in self.blocks[0].parameters())
        return self.head(x), extra


def balanced_loss(logits, extra, labels):
    return F.cross_entropy(logits, labels) + 0.1 * extra


def plain_loss(logits, extra, labels):
    return F.cross_entropy(logits, labels)


def _batch(rng, samples):
    return rng.integers(0, VOCAB, (samples, 5)), rng.integers(0, VOCAB, (samples, 5))


@cache
def task(how, loss=balanced_loss, **options):
    return Task(partial(MixtureModel, how, **options), _batch, loss)


def is_experts(name):
    return ".experts." in name or name.endswith(("mixture.up", "mixture.bias", "mixture.down"))
