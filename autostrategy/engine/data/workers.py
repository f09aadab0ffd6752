"""Reading batches in a DataLoader's worker processes.

Ranks read their own rows where they can. Otherwise they divide the workers: each of one device's workers
runs on one rank, with its own seed and its own batches, which that rank then sends to the others.
"""

import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

from autostrategy.backend.data.loaders import Result, Workers
from autostrategy.engine import rank_checks
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import rows, samples
from autostrategy.engine.data.reader_group import ReaderGroup
from autostrategy.engine.data.readers import Pass
from autostrategy.engine.data.rows import Assignment, OwnRows
from autostrategy.engine.data.source import Indices, Source
from autostrategy.errors import ModelError
from autostrategy.utils.terminal import Lines


class _Task(NamedTuple):
    indices: Indices
    work: Assignment


def _caught(work: Callable[[Any], Result], task: Any) -> Result:
    """Paddle would print a worker's error in a thread, and raise one about a queue."""
    try:
        return work(task)
    except ModelError as error:
        return [], {"error": str(error)}
    except Exception:
        return [], {"error": f"the dataset failed in a DataLoader's worker:\n{traceback.format_exc()}"}


def _collated(source: Source, chunk: list[Any]) -> Result:
    """Binding is left to the training process, which alone may call the model."""
    fields = source.collate(chunk)
    outlines = list({repr(outline): outline for outline in map(samples.outline, chunk)}.values())
    layout = samples.layout(fields) if source.stacks else []
    return samples.packed([fields, outlines], is_exact=False), {"layout": layout}


def _read(source: Source, task: _Task) -> Result:
    read = {place: source.dataset[task.indices[place]] for place in task.work.reads}
    probes = task.work.checksums(read)
    arrays, report = _collated(source, [read[place] for place in task.work.own]) if task.work.own else ([], {})
    return arrays, report | {"probes": probes}


def _batch(source: Source, result: Result) -> Batch:
    arrays, report = result
    if "error" in report:
        raise ModelError(Lines.of(report["error"].split("\n")))
    fields, outlines = samples.unpacked(arrays)
    return source.bind(fields, source.stacks, outlines)


def streamed(source: Source, workers: Workers) -> Pass:
    workers.begin_pass()
    with workers.running(partial(_caught, partial(_collated, source))) as results:
        for result in results:
            workers.advance(result[1])
            yield _batch(source, result)


class WorkerReader:
    """Of a dataset with indices."""

    def __init__(self, source: Source, workers: Workers, team: ReaderGroup | None) -> None:
        self._source, self._workers, self._team = source, workers, team
        self._work = partial(_caught, partial(_read, source))
        self._by_rows = source.stacks and team is not None and team.may_keep_rows

    def batches(self, order: Iterator[Indices]) -> Pass:
        self._workers.begin_pass()
        team = self._team
        if team is not None and self._by_rows and team.has_shares:
            # Nothing has drawn a number before, so new workers are where one device's would be.
            order = chain((yield from self._own_rows(team, order)), order)
            if self._by_rows:
                return
        yield from self._own_workers(order)

    def _own_rows(self, team: ReaderGroup, order: Iterator[Indices]) -> Generator[Batch, None, list[Indices]]:
        """Returns the batches that were begun, if it meets one that cannot be divided so."""
        begun: deque[_Task] = deque()

        def tasks() -> Iterator[_Task]:
            probe = True
            for indices in map(list, order):
                work, every = team.assignment(len(indices), probe), range(len(indices))
                probe = probe and work is None
                begun.append(_Task(indices, work or Assignment(every, every)))
                yield begun[-1]

        with self._workers.running(self._work, tasks()) as results:
            for arrays, report in results:
                indices, work = begun[0]
                reports = team.exchange(report | {"order": samples.checksum(indices), "generators": None})
                is_irregular = rows.differ(reports, "order") or rows.differ(reports, "layout")
                if is_irregular or rows.failed_probes(reports) or any(each["drew"] for each in reports):
                    self._by_rows = False
                    break
                begun.popleft()
                self._workers.advance(report)
                batch = _batch(self._source, (arrays, report))
                yield batch if len(work.own) == len(indices) else OwnRows.out_of(batch, len(indices))
        return [task.indices for task in begun]

    def _own_workers(self, order: Iterator[Indices]) -> Pass:
        team, workers = self._team, self._workers
        rank, ranks = (team.everyone.rank, team.everyone.size) if team else (0, 1)
        begun: deque[tuple[Indices, int]] = deque()

        def tasks(first: int) -> Iterator[_Task]:
            for turn, indices in zip(count(first), map(list, order)):
                owner, every = turn % workers.count % ranks, range(len(indices))
                begun.append((indices, owner))
                # Every rank reads the first sample, which shows whether they have the same data.
                probes = [0] if team and turn == first else []
                own = every if owner == rank else range(0)
                yield _Task(indices, Assignment(own or probes, own, probes))

        with workers.running(self._work, tasks(workers.turn)) as results:
            for result in results:
                indices, owner = begun.popleft()
                arrays, report = _received(team, indices, owner, result) if team else result
                workers.advance(report)
                yield _batch(self._source, (arrays, report))


def _received(team: ReaderGroup, indices: Indices, owner: int, result: Result) -> Result:
    arrays, report = result
    reports = team.exchange(report | {"order": samples.checksum(indices)})
    for each in reports:
        if "error" in each:
            raise ModelError(Lines.of(each["error"].split("\n")))
    for key, what in (("order", "order of samples"), ("probes", "first sample")):
        if other := next((rank for rank, each in enumerate(reports) if each[key] != reports[0][key]), 0):
            raise rank_checks.different_batches(f"rank {other} has another {what} than rank 0")
    return team.arrays_from(owner, arrays), reports[owner]
