"""Samples: joining them into a batch, comparing them, and sending them to other ranks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import xxhash

from autostrategy.backend.capture.encoded import tagged, untagged
from autostrategy.comm import Group
from autostrategy.engine.arrays import as_array, is_array, is_numbers
from autostrategy.errors import ModelError

_SCALARS = {int, float, bool, str, type(None)}


def collate(samples: Sequence[Any]) -> Any:
    """Arrays and numbers are stacked, and other values listed."""
    first = samples[0]
    if isinstance(first, Mapping):
        if other := next((sample for sample in samples if sample.keys() != first.keys()), None):
            raise ModelError(f"the samples of a batch have the keys {[*first]} and {[*other]}; give all the same ones")
        return {key: _collated_field([sample[key] for sample in samples]) for key in first}
    if isinstance(first, list | tuple):
        return [collate(field) for field in zip(*samples)]
    if not (is_array(first) or is_numbers(first)):
        return None if all(sample is None for sample in samples) else list(samples)
    return _stacked(samples)


def _collated_field(values: Sequence[Any]) -> Any:
    """Under a key, a list of numbers is one array, as a tokenizer gives it."""
    return _stacked(values) if isinstance(values[0], list) and is_numbers(values[0]) else collate(values)


def _stacked(samples: Sequence[Any]) -> np.ndarray:
    arrays = [as_array(sample, "a sample") for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ModelError(f"the samples of a batch have the shapes {sorted(shapes)}; pad them, or pass a collate_fn")
    return np.stack(arrays)


def outline(sample: Any) -> Any:
    """Its dicts, with their keys in their order."""
    if isinstance(sample, Mapping):
        return {key: outline(field) for key, field in sample.items()}
    return [keys for field in sample if (keys := outline(field))] if isinstance(sample, list | tuple) else None


def layout(collated: Any) -> Any:
    """Stacked rows with equal layouts join to the batch that one device would make."""
    if isinstance(collated, Mapping):
        return [[str(key), layout(field)] for key, field in collated.items()]
    if isinstance(collated, list | tuple):
        return [found for field in collated if (found := layout(field))]
    return [str(collated.dtype), list(collated.shape[1:])] if is_array(collated) else []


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


def packed(samples: list[Any], is_exact: bool = True) -> list[np.ndarray]:
    """Arrays to send, the first of which describes the rest.

    With `is_exact` it raises TypeError for what would not arrive as it is. Otherwise any mapping becomes a dict.
    """
    arrays: list[np.ndarray] = []

    def encode(item: Any) -> Any:
        if not is_exact and isinstance(item, np.ndarray) and not is_array(item):
            item = item.tolist()
        elif not is_exact and isinstance(item, Mapping | list | tuple):
            item = dict(item) if isinstance(item, Mapping) else list(item) if isinstance(item, list) else tuple(item)
        kind = type(item)
        if kind in _SCALARS or (kind is list and set(map(type, item)) <= _SCALARS):
            return ["plain", item]
        if kind in (list, tuple, dict):
            return [kind.__name__, [encode(part) for part in (item.items() if kind is dict else item)]]
        array = np.asarray(item) if kind in (np.ndarray, paddle.Tensor) or isinstance(item, np.generic) else None
        if array is None or array.dtype.kind not in "biufc":
            if not is_exact:
                return ["tagged", tagged(item)]
            raise TypeError(f"a sample holds a {kind.__name__}")
        arrays.append(array)
        return ["tensor" if kind is paddle.Tensor else "array" if kind is np.ndarray else "number", len(arrays)]

    description = json.dumps(encode(samples)).encode()
    return [np.frombuffer(description, np.uint8), *arrays]


def unpacked(arrays: Sequence[np.ndarray]) -> list[Any]:
    def decode(item: Any) -> Any:
        kind, content = item
        if kind in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[kind](map(decode, content))
        if kind == "plain":
            return content
        if kind == "tagged":
            return untagged(content)
        array = arrays[content]
        return paddle.to_tensor(array) if kind == "tensor" else array[()] if kind == "number" else array

    return decode(json.loads(arrays[0].tobytes()))


def gathered(group: Group, own: Sequence[np.ndarray]) -> list[Any]:
    """The samples that every member has packed, in order."""
    return [sample for arrays in group.gather_arrays(own, "the gather of samples") for sample in unpacked(arrays)]


def gathered_columns(group: Group, own: Sequence[np.ndarray], what: str) -> list[list[np.ndarray]]:
    """Every member's arrays of a batch, the ragged ones too."""
    sent = packed([list(array) if array.dtype.hasobject else array for array in own])
    return [
        [np.fromiter(item, object, len(item)) if isinstance(item, list) else item for item in unpacked(arrays)]
        for arrays in group.gather_arrays(sent, what)
    ]
