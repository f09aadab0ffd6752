"""Datasets of which each data-parallel rank reads its own part."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.capture.specs import Doubt, Kind
from autostrategy.compiler.micro_batches import MicroBatch, even
from autostrategy.engine import script
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import samples
from autostrategy.engine.data.batches import Batches, check_counts, eagerly
from autostrategy.engine.data.reader_group import ReaderGroup
from autostrategy.engine.data.source import Bind, source_of
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError, StrategyError


class _NoShare(Batch):
    """Stands in on a rank whose data has run out before the others'. It weighs nothing."""

    @property
    def samples(self) -> int:
        return 0

    @property
    def labels(self) -> list[np.ndarray]:
        return [array[:0] if array.ndim else array for array in super().labels]

    def rows(self, first: int, micro_batch: MicroBatch) -> list[np.ndarray]:
        return Batch(self.names, self.arrays, self.specs).rows(first, micro_batch)


class Shares:
    """Keeps the ranks in step until the last has run out of data."""

    def __init__(self, session: Session, batch_size: int | None) -> None:
        self._group, self._is_split = session.axes.group("dp"), session.strategy.split_data
        self._session, self._shards = session, _shards(session)
        check_counts(batch_size=batch_size)
        if batch_size is not None and batch_size < self._shards:
            raise ModelError(
                f"batch_size is {batch_size}, but {self._shards} ranks each bring a share of it; give the samples "
                "of one update over all ranks"
            )
        self._readers = self._group.size // self._shards  # of each shard
        self.size = batch_size and even(batch_size, self._shards)[self._group.rank // self._readers]

    def team(self, may_keep_rows: bool) -> ReaderGroup | None:
        """The ranks, if there are several and all have the same dataset. A command wants the first batch whole."""
        is_shared = self._shards == 1 and self._session.axes.world.size > 1 and not script.is_watched()
        return ReaderGroup(self._session, may_keep_rows) if is_shared else None

    def steps(self, own: int | None) -> int | None:
        counts = self._group.exchange(own, "the lengths of the ranks' data") if self._shards > 1 else [own]
        return None if None in counts else max(filter(None, counts))

    def joined(self, own: Iterator[Batch], example: Callable[[], Batch | None]) -> Iterator[Batch]:
        return own if self._shards == 1 else eagerly(self._joined(own, example))

    def _joined(self, own: Iterator[Batch], example: Callable[[], Batch | None]) -> Iterator[Batch]:
        last = None
        while True:
            batch = next(own, None)
            if not any(self._group.exchange(batch is not None, "the check for more data")):
                return
            last = batch or last or example()
            if last is None:
                raise ModelError("this rank's part of the dataset is empty; give every part at least one sample")
            if self._is_split:
                yield self._gathered(batch, last)
            else:
                yield batch or _NoShare(last.names, last.arrays, last.specs)

    def _gathered(self, batch: Batch | None, like: Batch) -> Batch:
        own = batch.arrays if batch and self._group.rank % self._readers == 0 else ()
        if any(self._group.exchange(any(s.doubt > Doubt.COINCIDENCE for s in like.specs), "the shards' layouts")):
            raise ModelError(
                "the shards' batches cannot be joined, as not every array has a row for each sample; turn "
                "dataset.enable off, or set split_data: false"
            )
        shards = filter(None, samples.gathered_columns(self._group, own, "the gather of the dataset's shards"))
        arrays = []
        for name, spec, parts in zip(like.names, like.specs, zip(*shards)):
            if spec.kind is Kind.ENCODED:
                width = max(part.shape[1] for part in parts)
                parts = tuple(np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts)
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                raise ModelError(f"the shards' samples of {name} have the shapes {sorted(shapes)}; pad them alike")
            arrays.append(np.concatenate(parts) if spec.has_rows else parts[0])
        return like.holding(arrays)


def _shards(session: Session) -> int:
    """How many different parts the ranks read."""
    strategy, dp = session.strategy, session.axes.mesh.dp
    count, field = strategy.dataset.num_shards if strategy.dataset.enable else 1, strategy.where("dataset.num_shards")
    if count > 1 and (dp % count or (count != dp and not strategy.split_data)):
        need = "a multiple of" if strategy.split_data else "as split_data is false, exactly"
        raise StrategyError(
            f"{field}: {count} shards need {need} {count} data-parallel ranks, but there are {dp}; change either"
        )
    return count if strategy.split_data else dp


class SharedBatches(Batches):
    """`batch_size` counts the samples of all ranks."""

    def __init__(
        self,
        session: Session,
        dataset: Any,
        bind: Bind,
        batch_size: int | None,
        collate_fn: Callable[..., Any] | None,
        steps: int | None,
    ) -> None:
        check_counts(batch_size=batch_size)
        self._shares = Shares(session, None if isinstance(dataset, paddle.io.DataLoader) else batch_size)
        source = source_of(dataset, bind, self._shares.size, collate_fn)
        if source.workers and source.workers.persist:
            session.note("a DataLoader's persistent workers start anew for each pass, and draw on from where they were")
        super().__init__(source, steps, self._shares.team(may_keep_rows=True), session.note)

    def measure(self) -> None:
        super().measure()
        self.steps = self._shares.steps(self.steps)

    @contextmanager
    def opened(self, step: int = 0) -> Iterator[Iterator[Batch]]:
        with super().opened(step) as own:
            yield self._shares.joined(own, self.first)
