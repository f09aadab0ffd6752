"""Which frozen weights a save can leave out, because a base holds the very same values.

The user may write to a frozen weight at any time, and Paddle does not count such writes. So each save hashes them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from autostrategy.backend import host, tensors
from autostrategy.checkpoint import bases
from autostrategy.checkpoint.bases import BaseFile, BaseReader, Readable, Reference
from autostrategy.checkpoint.collective_io import on_all
from autostrategy.checkpoint.plain.stored import OpenFile
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.checkpoint.shards import Entry, Part, raw
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.errors import CheckpointError
from autostrategy.graph.dtypes import ITEMSIZE

_LEAST_SHARE = 0.25  # of the weights' bytes. For less, a checkpoint that stands alone is worth more than the room.

Digest = tuple[Part, int | None]  # this rank's part of a weight, and its hash


@dataclass
class Ledger:
    """Where a session's weights were last loaded from or saved to. It keeps no file open."""

    references: dict[str, Reference] = field(default_factory=dict)
    digests: dict[str, Digest] = field(default_factory=dict)  # of what those hold
    relied_on: set[BaseFile] = field(default_factory=set)  # by checkpoints that it has loaded or saved

    def follow(self, references: Mapping[str, Reference], digests: Mapping[str, Digest]) -> None:
        for name, reference in references.items():
            self.references[name] = reference
            self.digests.pop(name, None)
            if name in digests:
                self.digests[name] = digests[name]

    def loaded(self, checkpoint: Checkpoint, names: Iterable[str]) -> None:
        self.follow({name: checkpoint.references[name] for name in names if name in checkpoint.references}, {})
        self.relied_on.update(checkpoint.base_files)


_ledgers: "WeakKeyDictionary[Stateful, Ledger]" = WeakKeyDictionary()


def ledger_of(session: Stateful) -> Ledger:
    return _ledgers.setdefault(session, Ledger())


def trained(session: Stateful) -> set[str]:
    """Without an optimizer, the parameters that are not frozen."""
    weights = session.model.weights
    offered = session.optimizer.hyperparams if session.optimizer else weights
    return {name for name in offered if name in weights and weights[name].is_parameter and not weights[name].frozen}


@dataclass
class Reuse:
    """What one save does with the frozen weights. Apart from `digests`, it is the same on all ranks."""

    left_out: dict[str, Reference] = field(default_factory=dict)
    apart: set[str] = field(default_factory=set)  # written to shards of their own, which later saves can use
    digests: dict[str, Digest] = field(default_factory=dict)

    def saved(self, ledger: Ledger, folder: Path, lines: Mapping[str, Any]) -> None:
        """`lines` are those of the shards that are `apart`."""
        files = tuple(BaseFile.at(folder / name, line) for name, line in lines.items())
        ledger.follow({name: Reference(files, name) for name in self.apart}, self.digests)


def choose(session: Stateful, entries: Sequence[Entry], what: str) -> Reuse:
    """Every rank must call it."""
    weights, group, ledger = session.model.weights, session.axes.group("world"), ledger_of(session)
    sizes = {name: math.prod(weight.shape) * ITEMSIZE[weight.dtype] for name, weight in weights.items()}
    least, changing = _LEAST_SHARE * sum(sizes.values()), trained(session)
    frozen = {n: size for n, size in sizes.items() if size and weights[n].is_parameter and n not in changing}
    if session.optimizer is None or not frozen or sum(frozen.values()) < least:
        return Reuse()
    known = {name: ledger.references[name] for name in frozen if name in ledger.references}
    digests: dict[str, Digest] = {}

    def compare() -> dict[str, str | None]:
        """The dtype of each weight that this rank writes, or None where its base will not do."""
        reader, found = BaseReader(), dict[str, str | None]()
        for part, pieces in entries:
            if part.slot == "param" and part.name in frozen:
                digests[part.name] = part, _hashed(pieces())
                is_same = part.name in known and digests[part.name] == _held(session, reader, part)
                found[part.name] = part.dtype if is_same else None
        gone = {file for file in bases.files_of(known.values()) if group.rank == 0 and not file.is_there()}
        return found | {name: None for name, reference in known.items() if not gone.isdisjoint(reference.files)}

    verdicts = on_all(group, what, compare)
    dtypes = {name: dtype for verdict in verdicts for name, dtype in verdict.items()}
    changed = {name for verdict in verdicts for name, dtype in verdict.items() if dtype is None}
    same = [name for name in known if name in dtypes and name not in changed]
    by_folder: Counter[Path] = Counter()
    for name in same:
        by_folder[known[name].files[0].path.parent] += frozen[name]
    used = [name for name in same if by_folder[known[name].files[0].path.parent] >= least]
    _add_checksums(session, used, what)
    left_out = {name: replace(ledger.references[name], dtype=dtypes[name]) for name in used}
    ledger.relied_on.update(bases.files_of(left_out.values()))
    rest = dtypes.keys() - left_out.keys()
    return Reuse(left_out, rest if sum(frozen[name] for name in rest) >= least else set(), digests)


def _hashed(pieces: Iterable[np.ndarray]) -> int:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(raw(piece))
    return digest.intdigest()


def _held(session: Stateful, reader: BaseReader, part: Part) -> Digest:
    """What a load from the weight's base would give this rank. It is read once for each layout."""
    ledger, name = ledger_of(session), part.name
    if name not in ledger.digests or ledger.digests[name][0] != part:
        try:
            stored = reader.tensor(replace(ledger.references[name], dtype=part.dtype))
            values = _elements(stored, part) if stored.shape == tuple(part.shape) else None
        except (CheckpointError, OSError):
            return part, None
        bucket_state = session.placed and session.placed.bucket_state_of(name)
        if values is not None and bucket_state and (kept := bucket_state.specs[bucket_state.exact].dtype) != part.dtype:
            rounded = tensors.cast(tensors.from_numpy(values), kept)  # as amp keeps a frozen weight
            widened = tensors.cast(rounded, part.dtype)
            values = host.elements(widened).copy()
        ledger.digests[name] = part, None if values is None else _hashed([values])
    return ledger.digests[name]


def _elements(stored: Readable, part: Part) -> np.ndarray:
    if not part.shape:
        return stored.read({}).reshape(-1)
    index = {0: np.arange(part.shape[0])}
    if part.axis is not None:
        index[part.axis] = np.concatenate([np.arange(start, stop) for start, stop in part.ranges])
    row = math.prod(len(index[dim]) if dim in index else size for dim, size in enumerate(part.shape) if dim)
    first = part.start // row
    index[0] = index[0][first : -(-part.stop // row)]
    return stored.read(index).reshape(-1)[part.start - first * row : part.stop - first * row]


def _add_checksums(session: Stateful, names: Sequence[str], what: str) -> None:
    """The ranks divide the files between them."""
    group, references = session.axes.group("world"), ledger_of(session).references
    files = [file for file in bases.files_of(references[name] for name in names) if file.sha256 is None]
    if files:
        found = on_all(group, what, lambda: [OpenFile(each.path).sha256() for each in files[group.rank :: group.size]])
        checksums = {file: found[number % group.size][number // group.size] for number, file in enumerate(files)}
        references.update({name: bases.with_checksums(each, checksums) for name, each in references.items()})
