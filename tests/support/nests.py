"""Models that take their batches as the model libraries' do, with plain eager loops to compare with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from autostrategy import auto


def rng(seed=0):
    return np.random.default_rng(seed)


def floats(draw, *shape):
    return draw.normal(size=shape).astype("float32")


def sgd(model):
    return paddle.optimizer.SGD(0.1, parameters=model.parameters())


def tensors(nest):
    if isinstance(nest, dict):
        return {key: tensors(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(map(tensors, nest))
    return paddle.to_tensor(nest) if isinstance(nest, np.ndarray) else nest


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 7), nn.Linear(7, 4)

    def net(self, x):
        return self.second(paddle.tanh(self.first(x)))

    def forward(self, x):
        return self.net(x)


class Causal(Net):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(4, 5), nn.Embedding(9, 5)

    def forward(self, input_ids=None, position_ids=None, attention_mask=None, labels=None, use_cache=False, **kwargs):
        position_ids = paddle.arange(input_ids.shape[1]) if position_ids is None else position_ids
        hidden = self.words(input_ids) + self.places(position_ids)
        logits = self.net(hidden * attention_mask.astype("float32").unsqueeze(-1))
        return (logits, None, 3) if labels is None else (F.cross_entropy(logits, labels), logits, None)


def text(draw, n):
    ids, labels = draw.integers(0, 4, (2, n, 9))
    return {
        "labels": labels[..., None],
        "input_ids": ids,
        "attention_mask": draw.integers(0, 2, (n, 9)),
        "use_cache": False,
    }


class Detector(Net):
    def forward(self, inputs):
        out = self.net(inputs["image"])
        if not self.training:
            return {"bbox": out, "count": None}
        boxes = inputs["gt_bbox"]
        box = sum(((out[i] - each) ** 2).sum() for i, each in enumerate(boxes)) / len(boxes)
        size = (out**2).mean() * (1 + inputs["epoch_id"])
        inputs["seen"] = inputs.get("seen", 0) + 1
        return {"loss": box + size * inputs["seen"], "loss_box": box, "loss_size": size, "bbox": out}


def scenes(draw, n):
    boxes = [floats(draw, count, 4) for count in draw.integers(1, 4, n)]
    files = [f"{number}.jpg" for number in draw.integers(0, 10**6, n)]
    return {"image": floats(draw, n, 5), "gt_bbox": boxes, "im_file": files, "epoch_id": 2, "extra": None}


def samples_of(batch):
    """A dict for each sample, of the arrays and the lists."""
    columns = {key: item for key, item in batch.items() if isinstance(item, np.ndarray | list)}
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def listed_boxes(samples):
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return columns | {"image": np.stack(columns["image"]), "epoch_id": 2}


class Reading(Net):
    def forward(self, batch):
        lengths = paddle.to_tensor([len(word) for word in batch["words"]])
        return F.cross_entropy(self.net(batch["x"]), lengths)


def words(draw, n):
    return {"x": floats(draw, n, 5), "words": ["é" * count for count in draw.integers(0, 4, n)]}


class Pinn(Net):
    def forward(self, x, edge):
        return ((self.net(x) - 1) ** 2).mean() + (self.net(edge) ** 2).mean()


class TimeMajor(Net):
    def forward(self, x, y):
        return ((self.net(x).mean(0) - y) ** 2).mean()


class Packed(Net):
    def forward(self, x, boxes, owners):
        return ((paddle.gather(self.net(x), owners) - boxes) ** 2).mean()


class Scaled(Net):
    def forward(self, x, scale):
        return (self.net(x * scale) ** 2).mean()


class Heads(Net):
    def forward(self, x):
        return [self.net(x), self.net(-x)]


def both(draw, n):
    return floats(draw, n, 5), draw.integers(0, 4, n)


def recognition(model, batch):
    loss = F.cross_entropy(model(batch[0]) * batch[2]["scale"], batch[1])
    return {"loss": 2 * loss, "half": loss, "none": 0}


def of_records(model, batch):
    boxes = paddle.concat([record["boxes"] for record in batch["targets"]])
    return (model(batch["x"]) ** 2).mean() + (model.second.bias * boxes).mean()


def records(draw, n):
    targets = [{"boxes": floats(draw, 1 + i % 3, 4), "name": f"n{draw.integers(99)}"} for i in range(n)]
    return {"x": floats(draw, n, 5), "targets": targets}


def by_sample(model, batch):
    out = model(batch["x"])
    return sum(((out[i] - each["boxes"]) ** 2).mean() for i, each in enumerate(batch["targets"])) / out.shape[0]


def of_heads(outputs, y):
    return sum(F.cross_entropy(each, y) for each in outputs)


@dataclass
class Case:
    make: Callable[[], Any]
    batch: Callable[..., tuple[Any, ...]]  # the arguments of step
    plain: Callable[..., Any]  # the loss, from the model and those
    options: dict[str, Any] = field(default_factory=dict)
    samples: int = 8
    stays_whole: bool = False

    def model(self):
        paddle.seed(0)
        return self.make()

    def batches(self):
        return [self.batch(rng(seed), self.samples) for seed in range(2)]

    def engine(self, strategy, **options):
        model = self.model()
        return auto.Engine(model, optimizer=sgd(model), strategy=strategy, **self.options, **options)


def eager(case, batches=None):
    model, losses = case.model(), []
    optimizer = sgd(model)
    for batch in batches or case.batches():
        loss = case.plain(model, *tensors(batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses, {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def _spread(model, arrays):
    return model(*arrays)


CAUSAL = Case(Causal, lambda draw, n: (text(draw, n),), lambda model, batch: model(**batch)[0])
DETECTION = Case(Detector, lambda draw, n: (scenes(draw, n),), lambda model, batch: model(batch)["loss"])
CASES = {
    "keywords": CAUSAL,
    "keywords and a loss": Case(
        Causal,
        CAUSAL.batch,
        CAUSAL.plain,
        {"loss": lambda logits, count, labels: F.cross_entropy(logits, labels)},
    ),
    "a mapping whole": DETECTION,
    "as many boxes as samples": Case(
        Detector,
        lambda draw, n: (scenes(draw, n) | {"gt_bbox": [floats(draw, n, 4) for _ in range(n)]},),
        DETECTION.plain,
        samples=3,
        stays_whole=True,
    ),
    "a list": Case(
        Net,
        lambda draw, n: ([*both(draw, n), {"scale": 0.5}],),
        lambda model, batch: recognition(model, batch)["loss"],
        {"compute_loss": recognition},
        samples=3,
    ),
    "a dict per sample": Case(Net, lambda draw, n: (records(draw, n),), of_records, {"compute_loss": of_records}),
    "a mean for each sample": Case(Net, lambda draw, n: (records(draw, n),), by_sample, {"compute_loss": by_sample}),
    "strings that are read": Case(Reading, lambda draw, n: (words(draw, n),), lambda model, batch: model(batch)),
    "a list of outputs": Case(Heads, both, lambda model, x, y: of_heads(model(x), y), {"loss": of_heads}),
    "two lengths": Case(Pinn, lambda draw, n: ([floats(draw, n, 5), floats(draw, 4, 5)],), _spread),
    "time first": Case(TimeMajor, lambda draw, n: ([floats(draw, 6, n, 5), floats(draw, n, 4)],), _spread),
    "packed boxes": Case(
        Packed,
        lambda draw, n: ([floats(draw, n, 5), floats(draw, 11, 4), draw.integers(0, n, 11)],),
        _spread,
    ),
    "a length by chance": Case(
        Scaled, lambda draw, n: ([floats(draw, n, 5), floats(draw, 5)],), _spread, samples=5, stays_whole=True
    ),
}
