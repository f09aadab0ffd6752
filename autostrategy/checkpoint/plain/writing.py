"""Writing weights one tensor at a time, as one file or as a folder of safetensors shards with an index."""

import json
import math
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from autostrategy.checkpoint import manifest, shards
from autostrategy.checkpoint.plain import reading
from autostrategy.checkpoint.plain.key_map import Rename, Transpose, key_map
from autostrategy.checkpoint.plain.stored import converted
from autostrategy.errors import CheckpointError
from autostrategy.utils.sizes import read_bytes

_INDEX = f"model.safetensors{reading.INDEX}"
_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Arguments of `Engine.export`, under their names there."""

    rename: Rename = None
    transpose: Transpose = None
    dtype: str | None = None
    trainable_only: bool = False
    max_shard_size: int | str = "5GB"
    metadata: Mapping[str, str] | None = None


class _Item(NamedTuple):
    key: str  # in the file
    dtype: str
    shape: tuple[int, ...]
    name: str  # of the tensor
    is_transposed: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * shards.storage(self.dtype).itemsize


class Export:
    """Making one checks the options, and touches no file."""

    def __init__(
        self,
        out: Path,
        keys: Mapping[str, str],
        described: Mapping[str, tuple[str, tuple[int, ...]]],
        is_trained: Callable[[str], bool],
        options: ExportOptions,
    ) -> None:
        """`keys` gives each key's tensor, and `described` each tensor's dtype and shape."""
        self._out, self._metadata = out, _metadata(options.metadata)
        if options.dtype not in (None, *_DTYPES):
            raise CheckpointError(f"dtype is {options.dtype!r}; choose one of {', '.join(_DTYPES)}")
        self.items: list[_Item] = []
        shapes = {key: described[name][1] for key, name in keys.items()}
        for key, (new, is_transposed) in key_map(shapes, options.rename, options.transpose).items():
            dtype, shape = described[name := keys[key]]
            if options.trainable_only and not is_trained(name):
                continue
            if dtype not in shards.CODES and out.suffix != ".pdparams":
                raise CheckpointError(f"{key} is {dtype}, which safetensors lacks; export to a .pdparams file")
            dtype = options.dtype if options.dtype and dtype in _DTYPES else dtype
            self.items.append(_Item(new, dtype, shape[::-1] if is_transposed else shape, name, is_transposed))
        if not self.items:
            raise CheckpointError(f"there is no weight to write to {out}; check rename and trainable_only")
        try:
            limit = read_bytes(options.max_shard_size)
        except ValueError as error:
            raise CheckpointError(f"max_shard_size: {error}") from None
        self._is_folder = out.suffix not in reading.SUFFIXES
        files = _divided(self.items, limit, out) if self._is_folder else {out: self.items}
        # Wide types go first, which keeps every tensor aligned for readers that map the file.
        self._files = {path: items if out.suffix == ".pdparams" else _by_width(items) for path, items in files.items()}

    @property
    def names(self) -> list[str]:
        """The tensors, in the order in which `write` asks for them."""
        return [item.name for items in self._files.values() for item in items]

    def replaced(self) -> set[Path]:
        """The files that it would write over or delete."""
        if not self._is_folder:
            return {self._out}
        if re.fullmatch(r"\.[a-z]+", self._out.suffix) and not self._out.is_dir():
            raise CheckpointError(
                f"{self._out}: the name must end in {' or '.join(reading.SUFFIXES)}, or be that of a folder for shards"
            )
        if (single := self._out / "model.safetensors").exists():
            raise CheckpointError(
                f"{single} would be read in place of the shards; delete it, export to it by name, or choose another "
                "folder"
            )
        with suppress(CheckpointError, OSError):
            earlier = filter(reading.NUMBERED.search, reading.weight_map(self._out / _INDEX).values())
            return {*self._files, *(self._out / name for name in earlier)}
        return set(self._files)

    def write(self, arrays: Iterator[np.ndarray]) -> None:
        """An earlier export stays whole until all new files are."""
        stale = self.replaced() - self._files.keys()
        next(iter(self._files)).parent.mkdir(parents=True, exist_ok=True)
        shards.allow_open_files(len(self._files))
        with ExitStack() as stack:
            if self._is_folder:  # entered first, so it is put in place last
                self._write_index(stack.enter_context(manifest.replacing(self._out / _INDEX)))
            for path, items in self._files.items():
                self._write_file(stack.enter_context(manifest.replacing(path)), items, arrays)
            if self._is_folder:  # the old index must never list a mix of old and new shards
                (self._out / _INDEX).unlink(missing_ok=True)
        for path in stale:
            path.unlink(missing_ok=True)

    def _write_index(self, file: IO[bytes]) -> None:
        places = {item.key: path.name for path, items in self._files.items() for item in items}
        index = {"metadata": {"total_size": sum(item.nbytes for item in self.items)}, "weight_map": places}
        file.write(json.dumps(index, indent=2).encode() + b"\n")
        file.flush()

    def _write_file(self, file: IO[bytes], items: Sequence[_Item], arrays: Iterator[np.ndarray]) -> None:
        def shaped(item: _Item) -> np.ndarray:
            array = converted(next(arrays), item.dtype)
            return array.T.copy() if item.is_transposed else array

        if self._out.suffix == ".pdparams":
            pickle.dump({item.key: shaped(item) for item in items}, file, protocol=4)
        else:
            file.write(shards.header((item[:3] for item in items), self._metadata))
            for item in items:
                file.write(shards.raw(shaped(item)))
        file.flush()  # so that a full disk shows before anything is replaced


def _metadata(given: Mapping[str, str] | None) -> dict[str, str]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise CheckpointError(f"metadata is {given!r}; pass a dict from strings to strings")
    return {"format": "np", **given}


def _by_width(items: Sequence[_Item]) -> list[_Item]:
    return sorted(items, key=lambda item: -shards.storage(item.dtype).itemsize)


def _divided(items: Sequence[_Item], limit: int, folder: Path) -> dict[Path, list[_Item]]:
    groups: list[list[_Item]] = []
    room = -1
    for item in items:
        if item.nbytes > room:
            groups.append([])
            room = limit
        groups[-1].append(item)
        room -= item.nbytes
    return {folder / f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
