"""A routed mixture of experts, in one of the ways that people write one."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from autostrategy import auto

HIDDEN = 6


def _expert(rows, up, down):
    return F.silu(rows @ up) @ down


class Routed(nn.Layer):
    def __init__(self, rng, width, size):
        super().__init__()
        self.size, self.k = size, rng.randint(1, 2)
        self.how, self.is_stacked = rng.choice(["gathering", "skipping", "masking", "annotated"]), rng.random() < 0.5
        self.router = nn.Linear(width, size)
        if self.is_stacked:
            self.up, self.down = map(self.create_parameter, ([size, width, HIDDEN], [size, HIDDEN, width]))
        else:
            self.experts = nn.LayerList(
                nn.Sequential(nn.Linear(width, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, width)) for _ in range(size)
            )
        self.label = f"routed({self.k} of {size} {self.how}{' stacked' * self.is_stacked})"

    def expert(self, number, rows):
        return _expert(rows, self.up[number], self.down[number]) if self.is_stacked else self.experts[number](rows)

    def forward(self, x):
        weights, chosen = paddle.topk(F.softmax(self.router(x)), self.k)
        if self.how == "annotated":
            experts, *stacks = (_expert, self.up, self.down) if self.is_stacked else (self.experts,)
            return x + (auto.experts(experts, x, chosen, *stacks) * weights.unsqueeze(-1)).sum(-2)
        shares = (F.one_hot(chosen, self.size) * weights.unsqueeze(-1)).sum(-2)
        if self.how == "masking":
            return x + sum(self.expert(number, x) * shares[..., number : number + 1] for number in range(self.size))
        total = tokens = x.reshape([-1, x.shape[-1]])
        for number in range(self.size):
            places = paddle.nonzero(chosen.reshape([-1, self.k]) == number)[:, 0]
            if self.how == "skipping" and places.shape[0] == 0:
                continue
            share = paddle.gather(shares[..., number].reshape([-1, 1]), places)
            total = paddle.index_add(total, places, 0, self.expert(number, paddle.gather(tokens, places)) * share)
        return total.reshape(x.shape)
