"""What `Engine.dataloader` returns: the feeds for a loop over `Engine.run`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import modes
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.batches import Batches, collate, eagerly, to_batch
from autostrategy.engine.data.shares import Shares
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError


class Loader:
    """Each iteration is one pass over the dataset. Like Paddle's, it yields a list of one dict of arrays."""

    def __init__(
        self,
        session: Session,
        shares: Shares,
        batches: Batches,
        names: Callable[[Batch], Sequence[str]],
        shuffle: bool,
        drop_last: bool,
        **options: Any,
    ) -> None:
        """`options` are those of paddle.io.DataLoader's worker processes."""
        self._session, self._shares, self._batches, self._names = session, shares, batches, names
        self._shuffle, self._drop_last, self._options = shuffle, drop_last and batches.size is not None, options
        if (batches.streams or batches.size is None) and (shuffle or options["num_workers"]):
            session.note("shuffle and num_workers have no effect on data that is iterable or comes in batches")
        self._own_steps = batches.steps
        if self._drop_last and not batches.streams and batches.steps and batches.size:
            self._own_steps = min(batches.steps, len(batches.dataset) // batches.size)
            if not self._own_steps:
                raise ModelError("the dataset is smaller than one batch; lower batch_size, or pass drop_last=False")
        self._steps = shares.steps(self._own_steps)

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("the length of an iterable dataset is not known; pass steps_per_epoch")
        return self._steps

    def __call__(self) -> "Iterator[list[Feed]]":
        return iter(self)

    def __iter__(self) -> "Iterator[list[Feed]]":
        for batch in self._shares.joined(self._own(), lambda: next(iter(self._batches), None)):
            yield [Feed(self._names(batch), batch)]

    def _own(self) -> Iterator[Batch]:
        batches, size = self._batches, self._batches.size
        if batches.streams or size is None:
            return (batch for batch in batches if not self._drop_last or batch.samples == size)
        order = np.arange(len(batches.dataset))
        with modes.eager():
            if self._shuffle:  # alike on all ranks, and again after a resume
                counters = self._session.source.counters
                np.random.default_rng([counters.seed % 2**64, counters.updates]).shuffle(order)
            chunks = [order[start : start + size].tolist() for start in range(0, len(order), size)][: self._own_steps]
            join = batches.collate or collate
            collated: Iterator[Any] = (join([batches.dataset[index] for index in chunk]) for chunk in chunks)
            if self._options["num_workers"]:
                loader = paddle.io.DataLoader(batches.dataset, batch_sampler=chunks, collate_fn=join, **self._options)
                collated = islice(loader, None)
        return eagerly(to_batch(fields, batches.split) for fields in collated)


class Feed(dict[str, np.ndarray]):
    """A batch's arrays by name."""

    def __init__(self, names: Sequence[str], batch: Batch) -> None:
        super().__init__(zip(names, batch.arrays))
        self.batch = batch
