"""Compiling for any world size in one process, and what can be told from the result."""

import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

from autostrategy import limits
from autostrategy.backend import modes
from autostrategy.comm import launched
from autostrategy.compiler.compiler import Compiler
from autostrategy.cost.estimator import RankEstimate
from autostrategy.cost.preview import Preview
from autostrategy.cost.regions import Assumed, RegionEstimate, assumed, compiled_flops, region_estimates
from autostrategy.cost.timing import Times, Timing
from autostrategy.engine.annotated import MeshChange
from autostrategy.engine.autotune import choose
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.graph.bounds import selections
from autostrategy.graph.mesh import PIPELINE
from autostrategy.graph.printer import Printer, chunk_starts
from autostrategy.planner.machine import cost_model_for
from autostrategy.schedule import Timeline
from autostrategy.utils.terminal import show_name

_ALL_RANKS_UP_TO = 16  # beyond it, one rank of each pipeline stage stands for the others


class Diff(NamedTuple):
    """What one pass did to the printed graph."""

    name: str
    sides: list[str]  # the lines of a unified diff that name them
    lines: list[str]
    cuts: dict[int, str]  # if it cut the pipeline: the line at which each chunk starts

    @property
    def around_cuts(self) -> set[int]:
        """The lines that no fold may hide."""
        return {index + offset for index in self.cuts for offset in (-1, 0)}


class DryRun(Preview):
    """With `prices` it knows the time too: see `timing`."""

    def __init__(
        self,
        session: Session,
        batch: Batch,
        world_size: int | None,
        rank: int | None,
        device: str | None,
        mode: str | None = None,
        timed: bool = False,
    ) -> None:
        """Without a `world_size` it is for the ranks of the launch.

        It calibrates this machine only if `timed`, or if the strategy asks for that or for the planner.
        """
        world_size = limits.check_world_size(launched()[1] if world_size is None else world_size)
        if world_size < 1 or not 0 <= (rank or 0) < world_size:
            raise StrategyError(f"there is no rank {rank or 0} in a world of {world_size}; ranks count from 0")
        self.rank, self.printer = rank, Printer()
        self._notes: dict[str, None] = {}
        strategy, annotated = session.strategy, session.annotated
        if annotated:
            annotated.check_ranks(world_size)
        is_asked = timed or strategy.auto_mode == "full" or strategy.planner.cluster is not None
        self.cost_model = (
            cost_model_for(strategy, world_size, device) if is_asked or device not in (None, "cpu") else None
        )
        self.device = self.cost_model.cluster.device if self.cost_model else device or modes.device()
        self._timing = cache(lambda estimator: Timing(estimator, self.cost_model) if self.cost_model else None)
        note, traces = self._notes.setdefault, None
        session.trace_with(batch)
        if strategy.tuning.enable:
            note(f"{strategy.where('tuning.enable')}: timing at the first update may choose another strategy than this")
        if self.cost_model and strategy.auto_mode == "full" and session.optimizer and mode in (None, "train"):
            search = choose.search(session, batch, world_size, self.cost_model)
            best = search.run()[0]
            self._notes.update(dict.fromkeys([*search.notes, choose.announcement(best, self.cost_model)]))
            strategy, traces, annotated = best.strategy, search.problem.traces, None
        model, optimizer, passes = session.model, session.optimizer, session.passes
        self.history: list[tuple[str, Graph]] = []
        earlier = len(self._notes)
        while True:
            compiler = Compiler(model, optimizer, strategy, world_size, self.device, note, passes, traces, rank or 0)
            if annotated:
                compiler.on_trace = partial(annotated.check_trace, strategy, world_size)
            if compiler.batch_split.divides([batch.samples] * compiler.mesh.dp):
                batch.check_rows()
            try:
                mode = mode or ("train" if session.optimizer else "eval")
                super().__init__(compiler, mode, batch.specs, self.history)
                break
            except MeshChange as change:
                strategy, annotated = change.strategy, None
                for text in self.notes[earlier:]:
                    del self._notes[text]
        for op in selections(self.history[-1 if self.mesh.ep > 1 else 0][1])[:1]:
            note(
                f"{op.source or 'the model'}: the size of {op.kind}'s result depends on the data, so it and others "
                "like it are estimated at their largest, as if every row were chosen"
            )

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def timing(self, rank: int) -> Timing | None:
        return self._timing(self.estimator(rank))

    def timeline(self, rank: int) -> Timeline:
        """Of this rank's pipeline: in seconds if there are prices, and else in units of work."""
        return (self.timing(rank) or self.estimator(rank)).timeline

    @property
    def seconds(self) -> float | None:
        """Of one update. The first dp rank has the most samples."""
        return timing.seconds if (timing := self.timing(0)) else None

    def figures(self) -> dict[int, RankEstimate]:
        if self.rank is not None:
            ranks: Any = [self.rank]
        else:
            ranks = range(self.mesh.size) if self.mesh.size <= _ALL_RANKS_UP_TO else self.mesh.line(0, PIPELINE)
        return {r: self.estimator(r).figures(self.mesh.index(r, PIPELINE), self.timeline(r)) for r in ranks}

    def ranks(self) -> list[dict[str, Any]]:
        """All that is predicted of each reported rank."""
        return [
            {"rank": rank, **asdict(figures), **self._memory(rank), **self._times(rank)}
            for rank, figures in self.figures().items()
        ]

    def _memory(self, rank: int) -> dict[str, int]:
        parts = self.estimator(rank).at_peak(self.mesh.index(rank, PIPELINE))._asdict()
        return {"offloaded_bytes": self.offloaded(rank), **{f"peak_{part}_bytes": n for part, n in parts.items()}}

    def times(self, rank: int, stage: int) -> Times | None:
        """Of a stage in this rank's pipeline. A replica with fewer samples waits for the others."""
        if (timing := self.timing(rank)) is None:
            return None
        own = timing.stages[stage]
        return own._replace(idle=own.idle + max((self.seconds or 0) - timing.seconds, 0))

    def _times(self, rank: int) -> dict[str, float]:
        if (times := self.times(rank, self.mesh.index(rank, PIPELINE))) is None:
            return {}
        return {"seconds": sum(times), **{f"{part}_seconds": value for part, value in times._asdict().items()}}

    def changes(self) -> dict[str, str]:
        """What each pass did, in a line."""
        steps = pairwise(self.history)
        return {name: text for (_, before), (name, after) in steps if (text := _summary(before, after))}

    @cached_property
    def regions(self) -> list[RegionEstimate]:
        return list(region_estimates(self.history[0][1], self.estimator(self.rank or 0), self.cost_model))

    @property
    def guards(self) -> list[Assumed]:
        return assumed(self.history[0][1])

    @property
    def compiled_flops(self) -> float:
        """The share of the forward FLOPs that lies outside eager regions."""
        return compiled_flops(self.history[0][1])

    def python(self) -> dict[str, Any]:
        """The part that the model's Python takes in a run, as plain data."""
        return {
            "compiled_flops": self.compiled_flops,
            "regions": [asdict(region) for region in self.regions],
            "guards": [guard._asdict() for guard in self.guards],
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "world_size": self.mesh.size,
            "mesh": self.mesh.to_dict(),
            "device": self.device,
            "batch_size": self.samples,
            "micro_batches": len(self.micro_batches[0]),
            "passes": [{"name": name, "change": change} for name, change in self.changes().items()],
            "notes": self.notes,
            "seconds": self.seconds,
            "cluster": self.cost_model
            and {"name": self.cost_model.cluster.name, "estimate": self.cost_model.is_estimate},
            **self.python(),
            "ranks": self.ranks(),
        }

    def diffs(self) -> Iterator[Diff]:
        """Each pass that changed the graph, and its unified diff."""
        old_name, old = "traced", self.printer.graph(self.history[0][1])
        changes = self.changes()
        for (_, before), (name, after) in pairwise(self.history):
            if name in changes:
                new = self.printer.graph(after)
                diff = list(difflib.unified_diff(old, new, show_name(old_name), show_name(name), n=1, lineterm=""))
                sides, lines = diff[:2], diff[2:]
                has_cut = after.schedule.chunks != before.schedule.chunks
                yield Diff(name, sides, lines, chunk_starts(lines) if has_cut else {})
                old_name, old = name, new

    def offloaded(self, rank: int) -> int:
        return self.estimator(rank).offloaded_bytes(self.mesh.index(rank, PIPELINE))


def _summary(before: Graph, after: Graph) -> str:
    old, new = (Counter(op.kind for op in graph.ops) for graph in (before, after))
    parts = []
    for sign, counts in (("+", new - old), ("-", old - new)):
        parts += [f"{sign}{count} {kind}" for kind, count in counts.most_common(4)]
        if others := sum(count for _, count in counts.most_common()[4:]):
            parts.append(f"{sign}{others} others")
    was, now = vars(before.storage), vars(after.storage)
    parts += [name if now[name] is True else f"{name}={now[name]}" for name in now if now[name] != was[name]]
    if after.buckets is not before.buckets:
        parts.append(f"buckets={len(after.buckets)}")
    if (schedule := after.schedule) != before.schedule:
        chunks = f" of {schedule.virtual} chunks" * (schedule.virtual > 1)
        parts.append(f"{schedule.stages} stages{chunks}, {schedule.mode}")
    rewritten = len(set(after.ops) - set(before.ops))
    return ", ".join(parts) or (f"{rewritten} ops rewritten" if rewritten else "")
