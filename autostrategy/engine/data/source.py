"""Whatever the user gave as data, described in one way."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import paddle

from autostrategy import limits
from autostrategy.backend.data import loaders
from autostrategy.backend.data.generators import Generators
from autostrategy.backend.data.loaders import Workers
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import samples
from autostrategy.errors import ModelError

Indices = Sequence[Any]
# From the collated fields, whether they are stacked, and the samples or their outlines.
Bind = Callable[[Any, bool, Sequence[Any]], Batch]


@dataclass(frozen=True)
class InOrder:
    """A batch sampler, which keeps the short last batch."""

    dataset: Any
    size: int

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.size)

    def __iter__(self) -> Iterator[Indices]:
        count = len(self.dataset)
        return (list(range(start, min(start + self.size, count))) for start in range(0, count, self.size))


@dataclass(frozen=True)
class Source:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    bind: Bind
    sampler: Iterable[Indices] | None  # None for a stream
    stacks: bool = False  # each row of a batch comes from one sample alone
    size: int = 1  # of a stream's batches
    drop_last: bool = False
    workers: Workers | None = None
    loader: Any = None  # as the user gave it
    collate_fn: Any = None  # likewise

    def batch(self, chunk: list[Any]) -> Batch:
        return self.bind(self.collate(chunk), self.stacks, chunk)

    def generators(self) -> Generators:
        return Generators(self.dataset, self.sampler, self.loader, self.collate_fn)

    def chunks(self) -> Generator[list[Any], None, None]:
        """A stream's samples, batch by batch."""
        is_loader = self.dataset is self.loader
        with closing(loaders.items_of(self.loader)) if is_loader else nullcontext(iter(self.dataset)) as items:
            while (chunk := list(islice(items, self.size))) and not (self.drop_last and len(chunk) < self.size):
                yield chunk

    def length(self) -> int | None:
        """In batches, if it is known."""
        sized = self.loader if self.sampler is None else self.sampler
        try:
            return len(sized)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # a loader over a stream raises the latter
            return None


def source_of(data: Any, bind: Bind, size: int | None, collate_fn: Callable[..., Any] | None) -> Source:
    """With `size=None`, or a DataLoader, each item is a batch already."""

    def single(chunk: list[Any]) -> Any:
        return collate_fn(chunk[0]) if collate_fn else chunk[0]

    refuse_sharded(data, "the data")
    if isinstance(data, paddle.io.DataLoader):
        limits.WORKERS.check(int(data.num_workers), "num_workers", error=ModelError)
        source = Source(data, single, bind, None, loader=data, collate_fn=collate_fn)
        return _of_loader(source) if loaders.is_plain(data) else source
    collate = single if size is None else collate_fn or samples.collate
    if isinstance(data, paddle.io.IterableDataset):
        return Source(data, collate, bind, None, collate is samples.collate, size=size or 1, collate_fn=collate_fn)
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise ModelError(
            f"the data is a {type(data).__name__}; pass a paddle.io.Dataset, IterableDataset or DataLoader"
        )
    return Source(data, collate, bind, InOrder(data, size or 1), collate is samples.collate, collate_fn=collate_fn)


def _of_loader(source: Source) -> Source:
    loader, collate_fn = source.loader, source.collate_fn
    join = loaders.collate_of(loader)

    def collate(chunk: list[Any]) -> Any:
        fields = loaders.with_tensors(join(chunk), lambda array: bool(collate_fn) or array.dtype == np.uint16)
        return collate_fn(fields) if collate_fn else fields

    workers = Workers(loader) if loader.num_workers else None
    source = replace(source, dataset=loader.dataset, collate=collate, workers=workers)
    if isinstance(loader.dataset, paddle.io.IterableDataset):
        return replace(source, size=loader.batch_size or 1, drop_last=loader.drop_last)
    sampler = loader.batch_sampler if loader.auto_collate_batch else InOrder(loader.dataset, 1)
    return replace(source, sampler=sampler, stacks=loaders.stacks(loader) and not collate_fn)
