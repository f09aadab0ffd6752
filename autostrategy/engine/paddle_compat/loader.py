"""What `Engine.dataloader` returns: the feeds for a loop over `Engine.run`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.data.loaders import Workers
from autostrategy.engine.batch import Batch, as_array
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.data.shares import Shares
from autostrategy.engine.data.source import Indices, Source
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError


@dataclass(frozen=True)
class _Sampler:
    count: int
    size: int
    drop_last: bool
    seed: Callable[[], Sequence[int]] | None  # of the shuffle

    def __len__(self) -> int:
        return self.count // self.size if self.drop_last else -(-self.count // self.size)

    def __iter__(self) -> Iterator[Indices]:
        order = np.arange(self.count)
        if self.seed is not None:
            np.random.default_rng(self.seed()).shuffle(order)
        return (order[step * self.size : (step + 1) * self.size].tolist() for step in range(len(self)))


class Loader:
    """Each iteration is one pass over the dataset. Like Paddle's, it yields a list of one dict of arrays."""

    def __init__(
        self,
        session: Session,
        shares: Shares,
        source: Source,
        steps: int | None,
        names: Callable[[Batch], Sequence[str]],
        shuffle: bool,
        drop_last: bool,
        **options: Any,
    ) -> None:
        """`options` are those of paddle.io.DataLoader's worker processes."""
        self._session, self._shares, self._names, self._given = session, shares, names, Batches(source, steps)
        is_batched = source.loader is not None or shares.size is None
        if (is_batched or source.sampler is None) and (shuffle or options["num_workers"]):
            session.note("shuffle and num_workers have no effect on data that is iterable or comes in batches")
        if not is_batched and source.sampler is None:
            source = replace(source, drop_last=drop_last)
        elif not is_batched and shares.size:
            sampler: Any = _Sampler(len(source.dataset), shares.size, drop_last, self._seed if shuffle else None)
            if not len(sampler):
                raise ModelError("the dataset is smaller than one batch; lower batch_size, or pass drop_last=False")
            loader = paddle.io.DataLoader(source.dataset, batch_sampler=sampler, collate_fn=source.collate, **options)
            source = replace(source, sampler=sampler, workers=Workers(loader) if loader.num_workers else None)
        self._batches = Batches(source, steps, shares.team(may_keep_rows=False), session.note)
        self._steps = shares.steps(self._batches.steps)

    def _seed(self) -> list[int]:
        """Alike on all ranks, and again after a resume."""
        counters = self._session.source.counters
        return [counters.seed % 2**64, counters.updates]

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("the length of an iterable dataset is not known; pass steps_per_epoch")
        return self._steps

    def __call__(self) -> "Iterator[list[Feed]]":
        return iter(self)

    def __iter__(self) -> "Iterator[list[Feed]]":
        with self._batches.opened() as own:
            for batch in self._shares.joined(own, self._given.first):
                yield [Feed(self._names(batch), batch)]


class Feed(dict[str, np.ndarray]):
    """A batch's arrays by name."""

    def __init__(self, names: Sequence[str], batch: Batch) -> None:
        super().__init__(zip(names, batch.arrays))
        self.batch = batch

    def edited(self, arrays: Mapping[str, Any]) -> Batch:
        """The batch's nest around what the user has made of its arrays."""
        if arrays.keys() != self.keys() or len(arrays) != len(self.batch.arrays):
            raise ModelError(f"the feed has {list(arrays)}, but needs {list(self)}; add other keys in the dataset")
        pairs = zip(self, self.batch.arrays)
        return self.batch.holding([old if arrays[n] is old else as_array(arrays[n], n) for n, old in pairs])
