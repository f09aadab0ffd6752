"""What the census knows about a model, and how eager Paddle calls it."""

import inspect
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import paddle

from autostrategy.backend.capture.regions.collectives import as_replicas


def sized(small, realistic):
    """The tests take the first. The benchmark sets CENSUS_SIZE=realistic."""
    return realistic if os.environ.get("CENSUS_SIZE") == "realistic" else small


SAMPLES = sized(4, 2)  # in a batch
UPDATES = 3
KINDS = ("dense language", "mixture", "classification", "detection", "segmentation", "science", "ocr")


@dataclass(frozen=True)
class Model:
    name: str
    library: str
    kind: str
    make: Callable  # () -> the library's Layer. Only this imports the library.
    batch: Callable  # (NumPy generator) -> a nest of arrays, as the library's trainer passes it
    make_loss: Callable | None = None  # () -> compute_loss(model, batch); None if the model returns its own loss
    learning_rate: float = 0.01
    # Batch norm centres its outputs on ReLU's kink, where rounding flips some. A larger first bias makes that rare.
    norm_bias: float = 0.0
    least_variance: float = 0.1  # of a frozen batch norm, as that of so few samples can be nearly 0

    def __post_init__(self):
        assert self.kind in KINDS, self.kind

    def build(self, frozen=False):
        """A model, its optimizer and its `compute_loss`. Two calls give equal ones. Batch norm may be `frozen`."""
        # Some libraries name their parameters, and Paddle refuses a name that it has seen.
        with paddle.utils.unique_name.guard():
            seed()
            layer = self.make()
        layer.train()
        for norm in layer.sublayers() if self.norm_bias else ():
            if isinstance(norm, paddle.nn.BatchNorm | paddle.nn.BatchNorm2D | paddle.nn.SyncBatchNorm):
                norm.bias.set_value(paddle.full_like(norm.bias, self.norm_bias))
        if frozen:
            self._freeze_statistics(layer)
        trained = [param for param in layer.parameters() if not param.stop_gradient]
        optimizer = paddle.optimizer.Momentum(self.learning_rate, 0.9, parameters=trained)
        return layer, optimizer, self.make_loss() if self.make_loss else None

    def _freeze_statistics(self, layer):
        """At those of one batch, as in a trained model. With the first ones, a deep net's activations vanish."""
        if not _norms(layer):
            return
        other, _, compute_loss = self.build()
        for norm in _norms(other):
            norm._momentum = 0.0
        with paddle.no_grad(), as_replicas():  # some losses communicate in a launch
            eager_loss(other, compute_loss, self.batches()[0])
        for norm, settled in zip(_norms(layer), _norms(other)):
            norm._mean.set_value(settled._mean)
            norm._variance.set_value(settled._variance + self.least_variance)
            norm._use_global_stats = True

    @cached_property
    def has_batch_norm(self):
        return bool(_norms(self.build()[0]))

    def batches(self):
        return [self.batch(np.random.default_rng(update)) for update in range(UPDATES)]


def _norms(layer):
    return [each for each in layer.sublayers() if hasattr(each, "_variance")]


def seed():
    paddle.seed(0)
    np.random.seed(0)
    random.seed(0)


def map_arrays(function, nest):
    return paddle.utils.map_structure(lambda leaf: function(leaf) if isinstance(leaf, np.ndarray) else leaf, nest)


def eager_loss(layer, compute_loss, batch):
    batch = map_arrays(paddle.to_tensor, batch)
    if compute_loss:
        output = compute_loss(layer, batch)
    elif batch.keys() <= inspect.signature(layer.forward).parameters.keys():
        output = layer(**batch)
    else:
        output = layer(batch)
    if isinstance(output, Mapping):
        return output["loss"]
    return output[0] if isinstance(output, tuple | list) else output


def images(rng, height, width=None):
    return rng.standard_normal((SAMPLES, 3, height, width or height), "float32")
