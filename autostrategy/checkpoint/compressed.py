"""A checkpoint's weights as forward uses them, for `autostrategy export`."""

import numpy as np

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.compression.transforms import absmax
from autostrategy.compression.transforms.records import treatments
from autostrategy.compression.transforms.weights import effective


def effective_weight(checkpoint: Checkpoint, name: str) -> np.ndarray:
    counters = checkpoint.manifest["counters"]
    metadata, stored = dict(counters["metadata"]), checkpoint.read(name)
    if metadata.get(absmax.KEY, {}).get("updates") != counters["updates"]:
        metadata[absmax.KEY] = {}  # training went on without qat
    if name not in metadata[absmax.KEY].get("weights", ()) and name not in treatments(metadata):
        return stored

    def read(wanted: str) -> Tensor:
        return tensors.from_numpy(checkpoint.read(wanted))

    with modes.eager():
        weight = tensors.from_numpy(stored)
        array, _ = effective(name, weight, read, metadata, counters["updates"], counters["seed"])
        return tensors.cast(tensors.from_numpy(array), tensors.dtype_name(weight.dtype)).numpy()
