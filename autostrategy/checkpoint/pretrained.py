"""Ordinary weights files as a checkpoint that has no training state."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from autostrategy.backend.capture.model import Model
from autostrategy.checkpoint.bases import BaseFile, Readable, Reference
from autostrategy.checkpoint.plain import reading
from autostrategy.checkpoint.plain.key_map import InFile, Rename, Transpose, key_map
from autostrategy.checkpoint.plain.stored import Stored
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.graph.dtypes import ITEMSIZE, is_float

_COMPARED = 1 << 20  # elements at a time


class Pretrained(Checkpoint):
    """It has the tensors that fit the model, and `problems` tells of the others."""

    def __init__(self, path: Path, model: Model, rename: Rename, transpose: Transpose) -> None:
        self.folder, self._parts, self._model = path, {}, model
        self.manifest = {"keys": {}, "counters": {"metadata": {}}, "optimizer": None}
        self.elsewhere, self.references = {}, {}
        stored, keys = reading.tensors_at(path), model.keys
        places = key_map({key: model.weights[name].shape for key, name in keys.items()}, rename, transpose)
        wanted = {place.key for place in places.values()}
        dropped = key_map(dict.fromkeys(model.dropped, ()), rename, None)
        wanted.update(place.key for place in dropped.values())
        present = {keys[key] for key, place in places.items() if place.key in stored}  # one key of a tie is enough
        self.problems: dict[str, list[str]] = {
            "the file lacks": [_named(key, place) for key, place in places.items() if keys[key] not in present],
            "the model has no": [key for key in stored if key not in wanted],
            "": [],
        }
        for key, place in places.items():
            if place.key in stored:
                self._take(key, place, stored[place.key])
        self.fingerprint = zlib.crc32(
            repr([(key, each.dtype, each.shape, each.file.size) for key, each in stored.items()]).encode()
        )

    def _take(self, key: str, place: InFile, stored: Stored) -> None:
        name = self._model.keys[key]
        weight, found = self._model.weights[name], stored.transposed() if place.is_transposed else stored
        if found.shape != weight.shape:
            is_flipped = len(weight.shape) == 2 and found.shape[::-1] == weight.shape
            hint = f" ({'take it out of' if place.is_transposed else 'add it to'} transpose)" if is_flipped else ""
            shapes = f"the shape {list(stored.shape)} in the file and {list(weight.shape)} in the model"
            self.problems[""].append(f"{_named(key, place)} has {shapes}{hint}")
        elif found.dtype not in ITEMSIZE or is_float(found.dtype) != is_float(weight.dtype):
            self.problems[""].append(f"{_named(key, place)} is {found.dtype} in the file but must be {weight.dtype}")
        elif name not in self.elsewhere:
            self.elsewhere[name] = found
            self.references[name] = Reference((BaseFile.of(found.file),), place.key, place.is_transposed)
        elif not _equal(self.elsewhere[name], found):
            first = self.references[name].key
            self.problems[""].append(f"{place.key} and {first} differ in the file, but the model ties them")

    def mismatches(self) -> str:
        """A few of each kind."""
        kinds = ((kind, found, ", " if kind else "; ") for kind, found in self.problems.items() if found)
        return "; ".join(
            f"{kind} {gap.join(found[:3])}".lstrip() + (f"{gap}and {len(found) - 3} more" if len(found) > 3 else "")
            for kind, found, gap in kinds
        )


def _named(key: str, place: InFile) -> str:
    return key if key == place.key else f"{place.key} (the model's {key})"


def _equal(first: Readable, second: Readable) -> bool:
    shape = first.shape
    blocks = np.array_split(np.arange(shape[0]), int(np.prod(shape)) // _COMPARED + 1) if shape else ()
    indices: list[Mapping[int, np.ndarray]] = [{0: rows} for rows in blocks] or [{}]
    return all(first.read(index).tobytes() == second.read(index).tobytes() for index in indices)
