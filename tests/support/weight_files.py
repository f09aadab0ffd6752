"""Weights files as other tools write and read them, and models with frozen weights."""

import json
from collections import Counter
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
import safetensors.numpy
from parity import adamw

from autostrategy import auto
from autostrategy.backend import tensors

FOREIGN = {"rename": {"^": "model."}, "transpose": "weight$"}


def foreign(weights):
    """As FOREIGN describes them."""
    return {f"model.{key}": np.ascontiguousarray(array.T) for key, array in weights.items()}


def read_shards(folder):
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    files = {name: safetensors.numpy.load_file(folder / name) for name in set(places.values())}
    return {key: files[name][key] for key, name in places.items()}


def lazy_engine(task, strategy=None):
    paddle.seed(1)
    with paddle.LazyGuard():
        model = task.make()
    return auto.Engine(model, task.loss, adamw(model), strategy=strategy)


def with_frozen(model):
    """Only its vectors are trained."""
    for param in model.parameters():
        param.stop_gradient = param.ndim > 1
    return model


def trainable(model):
    return {key for key, param in model.named_parameters() if not param.stop_gradient}


def stored_weights(folder):
    """The names of the weights in the shards that a checkpoint's manifest lists as its own."""
    names = json.loads((folder / "manifest.json").read_text())["shards"]
    keys = (key for name in names for key, _ in safetensors.deserialize((folder / name).read_bytes()))
    return {key.removesuffix(":param") for key in keys if key.endswith(":param")}


@contextmanager
def bytes_read():
    """Counts, as "kept", the bytes of the arrays that become tensors."""
    counted, from_numpy = Counter(), tensors.from_numpy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "from_numpy", lambda a, *rest: counted.update(kept=a.nbytes) or from_numpy(a, *rest))
        yield counted
