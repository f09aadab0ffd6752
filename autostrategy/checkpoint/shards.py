"""One rank's file. It is written as a stream, since the safetensors library wants every tensor in memory."""

import hashlib
import json
import math
import os
import resource
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from autostrategy.checkpoint.manifest import Order, damaged

CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
_BLOCK = 1 << 22


def storage(dtype: str) -> np.dtype:
    """NumPy has no bfloat16; like Paddle, we keep its bits as uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


@dataclass(frozen=True)
class Part:
    """Elements `start` to `stop`, in row-major order, of a whole tensor or of its `ranges` along `axis` joined."""

    name: str
    slot: str
    dtype: str
    shape: Sequence[int]  # of the whole tensor
    start: int
    stop: int
    axis: int | None = None
    ranges: Sequence[Sequence[int]] = ()

    @classmethod
    def whole(cls, name: str, slot: str, dtype: str, shape: Sequence[int]) -> "Part":
        return cls(name, slot, dtype, tuple(shape), 0, math.prod(shape))

    @property
    def key(self) -> str:
        return f"{self.name}:{self.slot}"


# A part, and what gives its elements in pieces.
Entry = tuple[Part, Callable[[], Iterable[np.ndarray]]]


def header(tensors: Iterable[tuple[str, str, Sequence[int]]], metadata: Mapping[str, str]) -> bytes:
    """The start of a safetensors file whose tensors, given as key, dtype and shape, follow in this order."""
    table: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for key, dtype, shape in tensors:
        end = offset + math.prod(shape) * storage(dtype).itemsize
        if dtype not in CODES:  # complex numbers, as pairs
            dtype, shape = np.finfo(dtype).dtype.name, [*shape, 2]
        table[key] = {"dtype": CODES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, entries: Sequence[Entry], order: Order) -> dict[str, Any]:
    """Returns the file's line in the manifest. `order` tells the save's age should its manifest be damaged."""
    parts = [part for part, _ in entries]
    metadata = {"parts": json.dumps([vars(part) for part in parts], separators=(",", ":")), "order": json.dumps(order)}

    def blocks() -> Iterator[bytes | memoryview]:
        yield header(((part.key, part.dtype, [part.stop - part.start]) for part in parts), metadata)
        for _, pieces in entries:
            yield from map(raw, pieces())

    digest = hashlib.sha256()
    with path.open("xb") as file:
        for block in blocks():
            digest.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def read_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """The table, and where the data starts."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise ValueError("the header is longer than the file")
    return json.loads(file.read(length)), 8 + length


def order_of(path: Path) -> Order | None:
    try:
        with path.open("rb") as file:
            serial, updates = json.loads(read_header(file)[0]["__metadata__"]["order"])
        return int(serial), int(updates)
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Shard:
    """It stays open, so it can still be read after a later save has replaced it."""

    def __init__(self, path: Path, listed: Mapping[str, Any]) -> None:
        self.path, self._listed = path, listed
        try:
            self._file = path.open("rb")
        except OSError as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else f"it cannot be read ({error.strerror})"
            raise damaged(path, cause) from None
        if (size := os.fstat(self._file.fileno()).st_size) != listed["bytes"]:
            raise damaged(path, f"it has {size} bytes, but {listed['bytes']} were written")
        try:
            table, start = read_header(self._file)
            self.parts = [Part(**part) for part in json.loads(table["__metadata__"]["parts"])]
            self._offsets = {part.key: start + table[part.key]["data_offsets"][0] for part in self.parts}
        except (ValueError, KeyError, TypeError):
            raise damaged(path, "its header cannot be read") from None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def verify(self) -> None:
        digest = hashlib.sha256()
        self._file.seek(0)
        while block := self._file.read(_BLOCK):
            digest.update(block)
        if digest.hexdigest() != self._listed["sha256"]:
            raise damaged(self.path, "its checksum is wrong, so it was changed or belongs to another checkpoint")

    def read_into(self, part: Part, flat: np.ndarray) -> None:
        """Fill the part's run of `flat`."""
        target = raw(flat[part.start : part.stop])
        self._file.seek(self._offsets[part.key])
        if self._file.readinto(target) != len(target):
            raise damaged(self.path, "it was cut short after it was opened")


def joined(parts: Sequence[tuple[Shard, Part]]) -> np.ndarray:
    """The whole tensor that they make up."""
    dtype, shape = parts[0][1].dtype, parts[0][1].shape
    whole = np.empty(shape, storage(dtype))
    regions = defaultdict(list)
    for shard, part in parts:
        regions[part.axis, tuple(map(tuple, part.ranges))].append((shard, part))
    for (axis, ranges), within in regions.items():
        region = whole
        if axis is not None:
            taken = np.concatenate([np.arange(start, stop) for start, stop in ranges])
            region = np.empty((*shape[:axis], len(taken), *shape[axis + 1 :]), whole.dtype)
        for shard, part in within:
            shard.read_into(part, region.reshape(-1))
        if axis is not None:
            whole.swapaxes(0, axis)[taken] = region.swapaxes(0, axis)
    return whole


def allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4 * count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + 4 * count if hard < 0 else hard, hard))
