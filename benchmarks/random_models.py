"""Small random models with their losses and data. One seed always gives the same one."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from random_draws import SIZES
from random_experts import Routed
from random_ops import OPS
from random_state import BY_SHARE, Dropout, Masks, State, batch_norm

CLASSES = 12
NORMS = {
    "layer": nn.LayerNorm,
    "bare": lambda width: nn.LayerNorm(width, weight_attr=False, bias_attr=False),
    "rms": lambda width: RMSNorm(width),
    "none": lambda width: nn.Identity(),
}
ACTIVATIONS = [F.gelu, lambda x: F.gelu(x, approximate=True), F.silu, F.relu, paddle.tanh, F.sigmoid]


def linear(rng, inputs, outputs):
    bias = paddle.ParamAttr(initializer=nn.initializer.Normal(std=0.1))
    return nn.Linear(inputs, outputs, bias_attr=rng.random() < 0.75 and bias)


class RMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Normal(1, 0.1))

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


class Attention(nn.Layer):
    def __init__(self, rng, width, features):
        super().__init__()
        self.heads = rng.choice([n for n in (1, 2, 3, 4, 6) if width % n == 0])
        self.layout = rng.choice(["separate", "thirds", "by_head", "stacked", "grouped"])
        self.masking = rng.choice(["none", "causal", "padding", "where"])
        self.einsum = rng.random() < 0.25
        self.shared = rng.choice([n for n in (1, 2, 3) if self.heads % n == 0]) if self.layout == "grouped" else 1
        apart = self.layout in ("separate", "grouped")
        sizes = [width, width // self.shared, width // self.shared] if apart else [3 * width]
        self.inputs = nn.LayerList([linear(rng, width, size) for size in sizes])
        self.out = linear(rng, width, width)
        self.drop = Dropout(rng, offset=0) if "dropout" in features and rng.random() < 0.5 else nn.Identity()
        self.label = f"attention({self.heads} {self.layout} {self.masking}{' einsum' * self.einsum})"

    def forward(self, x, mask):
        batch, length, width = x.shape
        size = width // self.heads
        parts = [layer(x) for layer in self.inputs]
        if self.layout == "thirds":
            parts = parts[0].chunk(3, -1)
        elif self.layout == "by_head":
            parts = parts[0].reshape([0, 0, self.heads, 3 * size]).split(3, -1)
        elif self.layout == "stacked":
            parts = parts[0].reshape([batch, length, 3, self.heads, size]).unbind(2)
        q, k, v = (part.reshape([batch, length, -1, size]).transpose([0, 2, 1, 3]) for part in parts)
        if self.shared > 1:
            k, v = (each.repeat_interleave(self.shared, 1) for each in (k, v))
        scores = paddle.einsum("bhqd,bhkd->bhqk", q, k) if self.einsum else paddle.matmul(q, k, transpose_y=True)
        scores = scores * size**-0.5
        if self.masking == "causal":
            scores = scores + paddle.triu(paddle.full([length, length], -1e4), 1)
        elif self.masking == "padding":
            scores = scores + (mask[:, None, None, :] - 1) * 1e4
        elif self.masking == "where":
            scores = paddle.where(mask[:, None, None, :] > 0, scores, paddle.full_like(scores, -1e4))
        return self.out((self.drop(F.softmax(scores)) @ v).transpose([0, 2, 1, 3]).flatten(2))


class FeedForward(nn.Layer):
    """The ops stand between two matmuls, where tensor parallelism splits their operands."""

    def __init__(self, rng, width, features, gates=("plain", "plain", "gated", "fused")):
        super().__init__()
        hidden, self.gate = rng.choice([10, 12, 24, 2 * width]), rng.choice(gates)
        self.up = linear(rng, width, hidden * (2 if self.gate == "fused" else 1))
        self.beside = linear(rng, width, hidden) if self.gate == "gated" else None
        self.down = linear(rng, hidden, width)
        self.activation, self.ops = rng.choice(ACTIVATIONS), rng.sample(list(OPS), rng.randint(0, 2))
        self.state = State(rng, self.up.weight.shape[1], [n for n in features if n == BY_SHARE or rng.random() < 0.3])
        self.label = f"feed_forward({' '.join([self.gate, *self.state.labels, *self.ops])})"

    def forward(self, x, mask):
        hidden = self.state(self.up(x))
        for name in self.ops:
            hidden = OPS[name](hidden)
        if self.gate == "fused":
            gate, hidden = hidden.chunk(2, -1)
            return self.down(self.activation(gate) * hidden)
        hidden = self.activation(hidden)
        return self.down(hidden * self.beside(x) if self.gate == "gated" else hidden)


def prunable(rng, width, features):
    """Each row of `up` is an input of `down`."""
    return FeedForward(rng, width, features, gates=("plain", "plain", "gated"))


class Convolution(nn.Layer):
    def __init__(self, rng, width, features):
        super().__init__()
        groups, self.last = rng.choice([1, 1, 2, width]), rng.random() < 0.5
        layout = "NLC" if self.last else "NCL"
        self.first = nn.Conv1D(width, width, 3, padding=1, groups=groups, data_format=layout)
        self.second = nn.Conv1D(width, width, 1, data_format=layout)
        self.label = f"convolution({groups} {layout})"

    def forward(self, x, mask):
        order = [0, 1, 2] if self.last else [0, 2, 1]
        return self.second(paddle.tanh(self.first(x.transpose(order)))).transpose(order)


class Experts(nn.Layer):
    label = "experts"

    def __init__(self, rng, width, features):
        super().__init__()
        self.router = linear(rng, width, 2)
        self.up, self.down = self.create_parameter([2, width, 6]), self.create_parameter([2, 6, width])

    def forward(self, x, mask):
        hidden = paddle.einsum("beth,ehd->betd", paddle.einsum("btd,edh->beth", x, self.up).tanh(), self.down)
        return (hidden * F.softmax(self.router(x)).transpose([0, 2, 1]).unsqueeze(-1)).sum(1)


class Stock(nn.Layer):
    def __init__(self, rng, width, features):
        super().__init__()
        self.label = rng.choice(["encoder", "encoder", "LSTM", "GRU", "PReLU"])
        if self.label == "encoder":
            self.layer = nn.TransformerEncoderLayer(width, 2, 12, 0.0, normalize_before=rng.random() < 0.5)
        else:
            self.layer = nn.PReLU() if self.label == "PReLU" else getattr(nn, self.label)(width, width)

    def forward(self, x, mask):
        return self.layer(x)[0] if self.label in ("LSTM", "GRU") else self.layer(x)


class Block(nn.Layer):
    def __init__(self, rng, width, features, kind=None):
        super().__init__()
        kind = kind or rng.choices([Attention, FeedForward, Convolution, Experts, Stock], [4, 6, 1, 1, 1])[0]
        norm, self.wiring = rng.choice(list(NORMS)), rng.choice(["pre", "pre", "post", "plain"])
        self.norm, self.inner = NORMS[norm](width), kind(rng, width, features)
        self.state, self.ops = State(rng, width, features), rng.sample(list(OPS), rng.randint(0, 1))
        self.label = " ".join([f"{self.wiring}-{norm}", self.inner.label, *self.state.labels, *self.ops])

    def forward(self, x, mask):
        y = self.state(self.inner(x if self.wiring == "post" else self.norm(x), mask))
        for name in self.ops:
            y = OPS[name](y)
        return y if self.wiring == "plain" else self.norm(x + y) if self.wiring == "post" else x + y


def image_stem(rng, width, features):
    norm = rng.choice([lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2D(4), nn.Identity])()
    if kinds := [name for name in features if name.endswith("batch norm")]:
        norm = batch_norm(rng, nn.BatchNorm2D, 4, rng.choice(kinds) == "frozen batch norm")
    pool = rng.choice([nn.MaxPool2D(2), nn.AvgPool2D(2), nn.AdaptiveAvgPool2D((None, 2)), nn.Upsample(scale_factor=2)])
    last = rng.choice([nn.Conv2D, nn.Conv2DTranspose])(4, width, 3, padding=1)
    return nn.Sequential(nn.Conv2D(2, 4, 3, padding=1), norm, nn.Tanh(), pool, last)


class Model(nn.Layer):
    """Reads tokens, features or an image, and a padding mask. `loss` and `batch` belong to it."""

    def __init__(self, draw):
        super().__init__()
        rng, features, (widths, lengths) = random.Random(f"model {draw.seed}"), draw.features, SIZES[draw.size]
        features = features + [BY_SHARE] * draw.is_by_share
        paddle.seed(draw.seed)
        width, self.source = rng.choice(widths), rng.choice(["tokens", "tokens", "features", "image"])
        if self.source == "tokens":
            self.stem = nn.Embedding(CLASSES, width, padding_idx=rng.choice([None, None, 0, 7]))
        else:
            self.stem = linear(rng, 5, width) if self.source == "features" else image_stem(rng, width, features)
        self.positions = self.create_parameter([max(lengths) + 2, width])
        self.unused = nn.Linear(3, 3) if rng.random() < 0.3 else None
        is_repeated = "repeated blocks" in features
        seeds = [rng.random()] * rng.randint(2, 4) if is_repeated else [rng.random() for _ in range(rng.randint(2, 3))]
        self.blocks, self.masks = nn.LayerList(), Masks()
        for each in seeds:
            # The first block has all that was drawn, and the layers that compression names.
            block, is_first = random.Random(each), each == seeds[0]
            own = [name for name in features if is_first or name == BY_SHARE or block.random() < 0.6]
            self.blocks.append(Block(block, width, own, prunable if is_first and draw.is_compressed else None))
        for layer in self.sublayers():
            if isinstance(layer, Dropout):
                layer.masks = self.masks
        chances = {"tied": 0.5 * (self.source == "tokens"), "again": 0.15, "skip": 0.25, "frozen": 0.35, "extra": 0.2}
        self.traits = [trait for trait, chance in chances.items() if rng.random() < chance]
        self.head = None if "tied" in self.traits else linear(rng, width, CLASSES)
        # A reference that computes the whole batch on every rank would count a summed loss on each.
        self.objective = rng.choice([name for name in LOSSES if name != "sum" or draw.has_eager_reference])
        if "frozen" in self.traits:
            for param in rng.choice([self.stem.parameters(), rng.sample(self.blocks.parameters(), 1)]):
                param.stop_gradient = True
        self.routed = Routed(rng, width, draw.experts) if draw.experts else None
        blocks = [block.label for block in (*self.blocks, self.routed) if block]
        self.label = "; ".join([f"{self.source} {width}", *blocks, *self.traits, f"loss {self.objective}"])

    # No control flow depends on a tensor, and translating the source would be most of a case's time.
    @paddle.jit.not_to_static
    def forward(self, x, mask, *kept):
        """With `kept`, the dropout layers use those masks in turn and draw none."""
        self.masks.start(kept)
        x = self.stem(x)
        if self.source == "image":
            x = F.adaptive_avg_pool2d(x, (mask.shape[1], 1)).squeeze(-1).transpose([0, 2, 1])
        x = first = x + self.positions[: x.shape[1]]
        for block in self.blocks:
            x = block(x, mask)
        if self.routed:
            x = self.routed(x)
        if "again" in self.traits:
            x = self.blocks[0](x, mask)
        if "skip" in self.traits:
            x = x + first
        logits = paddle.matmul(x, self.stem.weight, transpose_y=True) if self.head is None else self.head(x)
        return (logits, first.mean(1)) if "extra" in self.traits else logits

    @paddle.jit.not_to_static
    def loss(self, logits, *rest):
        *extra, labels, mask = rest
        value = LOSSES[self.objective](logits, labels, mask)
        return value + 0.1 * extra[0].square().mean() if extra else value

    def batch(self, rng, samples, length):
        shape = (samples, length, 5) if self.source == "features" else (samples, 2, 2 * length, 4)
        x = rng.normal(size=shape).astype("float32")
        x = rng.integers(0, CLASSES, (samples, length)) if self.source == "tokens" else x
        mask = (np.arange(length) < rng.integers(1, length + 1, (samples, 1))).astype("float32")
        return [x, mask], [rng.integers(1, CLASSES, (samples, length)), mask]


def _each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none").reshape(labels.shape)


def _ramp():
    return paddle.to_tensor([1 + index / 8 for index in range(CLASSES)])


def _hot(labels):
    return F.one_hot(labels, CLASSES)


def _guarded(x, y, mask):
    each = F.cross_entropy(x, y * mask.astype("int64"), ignore_index=0, reduction="none")
    count = (each > 0).astype("float32").sum()
    return each.sum() / count if count > 0 else each.sum()


def _dice(x, y, mask):
    p, t = F.softmax(x), _hot(y)
    return 1 - (2 * (p * t).sum([0, 1]) / ((p + t).sum([0, 1]) + 1)).mean()


def _contrastive(x, y, mask):
    scores = paddle.matmul(x[:, 0].tanh(), x[:, -1].tanh(), transpose_y=True)
    return F.cross_entropy(scores, paddle.arange(y.shape[0])) + F.cross_entropy(x, y)


def _balanced(x, y, mask):
    return F.cross_entropy(x, y) + 4 * (F.softmax(x).mean([0, 1]) * _hot(y).mean([0, 1]) * x.tanh().mean([0, 1])).sum()


def _on_host(x, y, mask):
    each = _each(x, y)
    return (each * paddle.to_tensor(np.tanh(each.numpy() / each.numpy().mean()))).mean()


LOSSES = {
    "guarded": _guarded,
    "selected": lambda x, y, mask: F.cross_entropy(x[mask > 0], y[mask > 0]),
    "root": lambda x, y, mask: F.cross_entropy(x, y).sqrt(),
    "dice": _dice,
    "contrastive": _contrastive,
    "hardest": lambda x, y, mask: _each(x, y).flatten().topk(y.size // 2)[0].mean(),
    "balanced": _balanced,
    "on_host": _on_host,
    "mean": lambda x, y, mask: F.cross_entropy(x, y),
    "flat": lambda x, y, mask: F.cross_entropy(x.reshape([-1, CLASSES]), y.flatten()),
    "shifted": lambda x, y, mask: F.cross_entropy(x[:, :-1], y[:, 1:]),
    "ignored": lambda x, y, mask: F.cross_entropy(x, y * mask.astype("int64"), ignore_index=0),
    "masked": lambda x, y, mask: (_each(x, y) * mask).sum() / mask.sum(),
    "per_sample": lambda x, y, mask: ((_each(x, y) * mask).sum(1) / mask.sum(1)).mean(),
    "sum": lambda x, y, mask: F.cross_entropy(x, y, reduction="sum") / (8 * y.shape[1]),
    "smoothed": lambda x, y, mask: F.cross_entropy(x, F.label_smooth(_hot(y)), soft_label=True),
    "weighted": lambda x, y, mask: F.cross_entropy(x.flatten(0, 1), y.flatten(), _ramp()),
    "pooled": lambda x, y, mask: F.cross_entropy(x.mean(1), y[:, 0]),
    # With an ignored label, the CPU kernel of a reducing nll_loss writes out of bounds.
    "nll": lambda x, y, mask: F.nll_loss(F.log_softmax(x).flatten(0, 1), y.flatten(), _ramp()),
    "mse": lambda x, y, mask: F.mse_loss(x, _hot(y)),
    "huber": lambda x, y, mask: F.smooth_l1_loss(x, _hot(y)),
    "binary": lambda x, y, mask: F.binary_cross_entropy_with_logits(x, _hot(y)),
    "kl": lambda x, y, mask: F.kl_div(F.log_softmax(x), F.label_smooth(_hot(y)), "batchmean") / y.shape[1],
    "two_terms": lambda x, y, mask: (_each(x, y) * mask).sum() / mask.sum() + 0.01 * x.logsumexp(-1).square().mean(),
}
