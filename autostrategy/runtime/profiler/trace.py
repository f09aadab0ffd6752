"""A Chrome trace of all ranks. Rank 0 extends it after each batch, so a job that dies leaves a valid one."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from autostrategy.comm import Group
from autostrategy.errors import StrategyError
from autostrategy.runtime.profiler.events import Span

_END = b"\n]}\n"


class Trace:
    def __init__(self, path: str, setting: str, group: Group) -> None:
        self._path, self._group = Path(path).expanduser().absolute(), group
        self._threads: dict[str, int] = {}
        problem = self._begin() if group.rank == 0 else None
        if problem := group.exchange(problem, "the start of the trace")[0]:
            raise StrategyError(f"{setting}: cannot write {path} ({problem}); name a file in a writable folder")
        # The ranks leave the exchange together, which aligns clocks on different hosts too.
        self._origin = perf_counter()

    def _begin(self) -> str | None:
        ranks = [_label("process_name", rank, 0, f"rank {rank}") for rank in self._group.ranks]
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(b'{"traceEvents": [\n' + _listed(ranks) + _END)
        except OSError as error:
            return error.strerror or str(error)
        return None

    def extend(self, spans: Sequence[Span]) -> None:
        """Every rank must call it. Only rank 0 can raise OSError."""
        ranks = self._group.exchange(list(self._events(spans)), "the gather of the trace")
        if self._group.rank == 0 and (events := [event for rank in ranks for event in rank]):
            with self._path.open("r+b") as file:
                file.seek(-len(_END), os.SEEK_END)
                file.write(b",\n" + _listed(events) + _END)

    def _events(self, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
        rank = self._group.rank
        for name, thread, start, stop, details in spans:
            if thread not in self._threads:
                self._threads[thread] = len(self._threads)
                yield _label("thread_name", rank, self._threads[thread], thread.removeprefix("autostrategy-"))
            times = {"ts": round(1e6 * (start - self._origin), 1), "dur": round(1e6 * (stop - start), 1)}
            args = {
                key: value if isinstance(value, int) else str(value)
                for key, value in details.items()
                if value is not None
            }
            yield {"name": name, "ph": "X", "pid": rank, "tid": self._threads[thread], **times, "args": args}


def _label(kind: str, rank: int, thread: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": rank, "tid": thread, "args": {"name": name}}


def _listed(events: Sequence[dict[str, Any]]) -> bytes:
    return ",\n".join(map(json.dumps, events)).encode()
