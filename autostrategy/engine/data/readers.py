"""Reading batches in the training process itself."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

from autostrategy.backend.data.generators import Generators, counters
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import rows, samples
from autostrategy.engine.data.reader_group import ReaderGroup
from autostrategy.engine.data.rows import Assignment, OwnRows
from autostrategy.engine.data.source import Indices, Source
from autostrategy.utils.terminal import show_name

Pass = Generator[Batch, None, None]


def streamed(source: Source) -> Pass:
    with closing(source.chunks()) as chunks:
        yield from map(source.batch, chunks)


class _Samples(dict[int, Any]):
    """Those of one batch by their places, each read when it is first needed."""

    def __init__(self, source: Source, indices: Indices) -> None:
        self.source, self.indices = source, indices

    def __missing__(self, place: int) -> Any:
        self[place] = self.source.dataset[self.indices[place]]
        return self[place]

    def at(self, places: Any) -> list[Any]:
        return [self[place] for place in places]

    def whole(self) -> Batch:
        return self.source.batch(self.at(range(len(self.indices))))


class Reader:
    """Of a dataset with indices. Whatever is irregular makes every rank read the whole batch, as one device does."""

    def __init__(self, source: Source, team: ReaderGroup | None) -> None:
        self._source, self._team = source, team

    def batches(self, order: Iterator[Indices]) -> Pass:
        generators = None  # until the probe
        for indices in order:
            read = _Samples(self._source, list(indices))
            work = self._team.assignment(len(read.indices), probe=generators is None) if self._team else None
            if self._team is None or work is None:
                yield read.whole()
            else:
                generators = generators or self._source.generators()
                yield self._divided(self._team, read, work, generators)

    def _divided(self, team: ReaderGroup, read: _Samples, work: Assignment, generators: Generators) -> Batch:
        before, changed = generators.with_global(), []
        if work.probes:  # most random transforms show with the first sample, when nothing must be undone
            counts = counters(self._source.dataset)
            read.at([0])
            changed = [
                name for name, count in counters(self._source.dataset).items() if counts.get(name, count) != count
            ]
            if any(team.exchange(generators.with_global() != before)):
                return self._giving_up(team, "draws random numbers", read.whole())
        keeps_rows = self._source.stacks and team.may_keep_rows
        report: rows.Report = {"order": samples.checksum(read.indices)}
        with suppress(Exception):  # reading the whole batch raises it again, and on every rank
            read.at(work.reads)
            report["probes"], own = work.checksums(read), read.at(work.own)
            if keeps_rows:
                fields = self._source.collate(own)
                report["layout"], batch = samples.layout(fields), self._source.bind(fields, True, own)
            else:
                packed, report["layout"] = samples.packed(own), "packed"
        reports = team.exchange(report | {"drew": generators.with_global() != before})
        failed = rows.failed_probes(reports)
        if any(each["drew"] for each in reports):
            generators.restore_with_global(before)
            read.clear()
            return self._giving_up(team, "draws random numbers", read.whole())
        if rows.differ(reports, "order") or 0 in failed:  # the comparison of the batches will tell
            self._team = None
            return read.whole()
        if failed:
            return self._giving_up(team, "gives other samples for the same index", team.from_rank(0, read.whole()))
        if rows.differ(reports, "layout"):
            return read.whole()
        if changed:
            team.note(
                f"the dataset changes its {show_name(changed[0])} as it is read, and each rank reads only a part; "
                "if the samples depend on that number, derive it from the index or the epoch instead"
            )
        if keeps_rows:
            return OwnRows.out_of(batch, len(read.indices))
        return self._source.batch(samples.gathered(team.data_parallel, packed))

    def _giving_up(self, team: ReaderGroup, cause: str, batch: Batch) -> Batch:
        self._team = None
        team.note(
            f"the dataset {cause}, so every rank reads all of it to get the batches of one device; to divide the "
            "reading, use a DataLoader with a worker for each rank, or set split_data: false and give each its own part"
        )
        return batch
