"""A tensor that lies in a file, and is read in parts."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np

from autostrategy.checkpoint.shards import raw, storage
from autostrategy.errors import CheckpointError

Index = Mapping[int, np.ndarray]  # for some dimensions, the positions to take along each
_BLOCK = 1 << 20


def unreadable(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {cause}; download or copy it again")


def taken(array: np.ndarray, index: Index) -> np.ndarray:
    for dim, positions in index.items():
        array = array.take(positions, dim)
    return array


def converted(array: np.ndarray, dtype: str) -> np.ndarray:
    """On both sides, bfloat16 is held as uint16."""
    numbers = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    return numbers.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype, copy=False).view(storage(dtype))


class OpenFile:
    """It can still be read after it has been deleted or replaced. A memory map would count as the rank's memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size, self.modified = self._stamp()

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read_into(self, offset: int, target: np.ndarray) -> None:
        memory = raw(target)
        while len(memory) and (count := os.preadv(self._descriptor, [memory], offset)):
            offset, memory = offset + count, memory[count:]
        if len(memory) or self._stamp() != (self.size, self.modified):
            raise CheckpointError(f"{self.path} was changed after it was opened; load it again")

    def read(self, offset: int, length: int) -> np.ndarray:
        self.read_into(offset, data := np.empty(length, np.uint8))
        return data

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for offset in range(0, self.size, _BLOCK):
            digest.update(self.read(offset, min(_BLOCK, self.size - offset)).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Stored:
    file: OpenFile
    offset: int
    dtype: str
    shape: tuple[int, ...]
    is_reversed: bool = False  # the file has its dimensions in the opposite order
    text_bytes: int = 0  # of its bytes as UTF-8 text, which is how old pickles hold them

    def transposed(self) -> "Stored":
        return replace(self, shape=self.shape[::-1], is_reversed=not self.is_reversed)

    def read(self, index: Index) -> np.ndarray:
        if self.is_reversed:
            return self.transposed().read({len(self.shape) - 1 - dim: each for dim, each in index.items()}).T
        if self.text_bytes:
            return taken(self._decoded(), index)
        shape = [len(index[dim]) if dim in index else size for dim, size in enumerate(self.shape)]
        result = np.empty(shape, storage(self.dtype))
        if not index:
            self.file.read_into(self.offset, result)
        elif result.size:
            self._read_rows(index, result)
        return result

    def _read_rows(self, index: Index, result: np.ndarray) -> None:
        rows = index[0] if 0 in index else np.arange(self.shape[0])
        others = {dim: positions for dim, positions in index.items() if dim}
        row_bytes = math.prod(self.shape[1:]) * result.itemsize
        jumps = np.flatnonzero(np.diff(rows) != 1) + 1
        cuts = sorted({*jumps.tolist(), *range(0, len(rows), max(_BLOCK // row_bytes, 1)), len(rows)})
        for start, stop in pairwise(cuts):
            block = np.empty((stop - start, *self.shape[1:]), result.dtype)
            self.file.read_into(self.offset + int(rows[start]) * row_bytes, block)
            result[start:stop] = taken(block, others)

    def _decoded(self) -> np.ndarray:
        try:
            data = str(self.file.read(self.offset, self.text_bytes).data, "utf-8").encode("latin-1")
            return np.frombuffer(data, storage(self.dtype)).reshape(self.shape)
        except CheckpointError:
            raise
        except ValueError:
            raise unreadable(self.file.path, "an array does not have the bytes of its shape") from None
