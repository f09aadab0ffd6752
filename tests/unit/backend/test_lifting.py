"""Any model that traces trains as it does in eager Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from parity import GPT_TASK, Task, assert_matches, assert_same_weights, eager_step, features, merged, sgd, tokens

from autostrategy import auto


class Recurrent(nn.Layer):
    def __init__(self, kind, **options):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(32, 8), kind(8, 8, num_layers=2, **options)
        self.head = nn.Linear(16 if options else 8, 32)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8, padding_idx=0)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0)

    def forward(self, source, target):
        mask = self.transformer.generate_square_subsequent_mask(target.shape[1])
        hidden = self.transformer(self.embed(source), self.embed(target), tgt_mask=mask)
        return paddle.matmul(hidden, self.embed.weight, transpose_y=True), hidden.mean([1, 2])


def translations(rng, samples):
    source, target, labels = (rng.integers(0, 32, (samples, length)) for length in (6, 4, 4))
    return [source, target], [labels, rng.normal(size=samples).astype("float32")]


def two_losses(logits, score, labels, target):
    return F.cross_entropy(logits, labels) + 0.5 * F.mse_loss(score, target)


class Odd(nn.Layer):
    """Buffers, a captured tensor, frozen, unused and detached weights, and writes in place."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.unused, self.detached, self.last = (nn.Linear(7, 7) for _ in range(5))
        self.frozen.weight.stop_gradient = True
        self.register_buffer("scale", paddle.linspace(1, 2, 7))
        self.register_buffer("shift", paddle.ones([7]), persistable=False)
        self.captured = paddle.rand([7])

    def forward(self, x):
        hidden = self.frozen(paddle.tanh(self.first(x)) * self.scale + self.shift) * self.captured
        with paddle.no_grad():
            gate = F.sigmoid(self.first(x))
        hidden = hidden * gate + self.detached(x).detach()
        hidden[:, 0] = 1.0
        hidden[:, 1:3] = x[:, :2] * self.last.bias[:2]
        return self.last(hidden)


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(7, 5)
        self.register_buffer("average", paddle.zeros([7]))

    def forward(self, x):
        centred = x - self.average
        self.average = 0.5 * self.average + 0.5 * x.mean(0)
        return super().forward(centred)


class Spelt(nn.Linear):
    """A linear layer as an einsum, and as a CUDA build of Paddle traces it."""

    def forward(self, x):
        if paddle.in_dynamic_mode():
            linear = F.linear(x, self.weight, self.bias)
        else:
            linear = paddle._C_ops.linear_v2(x, self.weight, self.bias, False)
        return paddle.einsum("bi,io->bo", x, self.weight) * linear


def normalized():
    return nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(36, 5))


def digits(rng, samples):
    return rng.uniform(0, 0.1, (samples, 1, 28, 28)).astype("float32"), rng.integers(0, 5, samples)


SPLITTABLE = {
    "gpt": GPT_TASK,
    "lstm": Task(lambda: Recurrent(nn.LSTM, direction="bidirect"), tokens()),
    "gru": Task(lambda: Recurrent(nn.GRU), tokens()),
    "transformer": Task(Translator, translations, two_losses),
    "odd": Task(Odd, features(7)),
    "spellings": Task(lambda: Spelt(7, 5), features(7)),
    "sparse": Task(lambda: nn.Sequential(nn.Embedding(32, 32, sparse=True), nn.Tanh()), tokens()),
    "lenet": Task(lambda: paddle.vision.models.LeNet(5), digits),
}
WHOLE = {
    "batch_norm": Task(normalized, features(3, 8, 8)),
    "buffer": Task(Averaging, features(7)),
    "spectral_norm": Task(lambda: nn.utils.spectral_norm(nn.Linear(7, 5)), features(7)),
    "weight_norm": Task(lambda: nn.utils.weight_norm(nn.Linear(7, 5)), features(7)),
}


@pytest.mark.parametrize("name", SPLITTABLE)
def test_a_model_matches_in_pieces(name, capsys):
    assert_matches(SPLITTABLE[name], merged(2), sizes=(4, 3))
    assert "looks across" not in capsys.readouterr().err


@pytest.mark.parametrize("name", WHOLE)
def test_a_model_with_state_matches(name):
    assert_matches(WHOLE[name], {}, sizes=(4, 4, 3))


def test_resnet_takes_the_step_of_eager_paddle():
    task = Task(lambda: paddle.vision.models.resnet18(num_classes=5), features(3, 32, 32))
    assert_matches(task, {}, lambda model: paddle.optimizer.SGD(0.001, parameters=model.parameters()), sizes=(8,))


def test_a_new_sequence_length_keeps_the_state():
    lengths = iter((8, 5, 8, 11))
    task = Task(GPT_TASK.make, lambda rng, samples: tokens(next(lengths))(rng, samples))
    assert_matches(
        task, merged(2), lambda model: paddle.optimizer.Momentum(0.1, parameters=model.parameters()), [4] * 4
    )


def test_freezing_and_thawing_between_updates():
    task = SPLITTABLE["odd"]
    model, plain = task.build(), task.build()
    own, theirs = (paddle.optimizer.Adam(0.01, epsilon=1e-3, parameters=m.parameters()) for m in (model, plain))
    engine = auto.Engine(model, task.loss, own)
    for (inputs, labels), frozen in zip(task.batches([4] * 3), (False, True, False)):
        model.first.weight.stop_gradient = plain.first.weight.stop_gradient = frozen
        engine.step(inputs, labels)
        eager_step(plain, task.loss, theirs, inputs, labels)
    assert_same_weights(engine.state_dict(), {key: value.numpy() for key, value in plain.state_dict().items()})


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.ones((4, 6), "float32"), np.ones(4, "int64"), r"cannot be traced for the arrays float32\[2, 6\]"),
        (np.ones((4, 7), "float32"), np.ones(3, "int64"), r"for the arrays float32\[4, 7\], int64\[3\]"),
        (np.ones((0, 7), "float32"), np.ones(0, "int64"), "no samples"),
        (np.array(["a"]), np.ones(1, "int64"), "must be Tensor, but got list"),
        (np.ones((4, 7), "float32"), np.full(4, 9), "cross_entropy_with_softmax failed; check the types and values"),
    ],
)
def test_a_bad_batch_is_explained_and_changes_nothing(inputs, labels, message):
    model = nn.Linear(7, 5)
    before = model.weight.numpy()
    with pytest.raises(auto.ModelError, match=message):
        auto.Engine(model, nn.CrossEntropyLoss(), sgd(model), strategy=merged(2)).step(inputs, labels)
    np.testing.assert_array_equal(model.weight.numpy(), before)


def dropout_losses(seed):
    task = Task(
        lambda: nn.Sequential(nn.Linear(7, 64), nn.Dropout(), nn.Dropout(axis=1), nn.Linear(64, 5)), features(7)
    )
    model = task.build()
    still = paddle.optimizer.SGD(0.0, parameters=model.parameters())
    engine = auto.Engine(model, task.loss, still, strategy=merged(2, seed=seed))
    paddle.rand([seed + np.random.default_rng().integers(1, 9)])
    return [engine.step(*task.batches([4])[0]) for _ in range(3)]


def test_random_ops_follow_the_seed_and_change_with_each_update():
    losses = dropout_losses(1)
    assert losses == dropout_losses(1)
    assert len({*losses, *dropout_losses(2)}) == 6
