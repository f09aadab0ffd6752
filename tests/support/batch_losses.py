"""Losses and models that relate the samples of a batch, in every way that we know of."""

from functools import partial

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from parity import Task

CLASS_WEIGHTS = paddle.to_tensor([0.5, 1.0, 2.0, 4.0, 0.1])


def batch(rng, samples):
    labels = rng.integers(1, 5, (samples, 6))
    labels[0, 1:], labels[1 % samples, 4:] = 0, 0
    if samples > 4:
        labels[-2:] = 0  # a micro-batch without a live label
    return rng.normal(size=(samples, 6, 7)).astype("float32"), labels


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(nn.Linear(*sizes) for sizes in ((7, 24), (24, 8), (8, 24), (24, 5)))
        self.setup()

    def setup(self):
        pass

    def middle(self, h):
        return h

    def forward(self, x):
        a, b, c, d = self.layers
        return d(paddle.tanh(c(self.middle(paddle.tanh(b(paddle.tanh(a(x))))))))


def each(x, y):
    return F.cross_entropy(x, y, reduction="none").reshape(y.shape)


def live(y):
    return (y > 0).astype("float32")


def nll(x, y):
    if type(x) is paddle.Tensor:
        # Eager Paddle 3.3 corrupts its heap in this nll_loss, so take the same by another way.
        return F.cross_entropy(x, y, weight=CLASS_WEIGHTS, ignore_index=0)
    return F.nll_loss(F.log_softmax(x).reshape([-1, 5]), y.flatten(), CLASS_WEIGHTS, ignore_index=0)


def guarded_mean(x, y):
    losses = F.cross_entropy(x, y, ignore_index=0, reduction="none")
    count = (losses > 0).astype("float32").sum()
    return losses.sum() / count if count > 0 else losses.sum()


def mean_or_sum(x, y):
    losses = F.cross_entropy(x, y, ignore_index=0, reduction="none")
    total, count = losses.sum(), (losses > 0).astype("float32").sum()
    return paddle.where(count > 0, total / count, total)


def positive_mean(x, y):
    losses = F.cross_entropy(x, y, ignore_index=0, reduction="none")
    return losses[losses > 0].mean()


def dice(x, y):
    p, t = F.softmax(x), F.one_hot(y, 5)
    return 1 - (2 * (p * t).sum([0, 1]) / ((p + t).sum([0, 1]) + 1)).mean()


def contrastive(x, y):
    a, b = F.normalize(x[:, 0]), F.normalize(x[:, 1])
    logits, labels = paddle.matmul(a, b, transpose_y=True) * 4, paddle.arange(y.shape[0])
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def ranking(x, y):
    scores, ranks = x[:, 0, 0], y[:, 0].astype("float32")
    return (F.softplus(scores[None] - scores[:, None]) * (ranks[:, None] > ranks[None]).astype("float32")).mean()


def hard_examples(x, y):
    losses = each(x, y).flatten()
    return losses.topk(losses.shape[0] // 3)[0].mean()


def hard_negatives(x, y):
    losses, positives = each(x, y).flatten(), int(live(y).sum())
    negatives = (losses * (1 - live(y).flatten())).sort(descending=True)[:positives]
    return ((losses * live(y).flatten()).sum() + negatives.sum()) / (2 * positives)


def balance(x, y):
    gates = F.softmax(x).reshape([-1, 5])
    return each(x, y).mean() + (F.one_hot(gates.argmax(1), 5).mean(0) * gates.mean(0)).sum()


def decorrelated(x, y):
    z = x.reshape([-1, 5])
    z = (z - z.mean(0)) / (z.std(0) + 0.1)
    return (paddle.matmul(z, z, transpose_x=True) / z.shape[0] - paddle.eye(5)).square().mean()


def on_host(x, y):
    losses = each(x, y)
    return (losses * paddle.to_tensor((losses.numpy() >= np.median(losses.numpy())).astype("float32"))).mean()


def clipped_gradient(x, y):
    x.register_hook(lambda grad: grad.clip(-0.01, 0.01))
    return each(x, y).mean()


def ranked(labels):
    return paddle.to_tensor(np.unique(labels.numpy(), return_inverse=True)[1].reshape(labels.shape))


def classes_on_host(x, y):
    return each(x[:, :1], ranked(y[:, :1])).mean()


def by_sample(x, y):
    return sum(each(x[n], y[n]).mean() * (n + 1) for n in range(x.shape[0])) / x.shape[0] ** 2


def two_selections(x, y):
    first = paddle.arange(6) == 0
    return (x[:, :, 0][first.expand(y.shape)] - x[:, :, 1][first.flip(0).expand(y.shape)]).square().mean()


# Forward runs once for each micro-batch, and no rows are gathered.
CHEAP = {
    "mean": lambda x, y: each(x, y).mean(),
    "sum": lambda x, y: 0.05 * each(x, y).sum(),
    "ignore_index": lambda x, y: F.cross_entropy(x, y, ignore_index=0),
    "class_weights": lambda x, y: F.cross_entropy(x, y, weight=CLASS_WEIGHTS, ignore_index=0),
    "smoothing": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "nll": nll,
    "nll_sum": lambda x, y: 0.05 * F.nll_loss(F.log_softmax(x).reshape([-1, 5]), y.flatten(), reduction="sum"),
    "mask_total": lambda x, y: (each(x, y) * live(y)).sum() / (live(y).sum() + 1e-8),
    "clipped_total": lambda x, y: (each(x, y) * live(y)).sum() / live(y).sum().clip(min=10),
    "total_inside": lambda x, y: (each(x, y) * live(y) / live(y).sum()).sum(),
    "ratio_of_means": lambda x, y: (each(x, y) * live(y)).mean() / live(y).mean(),
    "per_sample": lambda x, y: ((each(x, y) * live(y)).sum(1) / (live(y).sum(1) + 1)).mean(),
    "by_batch_size": lambda x, y: each(x, y).sum() / x.shape[0],
    "by_numel": lambda x, y: each(x, y).sum() / paddle.numel(y).astype("float32"),
    "less_one": lambda x, y: each(x, y).sum() / (y.shape[0] - 1) / 6,
    "picked": lambda x, y: -F.log_softmax(x[:, 0])[paddle.arange(y.shape[0]), y[:, 0]].mean(),
    "numbered": lambda x, y: (each(x, y).mean(1) * paddle.arange(y.shape[0]).astype("float32")).mean(),
    "mean_then_sum": lambda x, y: each(x, y).mean(0).sum(),
    "batchmean": lambda x, y: F.kl_div(F.log_softmax(x), F.one_hot(y, 5) * 0.5 + 0.1, "batchmean"),
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x, F.one_hot(y, 5)),
    "selected": lambda x, y: paddle.masked_select(each(x, y), y > 0).mean(),
    "indexed": lambda x, y: F.cross_entropy(x[y > 0], y[y > 0]),
    "several_terms": lambda x, y: F.cross_entropy(x, y, ignore_index=0) + 0.01 * (x * x).sum() - 0.1 * x.mean() + 3,
    "stacked": lambda x, y: paddle.stack([each(x, y).mean(), F.cross_entropy(x, y, ignore_index=0)]).mean(),
    "time_first": lambda x, y: F.cross_entropy(x.transpose([1, 0, 2]).reshape([-1, 5]), y.T.flatten(), ignore_index=0),
    "squeezed": lambda x, y: each(x[:, :1], y[:, :1]).squeeze().mean(),
    "shortcut": lambda x, y: (each(x, y) if (y > 0).all() else each(x, y) * live(y)).mean(),
    "branch_on_labels": lambda x, y: each(x, y).mean() * (2 if (y[:, 0] == 0).any() else 1),
    "branching": lambda x, y: (each(x, y) if y.shape[0] > 4 else each(x, y).tanh()).mean(),
    "spectrum": lambda x, y: paddle.fft.ifft(paddle.fft.fft(x) * 2).abs().mean(),
    "root": lambda x, y: each(x, y).mean().sqrt(),
    "guarded_mean": guarded_mean,
    "mean_or_sum": mean_or_sum,
    "positive_mean": positive_mean,
}
# Sums over the batch are enough, but backward needs them first.
SUMMED = {
    "dice": dice,
    "balance": balance,
    "centred": lambda x, y: each(x - x.mean(0), y).mean(),
    "decorrelated": decorrelated,
}
GATHERED = {
    "contrastive": contrastive,
    "ranking": ranking,
    "hard_examples": hard_examples,
    "hard_negatives": hard_negatives,
    "largest": lambda x, y: each(x, y).max() + paddle.logsumexp(x[:, 0, 0]) + x.norm(),
    "rolled": lambda x, y: each(x + x.roll(1, 0), y).mean(),
    "next_sample": lambda x, y: each(x[(paddle.arange(y.shape[0]) + 1) % y.shape[0]], y).mean(),
    "running": lambda x, y: each(x.cumsum(0), y).mean(),
    "over_samples": lambda x, y: each(F.softmax(x, axis=0), y).mean(),
    "first_two": lambda x, y: each(x[:2], y[:2]).mean(),
    "dealt_anew": lambda x, y: each(x.reshape([5, -1]).tanh().cumsum(0).reshape(x.shape), y).mean(),
    "selected_in_order": lambda x, y: each(x, y).T[y.T > 0].cumsum().mean() / 10,
    "sorted_selection": lambda x, y: each(x, y)[y > 0].sort()[:2].mean(),
    "two_selections": two_selections,
    "by_sample": by_sample,
    "on_host": on_host,
    "clipped_gradient": clipped_gradient,
    "pair_leader": lambda x, y: each(x[paddle.arange(y.shape[0]) // 2 * 2], y).mean(),
    "other_stride": lambda x, y: x.flatten()[paddle.arange(y.shape[0]) * 7 + y[:, 0]].square().mean(),
    "renormed": lambda x, y: each(paddle.renorm(x, 2, 2, 0.5), y).mean(),
}
# They gather only labels, which takes no forward pass.
OF_LABELS = {
    "classes_on_host": classes_on_host,
    "ranks": lambda x, y: (each(x, y) * paddle.searchsorted(y[:, 0].sort(), y).astype("float32")).mean(),
    "longest": lambda x, y: each(x, y).mean() * F.sequence_mask(y[:, 0] + 1, dtype="float32").mean(),
}
LOSSES = CHEAP | SUMMED | GATHERED | OF_LABELS


class Mixup(Net):
    def forward(self, x):
        return super().forward(0.7 * x + 0.3 * x.flip(0))


class Attends(Net):
    def middle(self, h):
        first = h[:, 0]
        return h + paddle.matmul(F.softmax(paddle.matmul(first, first, transpose_y=True)), first)[:, None]


class Siamese(Net):
    def forward(self, x):
        a, b = super().forward(paddle.concat([x, -x])).chunk(2)
        return a * b.tanh()


class TimeMajor(Net):
    """The batch's first axis is the time."""

    def setup(self):
        self.rnn = nn.LSTM(8, 8, time_major=True)

    def middle(self, h):
        return self.rnn(h)[0]


class BatchMajor(Net):
    def setup(self):
        self.rnn = nn.LSTM(8, 8)

    def middle(self, h):
        return self.rnn(h)[0]


class ByFrequency(Net):
    def setup(self):
        self.table = nn.Embedding(4, 7, scale_grad_by_freq=True)

    def forward(self, x):
        return super().forward(x + self.table((x[:, :, 0].abs() * 2).clip(0, 3).astype("int64")))


class Experts(Net):
    def setup(self):
        self.experts = nn.LayerList(nn.Linear(8, 8) for _ in range(2))

    def middle(self, h):
        tokens = h.reshape([-1, 8])
        mixed, gates = paddle.zeros_like(tokens), F.softmax(tokens[:, :2])
        for number, expert in enumerate(self.experts):
            rows = paddle.nonzero(gates.argmax(1) == number).flatten()
            if rows.shape[0] > 0:
                mixed = paddle.index_add(mixed, rows, 0, expert(tokens[rows]) * gates[rows][:, number : number + 1])
        return mixed.reshape(h.shape)


class FewRows(Net):
    """Most micro-batches select no row, and go through these layers with an empty tensor."""

    def setup(self):
        self.head = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax())
        self.image = nn.Sequential(nn.Conv1D(6, 6, 3, padding=1), nn.ReLU(), nn.Linear(8, 8))
        self.frozen = nn.Linear(8, 8)
        self.frozen.weight.stop_gradient = True

    def middle(self, h):
        rows = paddle.nonzero(h[:, 0, 0] > h[:, 0, 0].detach().max() - 1e-4).flatten()
        chosen = h[rows]
        return paddle.index_add(h, rows, 0, self.frozen(self.image(chosen)) + self.head(chosen.mean(1)).unsqueeze(1))


class UnitGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class NormalizesGradient(Net):
    def middle(self, h):
        return UnitGradient.apply(h)


class HostPerSample(Net):
    def middle(self, h):
        return h * paddle.to_tensor(1 + (h.numpy().argsort(-1) % 2).astype("float32"))


class HostAcross(Net):
    def middle(self, h):
        return h - paddle.to_tensor(h.numpy().mean(0))


class Deep(Net):
    """Too many places for a round each."""

    def middle(self, h):
        for _ in range(5):
            h = paddle.tanh(h - 0.5 * h.mean(0))
        return h


class State(Net):
    def setup(self):
        nn.utils.spectral_norm(self.layers[2])
        for name in ("calls", "total", "largest", "mean"):
            self.register_buffer(name, paddle.ones([8]))

    def middle(self, h):
        scaled, seen = h * (self.calls / 4) + self.mean / 10, h.detach()
        paddle.assign(self.calls + 1, self.calls)
        paddle.assign(self.total + seen.sum([0, 1]), self.total)
        paddle.assign(paddle.maximum(self.largest, 5 * seen.max([0, 1])), self.largest)
        paddle.assign(0.5 * self.mean + 0.5 * seen.mean([0, 1]), self.mean)
        return scaled


class ReadsNewState(Net):
    def setup(self):
        self.register_buffer("mean", paddle.zeros([8]))

    def middle(self, h):
        paddle.assign(0.5 * self.mean + 0.5 * h.detach().mean([0, 1]), self.mean)
        return h - self.mean


class Queue(Net):
    def setup(self):
        self.register_buffer("queue", paddle.zeros([16, 8]))

    def middle(self, h):
        mixed = h + self.queue.mean(0)
        paddle.assign(paddle.concat([h.detach()[:, 0], self.queue])[:16], self.queue)
        return mixed


MODELS = {cls.__name__: cls for cls in Net.__subclasses__()}
TASKS = {name: Task(Net, batch, loss) for name, loss in LOSSES.items()}
TASKS |= {name: Task(make, batch, partial(F.cross_entropy, ignore_index=0)) for name, make in MODELS.items()}
