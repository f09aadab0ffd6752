"""Strings and other plain values of a batch, carried as bytes and decoded only if the model reads them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.capture.breaks import GraphBreak
from autostrategy.errors import ModelError


def tagged(value: Any) -> Any:
    """As JSON values."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [tagged(item) for item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [tagged(item) for item in value]]
    if isinstance(value, bytes | Path):
        return ["bytes", value.hex()] if isinstance(value, bytes) else ["path", str(value)]
    if isinstance(value, np.ndarray | np.generic | paddle.Tensor) and np.asarray(value).dtype.kind in "biufU":
        array = np.asarray(value)
        return ["array", [array.ravel().tolist(), array.dtype.str, array.shape]]
    return ["object", type(value).__name__]


def untagged(item: Any) -> Any:
    if not isinstance(item, list):
        return item
    tag, content = item
    if tag == "object":
        raise ModelError(
            f"the batch holds a {content}, which cannot be handed on; in the dataset or in collate_fn, turn it into "
            "arrays, numbers or strings"
        )
    if tag == "array":
        array = np.array(content[0], content[1]).reshape(content[2])
        return array if array.dtype.kind == "U" else paddle.to_tensor(array)
    if tag in ("bytes", "path"):
        return bytes.fromhex(content) if tag == "bytes" else Path(content)
    return {"dict": dict, "list": list, "tuple": tuple}[tag](map(untagged, content))


def encode(values: Sequence[Any]) -> np.ndarray:
    """A row for each value, padded with zeros."""
    texts = np.array([json.dumps(tagged(value)).encode() for value in values])
    return texts.view(np.uint8).reshape(len(values), -1)


class Encoded:
    """Decoding reads a tensor on the host, which the tracer follows as it does in the user's own code."""

    def __init__(self, tensor: Any, row: int | None) -> None:
        """Without a `row` it stands for the list of all rows."""
        self.tensor, self.row = tensor, row

    def __reduce__(self) -> Any:
        return Encoded, (self.tensor, self.row)

    @cached_property
    def _value(self) -> Any:
        return self.decoded()

    def decoded(self) -> Any:
        if isinstance(self.tensor, paddle.pir.Value):
            raise GraphBreak("it reads a string, a nested list or a changing number of the batch")
        rows = self.tensor.numpy()
        chosen = rows if self.row is None else [rows[self.row]]
        values = [untagged(json.loads(row.tobytes().rstrip(b"\0") or b"null")) for row in chosen]
        return values if self.row is None else values[0]


class LazyDict(dict[Any, Any]):
    """Decodes a value when it is asked for. Every way to a value leads through `__getitem__`."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        return value._value if isinstance(value, Encoded) else value

    def __iter__(self) -> Iterator[Any]:  # with dict's own, `**` and dict() would copy the values as they are stored
        return super().__iter__()

    def _decode(self) -> None:
        for key in self:
            self[key] = self[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self[key] = self[key]
        return super().pop(key, *default)

    def popitem(self) -> Any:
        self._decode()
        return super().popitem()

    def items(self) -> Any:
        self._decode()
        return super().items()

    def values(self) -> Any:
        self._decode()
        return super().values()

    def copy(self) -> "LazyDict":
        return LazyDict(super().items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Handing the dict to an eager region, or copying it, reads no value."""
        return LazyDict, (list(super().items()),)
