"""Text detection and recognition in PaddleOCR's manner, as its wheel has no training code. A batch is a list."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from census.case import SAMPLES, Model, images, sized

CHARACTERS, LONGEST = 12, 6  # 0 is CTC's blank, and starts and ends a text for the attention head
THIN, WIDE = sized((8, 16), (48, 96))  # channels
PAGE, LINES = sized((32, SAMPLES), (256, 16))


def conv(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, stride, 1, bias_attr=False), nn.BatchNorm2D(outputs), nn.Hardswish()
    )


def mean_ratio(values, weights):
    return (values.flatten(1).sum(1) / weights.flatten(1).sum(1)).mean()


class TextDetector(nn.Layer):
    """Differentiable binarization (Liao et al. 2020): maps of probability and threshold from a feature pyramid."""

    def __init__(self):
        super().__init__()
        self.stem = conv(3, THIN, 2)
        self.stages = nn.LayerList(
            nn.Sequential(conv(a, b, 2), conv(b, b)) for a, b in [(THIN, THIN), (THIN, WIDE), (WIDE, WIDE)]
        )
        self.laterals = nn.LayerList(nn.Conv2D(width, WIDE, 1) for width in (THIN, WIDE, WIDE))
        self.probability, self.threshold = self._head(), self._head()

    @staticmethod
    def _head():
        upsample = [nn.Conv2DTranspose(THIN, THIN, 2, 2), nn.ReLU(), nn.Conv2DTranspose(THIN, 1, 2, 2)]
        return nn.Sequential(conv(WIDE, THIN), *upsample, nn.Sigmoid())

    def forward(self, image):
        x, levels = self.stem(image), []
        for stage, lateral in zip(self.stages, self.laterals):
            x = stage(x)
            levels.append(lateral(x))
        x = levels.pop()
        while levels:
            x = levels.pop() + F.interpolate(x, scale_factor=2)
        probability, threshold = self.probability(x), self.threshold(x)
        return {"maps": paddle.concat([probability, threshold, F.sigmoid(50 * (probability - threshold))], 1)}


def hard_examples(losses, text, mask):
    """Every text pixel, and three times as many of the batch's worst background pixels, chosen in NumPy."""
    positive, negative = (text * mask).numpy() > 0, ((1 - text) * mask).numpy() > 0
    count = min(3 * int(positive.sum()), int(negative.sum()))
    worst = np.argsort(-(losses.numpy() * negative), axis=None, kind="stable")[:count]
    positive.flat[worst] = True
    return paddle.to_tensor(positive.astype("float32"))


def detection_loss(model, batch):
    image, border, border_mask, text, mask = batch
    probability, threshold, binary = model(image)["maps"].unbind(1)
    losses = F.binary_cross_entropy(probability, text, reduction="none")
    chosen = hard_examples(losses, text, mask)
    terms = {
        "probability": 5 * mean_ratio(losses * chosen, chosen),
        "threshold": 10 * mean_ratio((threshold - border).abs() * border_mask, border_mask),
        "dice": 1 - 2 * mean_ratio(binary * text * mask, (binary + text) * mask),
    }
    return {"loss": sum(terms.values()), **terms}


def pages(rng):
    text, near, mask = np.zeros((3, SAMPLES, PAGE, PAGE), "float32")
    for index in range(SAMPLES):
        for top, left, width in rng.integers([2, 2, 5], [26, 16, 14], (rng.integers(1, 4), 3)):
            text[index, top : top + 3, left : left + width] = 1
            near[index, top - 2 : top + 5, left - 2 : left + width + 2] = 1
        mask[index, :, : rng.integers(PAGE - 8, PAGE + 1)] = 1
    return [images(rng, PAGE) + text[:, None], 0.3 + 0.4 * (near - text), near, text, mask]


class AttentionHead(nn.Layer):
    """Reads one character at a time, given the true one before it, for as long as the batch's longest text."""

    def __init__(self, width):
        super().__init__()
        self.key, self.query = nn.Linear(width, width), nn.Linear(width, width, bias_attr=False)
        self.score = nn.Linear(width, 1, bias_attr=False)
        self.cell, self.output = nn.GRUCell(width + CHARACTERS, width), nn.Linear(width, CHARACTERS)

    def forward(self, columns, labels, lengths):
        keys, state = self.key(columns), paddle.zeros_like(columns[:, 0])
        previous, logits = paddle.zeros_like(lengths), []
        for position in range(int(lengths.max()) + 1):
            weights = F.softmax(self.score(paddle.tanh(keys + self.query(state).unsqueeze(1))), axis=1)
            glimpse = (weights * columns).sum(1)
            _, state = self.cell(paddle.concat([glimpse, F.one_hot(previous, CHARACTERS)], 1), state)
            logits.append(self.output(state))
            previous = labels[:, position]
        return paddle.stack(logits, 1)


class TextRecognizer(nn.Layer):
    """A CRNN whose CTC head is guided by an attention head."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            conv(3, THIN, 2), conv(THIN, WIDE, 2), conv(WIDE, WIDE, (2, 1)), conv(WIDE, WIDE, (2, 1))
        )
        self.neck = nn.LSTM(WIDE, THIN, num_layers=2, direction="bidirect")
        self.ctc, self.attention = nn.Linear(WIDE, CHARACTERS), AttentionHead(WIDE)

    def forward(self, image, data):
        columns = self.backbone(image).squeeze(2).transpose([0, 2, 1])
        return {"ctc": self.ctc(self.neck(columns)[0]), "attention": self.attention(columns, *data)}


def recognition_loss(model, batch):
    image, labels, lengths = batch
    logits = model(image, data=batch[1:])
    frames = paddle.full_like(lengths, logits["ctc"].shape[1])
    ctc = F.ctc_loss(logits["ctc"].transpose([1, 0, 2]), labels.astype("int32"), frames, lengths, reduction="none")
    steps = logits["attention"].shape[1]
    live = (paddle.arange(steps) <= lengths.unsqueeze(1)).astype("float32")
    losses = F.cross_entropy(logits["attention"], labels[:, :steps], reduction="none").reshape(live.shape)
    terms = {"ctc": ctc.mean(), "attention": mean_ratio(losses * live, live)}
    return {"loss": sum(terms.values()), **terms}


def lines(rng):
    lengths = rng.integers(1, rng.integers(3, LONGEST + 1) + 1, LINES)
    labels = rng.integers(1, CHARACTERS, (LINES, LONGEST + 1)) * (np.arange(LONGEST + 1) < lengths[:, None])
    return [rng.standard_normal((LINES, 3, 16, sized(64, 320)), "float32"), labels, lengths]


MODELS = [
    Model("db", "written here", "ocr", TextDetector, pages, lambda: detection_loss, 1e-3),
    Model("ctc-attention", "written here", "ocr", TextRecognizer, lines, lambda: recognition_loss, 1e-3),
]
