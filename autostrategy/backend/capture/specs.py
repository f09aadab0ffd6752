"""What tracing needs to know of a batch: its leaves, and where each lies in the call of the model."""

import math
from collections.abc import Hashable, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple

from autostrategy.graph.dtypes import ITEMSIZE


class Kind(Enum):
    ARRAY = "array"
    RAGGED = "ragged"  # an array for each sample, each fed by itself
    ENCODED = "encoded"  # other values, fed as bytes so that they can change without a new plan
    CONSTANT = "constant"  # not fed: the graph is traced for its value


class Doubt(IntEnum):
    """Why the shapes alone do not say how to divide a batch."""

    NONE = 0
    COINCIDENCE = 1  # the array may be as long as the batch by chance
    LENGTH = 2  # it is not as long as the batch, but may hold the samples in another way
    OPAQUE = 3  # no trace can tell


class Step(NamedTuple):
    """From a container to one of its items."""

    container: type
    key: Hashable  # None for every item of a list that has one per sample


ARGS, KWARGS, LABELS = Step(dict, "args"), Step(dict, "kwargs"), Step(dict, "labels")


class Spec(NamedTuple):
    """One leaf of a batch. Without a `path` it is the next argument of the model, or of the loss."""

    shape: tuple[int, ...]  # with -1 for a size that is open
    dtype: str  # for a constant, the name of its class
    is_label: bool = False
    has_rows: bool = True  # its first dimension counts samples
    path: tuple[Step, ...] = ()
    kind: Kind = Kind.ARRAY
    value: Any = None  # of a constant
    doubt: Doubt = Doubt.NONE

    @property
    def nbytes(self) -> int:
        return abs(math.prod(self.shape)) * ITEMSIZE.get(self.dtype, 0)


def feed_order(specs: Sequence[Spec]) -> list[tuple[int, int | None]]:
    """For each feed, the number of its spec and, if that is ragged, of its sample.

    The ragged ones come last and by sample, so that a feed keeps its number in a graph for more samples.
    """
    whole = [(index, None) for index, spec in enumerate(specs) if spec.kind in (Kind.ARRAY, Kind.ENCODED)]
    ragged = [index for index, spec in enumerate(specs) if spec.kind is Kind.RAGGED]
    samples = range(specs[ragged[0]].shape[0] if ragged else 0)
    return [*whole, *((index, sample) for sample in samples for index in ragged)]


def feed_types(specs: Sequence[Spec]) -> list[tuple[tuple[int, ...], str]]:
    """The shape and the type of each array that a graph for `specs` is fed, in the order of the feeds' numbers."""
    return [(specs[index].shape[sample is not None :], specs[index].dtype) for index, sample in feed_order(specs)]
