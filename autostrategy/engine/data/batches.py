"""Reading a dataset as global batches, the same on every rank."""

import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import paddle

from autostrategy.backend import modes
from autostrategy.backend.nests import leaves
from autostrategy.engine.batch import Batch, as_array
from autostrategy.errors import ModelError

T = TypeVar("T")


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return [collate([sample[key] for sample in samples]) for key in first]
    if isinstance(first, list | tuple):
        return [collate(field) for field in zip(*samples)]
    arrays = [as_array(sample, "a sample") for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ModelError(f"the samples of a batch have the shapes {sorted(shapes)}; pad them, or pass a collate_fn")
    return np.stack(arrays)


def to_batch(collated: Any, split: int | None) -> Batch:
    """The first `split` fields are inputs and the rest labels; without it, the fields are (inputs, labels)."""
    fields = list(collated.values()) if isinstance(collated, Mapping) else collated
    fields = list(fields) if isinstance(fields, list | tuple) else [fields]
    if split is None and len(fields) > 2:
        raise ModelError(
            f"a sample has {len(fields)} fields; say how many of them are inputs with the sample_split argument, "
            "as in train_sample_split=2"
        )
    split = 1 if split is None else split
    return Batch.of(leaves(fields[:split]), leaves(fields[split:]))


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ModelError(f"{name} is {count!r}; give a whole number of at least 1")


def eagerly(items: Iterator[T]) -> Iterator[T]:
    """Datasets and their transforms run in eager mode, whichever the process is in."""
    while True:
        with modes.eager():
            found = list(islice(items, 1))
        if not found:
            return
        yield found[0]


class Batches:
    """One pass over a dataset, in order, with its short last batch. `batch_size=None`: each item is a batch."""

    def __init__(
        self,
        dataset: Any,
        split: int | None,
        batch_size: int | None,
        collate_fn: Callable[..., Any] | None = None,
        steps: int | None = None,
    ) -> None:
        check_counts(batch_size=batch_size, steps=steps, sample_split=split)
        is_loader = isinstance(dataset, paddle.io.DataLoader)
        self.streams = is_loader or isinstance(dataset, paddle.io.IterableDataset)
        if not self.streams and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise ModelError(
                f"the data is a {type(dataset).__name__}; pass a paddle.io.Dataset, IterableDataset or DataLoader"
            )
        self.dataset, self.split, self.collate = dataset, split, collate_fn
        self.size = None if is_loader else batch_size
        is_sized = not isinstance(dataset.dataset if is_loader else dataset, paddle.io.IterableDataset)
        if is_sized and len(dataset) == 0:
            raise ModelError("the dataset is empty; give it at least one sample")
        available = -(-len(dataset) // (self.size or 1)) if is_sized else None
        self.steps = min(filter(None, (steps, available)), default=None)

    def __iter__(self) -> Iterator[Batch]:
        return self.starting_at(0)

    def starting_at(self, step: int) -> Iterator[Batch]:
        """A stream is read up to there at once, as it has no other way to skip."""
        skipped = step * (self.size or 1)
        if self.streams:
            with modes.eager():
                samples: Iterator[Any] = iter(self.dataset)
                deque(islice(samples, skipped), maxlen=0)
        else:
            samples = (self.dataset[index] for index in range(skipped, len(self.dataset)))
        return eagerly(islice(self._batched(samples), self.steps and max(self.steps - step, 0)))

    def _batched(self, samples: Iterator[Any]) -> Iterator[Batch]:
        while chunk := list(islice(samples, self.size or 1)):
            if self.size is None:
                yield to_batch(self.collate(chunk[0]) if self.collate else chunk[0], self.split)
            else:
                yield to_batch((self.collate or collate)(chunk), self.split)
