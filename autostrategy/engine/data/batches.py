"""Passes over a dataset, as global batches."""

import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from autostrategy import limits
from autostrategy.backend import modes
from autostrategy.backend.data import loaders
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import readers, workers
from autostrategy.engine.data.reader_group import ReaderGroup
from autostrategy.engine.data.readers import Pass, Reader
from autostrategy.engine.data.source import Indices, InOrder, Source
from autostrategy.engine.data.workers import WorkerReader
from autostrategy.errors import ModelError


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ModelError(f"{name} is {count!r}; give a whole number of at least 1")
        (limits.SAMPLES if name == "batch_size" else limits.INTEGER).check(int(count or 0), name, error=ModelError)


def eagerly(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Datasets and their transforms run in eager mode, whichever the process is in."""
    while True:
        with modes.eager():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


class Batches:
    def __init__(
        self,
        source: Source,
        steps: int | None = None,
        team: ReaderGroup | None = None,
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        """A pass ends after `steps`. The ranks of a `team` divide the reading."""
        check_counts(steps=steps)
        self.source, self._most_steps, self._note = source, steps, note
        self.measure()
        self._reader = WorkerReader(source, source.workers, team) if source.workers else Reader(source, team)

    def measure(self) -> None:
        """Find the length of the next pass. A dataset or a sampler may change it between epochs."""
        available = self.source.length()
        if available == 0:
            raise ModelError("the dataset is empty; give it at least one sample")
        self.steps = self._own_steps = min(filter(None, (self._most_steps, available)), default=None)
        self._is_cut_short = self.steps != available

    @contextmanager
    def opened(self, step: int = 0) -> Iterator[Iterator[Batch]]:
        """One pass, from the batch with that number. No worker outlives it."""
        self.measure()
        # Only reading again brings a stream, a sampler and the workers' generators to where they were.
        jump = step if self.source.loader is None and isinstance(self.source.sampler, InOrder) else 0
        with closing(self._pass(jump)) as own:
            batches = eagerly(islice(own, self._own_steps) if self.source.sampler is None else own)
            deque(islice(batches, step - jump), maxlen=0)
            yield batches

    def first(self) -> Batch | None:
        """Read by this rank alone."""
        with Batches(self.source, 1).opened() as batches:
            return next(batches, None)

    def _pass(self, jump: int) -> Pass:
        source = self.source
        if source.sampler is None:
            yield from workers.streamed(source, source.workers) if source.workers else readers.streamed(source)
        else:
            yield from self._reader.batches(islice(self._order(iter(source.sampler)), jump, None))

    def _order(self, sampler: Iterator[Indices]) -> Iterator[Indices]:
        yield from islice(sampler, self._own_steps)
        # Some samplers count their epochs after the last batch.
        if not self._is_cut_short and next(sampler, None) is not None:
            self._note("the sampler has more batches than its __len__ says, and a pass ends there; correct its __len__")

    def skip_passes(self, count: int) -> None:
        """Bring a sampler that has state of its own to where that many passes would leave it."""
        sampler = self.source.sampler
        if sampler is not None and not isinstance(sampler, InOrder) and loaders.has_hidden_state(sampler):
            with modes.eager():
                for _ in range(count):
                    deque(self._order(iter(sampler)), maxlen=0)

    def state(self) -> dict[str, Any]:
        """What the data draws from beside the global generators, as JSON values."""
        return {"own": self.source.generators().state(), "workers": self.source.workers and self.source.workers.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.source.generators().restore(state["own"])
        if self.source.workers:
            self.source.workers.restore(state["workers"])
