"""Waiting for the device, and reading the clock, where a segment starts and ends."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby

from autostrategy.backend import modes
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Primitive
from autostrategy.runtime.context import ExecutionContext

_log = logging.getLogger("autostrategy")


def _synchronize(ctx: ExecutionContext, op: Op) -> None:
    modes.synchronize()


class Clock:
    """The seconds that each segment has taken in this update, over all micro-batches."""

    def __init__(self) -> None:
        self._seconds: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._since = 0.0

    def start(self, ctx: ExecutionContext, op: Op) -> None:
        _synchronize(ctx, op)
        self._since = time.perf_counter()

    def stop(self, ctx: ExecutionContext, op: Op) -> None:
        _synchronize(ctx, op)
        self._seconds[op.attrs["segment"]][op.role] += time.perf_counter() - self._since

    def report(self, ctx: ExecutionContext, op: Op) -> None:
        if ctx.axes.data_rank == 0 and ctx.axes.has_first_copy():
            for segment, seconds in sorted(self._seconds.items()):
                times = (1e3 * seconds["forward"], 1e3 * seconds["backward"])
                _log.warning("autostrategy: segment %d: forward %.2f ms, recompute %.2f ms", segment, *times)
        self._seconds.clear()


SYNCHRONIZE = Primitive("synchronize", _synchronize, effect=True)
START = Primitive("start_clock", lambda ctx, op: op.attrs["_clock"].start(ctx, op), effect=True)
STOP = Primitive("stop_clock", lambda ctx, op: op.attrs["_clock"].stop(ctx, op), effect=True)
REPORT = Primitive("log_segment_times", lambda ctx, op: op.attrs["_clock"].report(ctx, op), effect=True)


def bracketed(rewriter: Rewriter, segments: Mapping[Op, int], clock: Clock | None) -> Graph:
    """An op on either side of each run of a segment's ops. Reading the clock waits for the device too."""
    before, after = (START, STOP) if clock else (SYNCHRONIZE, SYNCHRONIZE)
    for (segment, role, stage), ops in groupby(rewriter.graph.ops, lambda op: (segments.get(op), op.role, op.stage)):
        rewriter.at(role=role, stage=stage)
        if segment is not None:
            rewriter.emit(before, segment=segment, _clock=clock)
        rewriter.ops += ops
        if segment is not None:
            rewriter.emit(after, segment=segment, _clock=clock)
    if clock:
        rewriter.at(role="update")
        rewriter.emit(REPORT, _clock=clock)
    return rewriter.finish()
