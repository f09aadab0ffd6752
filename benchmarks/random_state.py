"""Layers that write in place, keep state or draw random numbers. They keep the shape [batch, length, even width]."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from autostrategy import auto

BY_SHARE = "by share"  # listed with a model's features when its reference runs one micro-batch at a time


def _setitem(index, value):
    def assign(y, x):
        y[index(x) if callable(index) else index] = value(x) if callable(value) else value
        return y

    return assign


def _twice(y, x):
    y[:, 0] = 0.25
    z = y + 1  # read between the writes
    y[..., 1] = x[..., 0]
    return y + 0.5 * z.sin()


def _increased(y, x):
    y[:, 1:] += 0.5 * x[:, :-1]
    return y


# Each writes to `y`, a fresh result that no gradient needs yet, and may read `x`.
IN_PLACE = {
    "set_row": _setitem((slice(None), 0), 0.0),
    "set_columns": _setitem((..., slice(2)), 0.5),
    "set_strided": _setitem((..., slice(None, None, 2)), lambda x: x[..., 1::2].sin()),
    "set_shifted": _setitem((slice(None), slice(1, None)), lambda x: x[:, :-1]),
    "set_broadcast": _setitem((slice(None), slice(2)), lambda x: x.mean(1, keepdim=True)),
    "set_masked": _setitem(lambda x: x < -0.5, -0.5),
    "set_twice": _twice,
    "set_increased": _increased,
    "add_": lambda y, x: y.add_(x.sin()),
    "subtract_": lambda y, x: y.subtract_(0.5 * x.cos()),
    "scale_": lambda y, x: y.scale_(0.5, 0.1),
    "clip_": lambda y, x: y.clip_(-0.8, 0.9),
    "tanh_": lambda y, x: y.tanh_(),
    "relu_": lambda y, x: F.relu_(y),
    "softmax_": lambda y, x: F.softmax_(y),
    "masked_fill_": lambda y, x: y.masked_fill_(x > 0.5, 0.5),
    "reshape_": lambda y, x: y.reshape_([0, -1]).sin().reshape(x.shape),
}


class InPlace(nn.Layer):
    def __init__(self, rng):
        super().__init__()
        self.label, self.is_saved = rng.choice(list(IN_PLACE)), rng.random() < 0.75

    def forward(self, x):
        y = IN_PLACE[self.label](x * 0.9, x)
        return y + 0.5 * y.sin() if self.is_saved else y  # the sine's gradient reads what was written


def batch_norm(rng, kind, channels, is_frozen, **options):
    """With statistics and weights as after some training. Paddle has two ways to freeze it."""
    by_mode = is_frozen and rng.random() < 0.5
    layer = kind(channels, 0.8, use_global_stats=True if is_frozen and not by_mode else None, **options)
    for tensor, least in ((layer._mean, -0.5), (layer._variance, 0.5), (layer.weight, 0.5), (layer.bias, -0.5)):
        tensor.set_value(least + paddle.rand([channels]))
    if by_mode:
        layer.eval()
    return layer


class BatchNorm(nn.Layer):
    def __init__(self, rng, width, is_frozen):
        super().__init__()
        layout = rng.choice(["NCL", "NLC"])
        self.order = [0, 2, 1] if layout == "NCL" else None
        self.norm = batch_norm(rng, nn.BatchNorm1D, width, is_frozen, data_format=layout)
        self.label = f"{'frozen' if is_frozen else 'live'}_batch_norm({layout})"

    def forward(self, x):
        return self.norm(x.transpose(self.order)).transpose(self.order) if self.order else self.norm(x)


class Masks:
    """Numbers the dropouts of one forward pass, and holds the masks that a reference is given for them."""

    def start(self, kept):
        self.kept, self.count = kept, 0


class Dropout(nn.Layer):
    """Shows its result, whose zeros are the mask. The offset keeps other zeros out of it."""

    label = "dropout"

    def __init__(self, rng, offset=0.1):
        super().__init__()
        self.rate, self.offset, self.masks = rng.choice([0.25, 0.5]), offset, None

    def forward(self, x):
        x, number = x + self.offset, self.masks.count
        self.masks.count += 1
        if self.masks.kept:
            return x * self.masks.kept[number].astype(x.dtype) / (1 - self.rate)
        y = F.dropout(x, self.rate, training=self.training)
        if self.training:
            auto.fetch(y, f"dropout{number}")
        return y


class ReadBuffers(nn.Layer):
    label = "read_buffers"

    def __init__(self, rng, width):
        super().__init__()
        self.register_buffer("scale", 0.5 + paddle.rand([width]), persistable=rng.random() < 0.5)
        self.register_buffer("order", paddle.randperm(width))

    def forward(self, x):
        return x.index_select(self.order, 2) * self.scale


class WrittenBuffer(nn.Layer):
    """Backward needs the value that forward read, whatever has been written since."""

    def __init__(self, rng, width, is_by_share):
        super().__init__()
        # Only the last kind writes the same however often forward runs.
        self.label = "copied" if is_by_share else rng.choice(["average", "counter", "copied"])
        self.gain = self.create_parameter([width], default_initializer=nn.initializer.Normal(1, 0.1))
        self.register_buffer("level", 0.5 + paddle.rand([width]))

    def forward(self, x):
        if not self.training:
            return x * self.level
        if self.label == "copied":
            paddle.assign(self.gain.detach().square(), self.level)
            return x * self.gain * self.level.clone()
        old = self.level.clone()
        new = old + 0.125 if self.label == "counter" else 0.8 * old + 0.2 * x.detach().abs().mean([0, 1]).tanh()
        paddle.assign(new, self.level)
        return x * self.gain * old


class Mixing(nn.Layer):
    WAYS = {
        "centred": lambda x: x - 0.5 * x.mean(0),
        "scaled": lambda x: x / (1 + x.detach().square().mean()),
        "rolled": lambda x: x + 0.5 * x.roll(1, 0),
        "over_samples": lambda x: x * (1 + F.softmax(x.mean(1, keepdim=True), 0)),
        "routed": lambda x: _routed(x.flatten(0, 1)).reshape(x.shape),
    }

    def __init__(self, rng):
        super().__init__()
        self.label = rng.choice(list(self.WAYS))

    def forward(self, x):
        return self.WAYS[self.label](x)


def _routed(tokens):
    """A token at the border gets nothing added, so a rounding there changes little."""
    rows = paddle.nonzero(tokens[:, 0] > 0).flatten()
    chosen = paddle.gather(tokens, rows)
    return paddle.index_add(tokens, rows, 0, chosen.sin() * chosen[:, :1].tanh().square())


class State(nn.Sequential):
    """A layer for each of the features, in any order."""

    def __init__(self, rng, width, features):
        makers = {
            "frozen batch norm": lambda: BatchNorm(rng, width, is_frozen=True),
            "live batch norm": lambda: BatchNorm(rng, width, is_frozen=False),
            "in-place ops": lambda: InPlace(rng),
            "dropout": lambda: Dropout(rng),
            "mixed samples": lambda: Mixing(rng),
            "read buffers": lambda: ReadBuffers(rng, width),
            "written buffers": lambda: WrittenBuffer(rng, width, BY_SHARE in features),
        }
        layers = [make() for name, make in makers.items() if name in features]
        rng.shuffle(layers)
        super().__init__(*layers)
        self.labels = [layer.label for layer in layers]
