"""What a `paddle.io.DataLoader` would do, under our control.

Its own iterator reads ahead in a thread that draws from the global generators, and stops its workers
only when it is read to the end.
"""

import copy
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle.base import core
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

from autostrategy import limits
from autostrategy.backend import tensors
from autostrategy.backend.data.generators import Generators
from autostrategy.backend.state import snapshots
from autostrategy.errors import ModelError
from autostrategy.launch import termination

Result = tuple[list[np.ndarray], dict[str, Any]]  # arrays, and JSON values

_PATIENCE = 2.0  # seconds for a worker to finish its batch, before it is killed
_STATELESS = (paddle.io.SequenceSampler, paddle.io.WeightedRandomSampler, paddle.io.SubsetRandomSampler)


def is_plain(loader: Any) -> bool:
    """Whether it reads as Paddle's own class does."""
    return type(loader).__iter__ is paddle.io.DataLoader.__iter__


def collate_of(loader: Any) -> Callable[[list[Any]], Any]:
    if loader.auto_collate_batch:
        return loader.collate_fn or default_collate_fn
    return lambda samples: (loader.collate_fn or default_convert_fn)(samples[0])


def stacks(loader: Any) -> bool:
    """Whether each row of a batch comes from one sample alone."""
    return collate_of(loader) is default_collate_fn


def with_tensors(fields: Any, wanted: Callable[[np.ndarray], bool]) -> Any:
    """A loader hands its arrays over as tensors, and those of uint16 as bfloat16."""
    if isinstance(fields, Mapping):
        return {key: with_tensors(field, wanted) for key, field in fields.items()}
    if isinstance(fields, list | tuple):
        return [with_tensors(field, wanted) for field in fields]
    return paddle.to_tensor(fields) if isinstance(fields, np.ndarray) and wanted(fields) else fields


def has_hidden_state(sampler: Any) -> bool:
    """Whether its order may depend on more than generators and an `epoch`."""
    if type(sampler) is paddle.io.BatchSampler:
        return has_hidden_state(sampler.sampler)
    if type(sampler) is paddle.io.RandomSampler:
        return sampler.generator is not None
    return type(sampler) not in (*_STATELESS, paddle.io.DistributedBatchSampler, list)


def _stop(iterator: Any) -> None:
    if not hasattr(iterator, "_workers"):
        return iterator._try_shutdown_all()
    core._erase_process_pids(id(iterator))  # or Paddle would report the end of a killed worker
    iterator._try_shutdown_all(_PATIENCE / len(iterator._workers))
    for worker in iterator._workers:
        worker.kill()
        worker.join()


def items_of(loader: Any) -> Generator[Any, None, None]:
    """For a subclass with an `__iter__` of its own, whose inner iterators show only by their threads."""
    before = set(threading.enumerate())
    try:
        yield from loader
    finally:
        for thread in set(threading.enumerate()) - before:
            iterator = getattr(getattr(thread, "_target", None), "__self__", None)
            if getattr(iterator, "_dataset", None) is loader.dataset:
                _stop(iterator)
        if loader._iterator is not None and loader._iterator._shutdown:
            loader._iterator = None


_carried: "WeakKeyDictionary[Any, dict[str, Any] | None]" = WeakKeyDictionary()


class Workers:
    """A loader's worker processes, seeded as Paddle seeds them.

    They last for one pass. Where the loader asks for persistent ones, their generators and their turn are
    carried over to the next, which gives the same batches and can be saved.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self.count = loader, int(loader.num_workers)
        limits.WORKERS.check(self.count, "num_workers", error=ModelError)
        self.persist = bool(loader._persistent_workers)
        self._seeding: dict[str, Any] = {}  # the global generators, just before the workers' seed is drawn
        self._states: dict[str, Any] = {}  # by worker
        self.turn = 0  # the worker of the next batch

    def state(self) -> dict[str, Any] | None:
        return _carried.get(self._loader)

    def restore(self, state: dict[str, Any] | None) -> None:
        _carried[self._loader] = state if self.persist else None

    def begin_pass(self) -> None:
        if carried := self.state():
            self._seeding, self._states, self.turn = carried["seeding"], carried["states"], carried["turn"] % self.count
        else:
            self._seeding, self._states, self.turn = snapshots.generators(), {}, 0
            np.random.randint(0, sys.maxsize)

    def advance(self, report: Mapping[str, Any]) -> None:
        """Count a batch as used. `report` is that of the worker that read it, on whichever rank."""
        self.turn = (self.turn + 1) % self.count
        if self.persist:
            self._states = self._states | report.get("generators", {})
            self.restore({"seeding": self._seeding, "states": self._states, "turn": self.turn})

    @contextmanager
    def running(self, work: Callable[[Any], Result], tasks: Iterable[Any] | None = None) -> Iterator[Iterator[Result]]:
        """The results of `work` on each task in turn, or without `tasks` on each list of a stream's samples."""
        own, now = copy.copy(self._loader), snapshots.generators()
        worker = _Worker(self._loader, work, self._states if self.persist else None)
        own._persistent_workers, own._iterator, own.worker_init_fn = False, None, worker.start
        own.places, own.pin_memory, own.use_buffer_reader = [paddle.CPUPlace()], False, False
        skipped = 0 if tasks is None else self.turn

        def sampler() -> Iterator[list[Any]]:
            snapshots.set_generators(now)  # Paddle has drawn its seed, and the user's sampler is yet to draw
            if tasks is None:
                yield from self._loader.batch_sampler or iter(lambda: [None], None)
            else:
                yield from [[None]] * skipped
                yield from ([task] for task in tasks)

        own.batch_sampler, own.auto_collate_batch = sampler(), True
        own.collate_fn = worker.run
        if tasks is not None:
            own.dataset, own.collate_fn = _Echo(), lambda items: worker.run(items[0])
        snapshots.set_generators(self._seeding)
        iterator = iter(own)
        try:
            results = (_unpacked(fields) for fields in iterator)
            for _ in range(skipped):
                next(results)
            yield results
        finally:
            _stop(iterator)


class _Echo(paddle.io.Dataset):
    def __getitem__(self, task: Any) -> Any:
        return task


def _unpacked(fields: list[Any]) -> Result:
    report, *arrays = map(tensors.to_numpy, fields)
    return arrays, json.loads(report.tobytes())


class _Worker:
    """What runs in a worker process."""

    def __init__(self, loader: Any, work: Callable[[Any], Result], states: Mapping[str, Any] | None) -> None:
        self._loader, self._work, self._states, self._parent = loader, work, states, os.getpid()

    def start(self, number: int) -> None:
        termination.leave_to_parent()
        threading.Thread(target=self._end_with_parent, daemon=True).start()
        loader, self._name = self._loader, str(number)
        vars(paddle.io.get_worker_info())["dataset"] = loader.dataset
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(number)
        self._generators = Generators(loader.dataset, loader.collate_fn)
        if self._states and self._name in self._states:
            self._generators.restore_with_global(self._states[self._name])
        self._first = self._generators.with_global()

    def _end_with_parent(self) -> None:
        """Paddle's own watch never runs while the worker waits for a task."""
        while os.getppid() == self._parent:
            time.sleep(0.2)
        core._cleanup_mmap_fds()
        os._exit(1)

    def run(self, task: Any) -> list[np.ndarray]:
        arrays, report = ([], {}) if task is None else self._work(task)
        state = self._generators.with_global()
        report["drew"] = state != self._first
        if self._states is not None and report["drew"]:
            report["generators"] = {self._name: state}
        return [np.frombuffer(json.dumps(report).encode(), np.uint8), *arrays]
