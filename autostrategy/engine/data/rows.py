"""Each data-parallel rank reading only its own rows of a batch, and the evidence that this changes nothing.

It changes nothing if a sample depends on its index alone. Every batch is checked for draws from a generator.
The first of each pass is also probed for state of other kinds: two ranks read one sample at different
places in their order, and must get the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autostrategy.compiler.micro_batches import MicroBatch, even
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import samples
from autostrategy.runtime.mesh_groups import MeshGroups

Report = dict[str, Any]


@dataclass(frozen=True)
class OwnRows(Batch):
    """Its specs are the whole batch's, and its arrays hold this rank's rows."""

    is_whole = False

    @classmethod
    def out_of(cls, own: Batch, count: int) -> "OwnRows":
        specs = tuple(spec._replace(shape=(count, *spec.shape[1:])) if spec.has_rows else spec for spec in own.specs)
        return cls(own.names, own.arrays, specs)

    @property
    def feeds(self) -> list[np.ndarray]:
        """This rank's rows, repeated to the whole batch's number."""
        own = self.holding(self.arrays)
        return own.take(np.arange(self.samples) % own.samples).feeds

    def rows(self, first: int, micro_batch: MicroBatch) -> list[np.ndarray]:
        return self.holding(self.arrays).rows(0, micro_batch)


class Assignment(NamedTuple):
    """What one rank does for one batch, by places in the batch."""

    reads: Sequence[int]
    own: range
    probes: Sequence[int] = ()

    def checksums(self, read: Mapping[int, Any]) -> dict[str, str | None]:
        return {str(place): samples.checksum(read[place]) for place in self.probes}


def assignment(axes: MeshGroups, count: int, probe: bool) -> Assignment | None:
    """None for a batch that is too small to divide and to probe."""
    if axes.mesh.dp == 1 or count < max(axes.mesh.dp, 3):
        return None
    shares = even(count, axes.mesh.dp)
    start = sum(shares[: axes.data_rank])
    own = range(start, start + shares[axes.data_rank])
    if not probe:
        return Assignment(own, own)
    # The first rank reads on as one device would, so that what it has read is right whatever the probe finds.
    shared = max(shares[0], 2)
    reads = range(shared + 1) if start == 0 else [0, *own]
    return Assignment(reads, own, [place for place in (0, shared) if place in reads])


def differ(reports: Sequence[Report], key: str) -> bool:
    """None stands for what could not be told."""
    return any(report.get(key) is None or report[key] != reports[0][key] for report in reports)


def failed_probes(reports: Sequence[Report]) -> list[int]:
    found: dict[int, set[str | None]] = {}
    for report in reports:
        for place, checksum in report.get("probes", {}).items():
            found.setdefault(int(place), set()).add(checksum)
    return sorted(place for place, checksums in found.items() if len(checksums) > 1 or None in checksums)
