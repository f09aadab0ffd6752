"""Samples: joining them into a batch, comparing them, and sending them to other ranks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import xxhash

from autostrategy.backend.capture.pytree import leaves
from autostrategy.comm import Group
from autostrategy.engine.batch import Batch, as_array
from autostrategy.errors import ModelError

_SCALARS = {int, float, bool, str, type(None)}


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return [collate([sample[key] for sample in samples]) for key in first]
    if isinstance(first, list | tuple):
        return [collate(field) for field in zip(*samples)]
    arrays = [as_array(sample, "a sample") for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ModelError(f"the samples of a batch have the shapes {sorted(shapes)}; pad them, or pass a collate_fn")
    return np.stack(arrays)


def to_batch(collated: Any, split: int | None) -> Batch:
    """The first `split` fields are inputs and the rest labels; without it, the fields are (inputs, labels)."""
    fields = list(collated.values()) if isinstance(collated, Mapping) else collated
    fields = list(fields) if isinstance(fields, list | tuple) else [fields]
    if split is None and len(fields) > 2:
        raise ModelError(
            f"a sample has {len(fields)} fields; say how many of them are inputs with the sample_split argument, "
            "as in train_sample_split=2"
        )
    split = 1 if split is None else split
    return Batch.of(leaves(fields[:split]), leaves(fields[split:]))


def keys_of(sample: Any) -> list[Any]:
    """The keys of its dicts in their order, which the first sample of a batch gives to the batch's arrays."""
    if isinstance(sample, Mapping):
        return [[str(key), keys_of(field)] for key, field in sample.items()]
    return [keys for field in sample if (keys := keys_of(field))] if isinstance(sample, list | tuple) else []


def checksum(nest: Any) -> str | None:
    """Of a sample or of indices. None if it holds other things than numbers, text and arrays."""

    def described(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        array = item.numpy() if isinstance(item, paddle.Tensor) else item
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise TypeError
        return [array.dtype.str, array.shape, xxhash.xxh3_64_hexdigest(array.tobytes())]

    try:
        return xxhash.xxh3_64_hexdigest(json.dumps(nest, default=described).encode())
    except TypeError:
        return None


def packed(samples: list[Any]) -> list[np.ndarray]:
    """Arrays to send, the first of which describes the rest. Raises TypeError for what they cannot carry."""
    arrays: list[np.ndarray] = []

    def encode(item: Any) -> Any:
        kind = type(item)
        if kind in _SCALARS or (kind is list and set(map(type, item)) <= _SCALARS):
            return ["plain", item]
        if kind in (list, tuple, dict):
            return [kind.__name__, [encode(part) for part in (item.items() if kind is dict else item)]]
        array = np.asarray(item) if kind in (np.ndarray, paddle.Tensor) or isinstance(item, np.generic) else None
        if array is None or array.dtype.kind not in "biufc":
            raise TypeError(f"a sample holds a {kind.__name__}")
        arrays.append(array)
        return ["tensor" if kind is paddle.Tensor else "array" if kind is np.ndarray else "number", len(arrays)]

    description = json.dumps(encode(samples)).encode()
    return [np.frombuffer(description, np.uint8), *arrays]


def _unpacked(arrays: Sequence[np.ndarray]) -> list[Any]:
    def decode(item: Any) -> Any:
        kind, content = item
        if kind in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[kind](map(decode, content))
        if kind == "plain":
            return content
        array = arrays[content]
        return paddle.to_tensor(array) if kind == "tensor" else array[()] if kind == "number" else array

    return decode(json.loads(arrays[0].tobytes()))


def gathered(group: Group, own: Sequence[np.ndarray]) -> list[Any]:
    """The samples that every member has packed, in order."""
    return [sample for arrays in group.gather_arrays(own, "the gather of samples") for sample in _unpacked(arrays)]
