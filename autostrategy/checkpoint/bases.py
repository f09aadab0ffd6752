"""The files that hold a checkpoint's frozen weights for it: an earlier checkpoint's shards, or weights files."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from autostrategy.checkpoint import manifest
from autostrategy.checkpoint.plain import reading
from autostrategy.checkpoint.plain.stored import Index, OpenFile, Stored, converted, taken
from autostrategy.checkpoint.shards import Part, Shard, allow_open_files, joined
from autostrategy.errors import CheckpointError


class Readable(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, index: Index) -> np.ndarray: ...


@dataclass(frozen=True)
class BaseFile:
    path: Path  # absolute
    size: int
    sha256: str | None  # that of a weights file is worked out when a checkpoint first needs it
    modified: int | None = None  # a shard needs no time, since no save writes to an earlier one's name

    @classmethod
    def at(cls, path: Path, line: Mapping[str, Any]) -> "BaseFile":
        """For a file's line in a manifest."""
        modified = None if manifest.SHARD.fullmatch(path.name) else path.stat().st_mtime_ns
        return cls(_absolute(path), line["bytes"], line["sha256"], modified)

    @classmethod
    def of(cls, file: OpenFile) -> "BaseFile":
        return cls(_absolute(file.path), file.size, None, file.modified)

    @property
    def is_shard(self) -> bool:
        return self.modified is None

    def is_there(self) -> bool:
        try:
            status = self.path.stat()
        except OSError:
            return False
        return status.st_size == self.size and self.modified in (None, status.st_mtime_ns)


def _absolute(path: Path) -> Path:
    """A link to a file is not followed: in a download cache it leads to a name without a suffix."""
    return path.parent.resolve() / path.name


@dataclass(frozen=True)
class Reference:
    """Where a weight's values are."""

    files: tuple[BaseFile, ...]
    key: str  # in a weights file, or the tensor's name in shards
    is_transposed: bool = False
    dtype: str | None = None  # to convert them to


@dataclass(frozen=True)
class _InShards:
    dtype: str
    shape: tuple[int, ...]
    parts: Sequence[tuple[Shard, Part]]

    def read(self, index: Index) -> np.ndarray:
        return taken(joined(self.parts), index)


@dataclass(frozen=True)
class _Converted:
    dtype: str
    shape: tuple[int, ...]
    stored: Readable

    def read(self, index: Index) -> np.ndarray:
        return converted(self.stored.read(index), self.dtype)


class BaseReader:
    """Opens each file once. A file stays open for as long as a tensor of it is kept."""

    def __init__(self) -> None:
        self._weights: dict[BaseFile, dict[str, Stored]] = {}
        self._shards: dict[BaseFile, dict[str, tuple[Shard, Part]]] = {}

    def tensor(self, reference: Reference) -> Readable:
        found = self._in_shards(reference) if reference.files[0].is_shard else self._in_weights(reference)
        if found is None:
            raise CheckpointError(f"{reference.files[0].path} no longer has {reference.key}; put the old file back")
        return _Converted(reference.dtype or found.dtype, found.shape, found)

    def _in_weights(self, reference: Reference) -> Readable | None:
        (file,) = reference.files
        if file not in self._weights:
            self._weights[file] = reading.tensors_in(OpenFile(file.path))
        stored = self._weights[file].get(reference.key)
        return stored.transposed() if stored and reference.is_transposed else stored

    def _in_shards(self, reference: Reference) -> Readable | None:
        for file in (file for file in reference.files if file not in self._shards):
            shard = Shard(file.path, {"bytes": file.size, "sha256": file.sha256})
            self._shards[file] = {part.name: (shard, part) for part in shard.parts if part.slot == "param"}
        parts = [found for file in reference.files if (found := self._shards[file].get(reference.key))]
        return _InShards(parts[0][1].dtype, tuple(parts[0][1].shape), parts) if parts else None


def files_of(references: Iterable[Reference]) -> list[BaseFile]:
    return list(dict.fromkeys(file for reference in references for file in reference.files))


def described(references: Mapping[str, Reference], folder: Path) -> dict[str, Any]:
    """For the manifest in `folder`."""
    numbers = {file: number for number, file in enumerate(files_of(references.values()))}
    files = [
        {
            "path": os.path.relpath(file.path, folder.resolve()),
            "absolute": str(file.path),
            "bytes": file.size,
            "sha256": file.sha256,
        }
        for file in numbers
    ]
    tensors = {
        name: {
            "files": [numbers[file] for file in each.files],
            "key": each.key,
            "transposed": each.is_transposed,
            "dtype": each.dtype,
        }
        for name, each in references.items()
    }
    return {"files": files, "tensors": tensors}


def located(folder: Path, content: manifest.Manifest, places: Sequence[Path]) -> dict[str, Reference]:
    """The references of a manifest. `places` are more files and folders in which to look."""
    files = []
    for line in manifest.base_lines(content):
        if (path := manifest.base_path(folder, line, places)) is None:
            state = "has another size now" if Path(line["absolute"]).exists() else "is missing"
            raise CheckpointError(
                f"{folder} needs the frozen weights in {line['absolute']} ({line['bytes']} bytes, sha256 "
                f"{line['sha256']}), which {state}; put that file back, or give its new place as base"
            )
        files.append(BaseFile.at(path, line))
    allow_open_files(len(files))
    return {
        name: Reference(
            tuple(files[number] for number in line["files"]), line["key"], line["transposed"], line["dtype"]
        )
        for name, line in (content["base"]["tensors"].items() if files else ())
    }


def verify(file: BaseFile, folder: Path) -> None:
    if OpenFile(file.path).sha256() != file.sha256:
        raise CheckpointError(
            f"{folder} needs frozen weights from a file with the sha256 {file.sha256}, but {file.path} has another; "
            "put the original back, or give its place as base"
        )


def with_checksums(reference: Reference, checksums: Mapping[BaseFile, str]) -> Reference:
    return replace(reference, files=tuple(replace(f, sha256=checksums.get(f, f.sha256)) for f in reference.files))


def refuse_to_replace(paths: Iterable[Path], bases: Collection[BaseFile]) -> None:
    needed = {file.path for file in bases if file.is_there()}
    if clash := next((path for path in sorted(paths) if _absolute(path) in needed), None):
        raise CheckpointError(f"{clash} holds the frozen weights of checkpoints that need it; export to another path")
