"""Whole tensors from the parts that the ranks wrote, and from the checkpoint's base."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autostrategy.checkpoint import manifest
from autostrategy.checkpoint.bases import BaseFile, BaseReader, Readable, Reference, files_of, located, verify
from autostrategy.checkpoint.shards import Part, Shard, allow_open_files, joined


class Checkpoint:
    elsewhere: dict[str, Readable] = {}  # the weights that its own shards lack
    references: dict[str, Reference] = {}  # the files of every weight, for a later save to refer to
    base_files: Sequence[BaseFile] = ()

    def __init__(self, folder: Path, share: int = 0, shares: int = 1, bases: Sequence[Path] = ()) -> None:
        """Checks that all files are there, and the checksums of this reader's share of them.

        `bases` are files and folders in which to look for a base that has moved.
        """
        self.folder, self.manifest = folder, manifest.read(folder)
        listed = self.manifest["shards"]
        if strays := [name for name in listed if not manifest.SHARD.fullmatch(name)]:
            raise manifest.damaged(folder / manifest.NAME, f"{strays[0]!r} is not a shard's name")
        allow_open_files(len(listed))
        shards = {Shard(folder / name, line): BaseFile.at(folder / name, line) for name, line in listed.items()}
        for shard in list(shards)[share::shares]:
            shard.verify()
        self._parts: dict[str, dict[str, list[tuple[Shard, Part]]]] = {}
        for shard in shards:
            for part in shard.parts:
                self._parts.setdefault(part.name, {}).setdefault(part.slot, []).append((shard, part))
        based, reader = located(folder, self.manifest, bases), BaseReader()
        self.base_files = files_of(based.values())
        for file in self.base_files[share::shares]:
            verify(file, folder)
        self.elsewhere = {name: reader.tensor(reference) for name, reference in based.items()}
        self.references = based | {
            name: Reference(tuple(shards[shard] for shard, _ in slots["param"]), name)
            for name, slots in self._parts.items()
            if "param" in slots
        }

    def check_complete(self) -> None:
        """Call it once every shard's checksum has been checked."""
        for name in {*self._parts, *self.manifest["keys"].values()}:
            for slot in {"param", *self.slots(name)} - ({"param"} if name in self.elsewhere else set()):
                parts = [part for _, part in self._parts.get(name, {}).get(slot, ())]
                if not parts or sum(part.stop - part.start for part in parts) != math.prod(parts[0].shape):
                    raise manifest.damaged(self.folder / manifest.NAME, f"its shards do not make up {name}:{slot}")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._parts, *self.elsewhere]))

    def slots(self, name: str) -> list[str]:
        return [*["param"] * (name in self.elsewhere), *self._parts.get(name, ())]

    def describe(self, name: str, slot: str = "param") -> tuple[str, tuple[int, ...]]:
        """The dtype and the whole shape."""
        found = self.elsewhere[name] if slot == "param" and name in self.elsewhere else self._parts[name][slot][0][1]
        return found.dtype, tuple(found.shape)

    def read(self, name: str, slot: str = "param") -> np.ndarray:
        if slot == "param" and name in self.elsewhere:
            return self.elsewhere[name].read({})
        return joined(self._parts[name][slot])
