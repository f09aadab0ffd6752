"""What the page shows, as plain data.

Replicas with equal micro-batches share one pipeline, and the ranks of a stage share its figures, so the data does not
grow with the world size.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from autostrategy.graph.folding import folds
from autostrategy.graph.mesh import DATA
from autostrategy.report.shorten import thinned

if TYPE_CHECKING:
    from autostrategy.engine.dry_run import Diff, DryRun

_SLICES = 2000  # of one memory curve, at most
_ALL_SLICES = 32000  # of one pipeline's curves together


def contents(run: "DryRun", title: str) -> dict[str, Any]:
    mesh, cost_model, changes = run.mesh, run.cost_model, run.changes()
    schedule = run.plan(0).graph.schedule
    sizes = [tuple(micro_batch.size for micro_batch in row) for row in run.micro_batches]
    distinct = list(dict.fromkeys(sizes))
    cluster = cost_model and {
        "label": cost_model.label,
        "devices": cost_model.cluster.devices,
        "memory": cost_model.cluster.memory,
    }
    return {
        "title": title,
        "mesh": mesh.to_dict(),
        "axes": [axis for axis in mesh.shape if axis in mesh.shown_axes],
        "rank": run.rank or 0,
        "device": run.device,
        "samples": run.samples,
        "schedule": {"mode": schedule.mode, "virtual": schedule.virtual, "splits": schedule.splits},
        "seconds": run.seconds,
        "has_extra_rounds": run.plan(0).passes > 1,
        "cluster": cluster,
        "notes": run.notes,
        **run.python(),
        "replicas": [
            {
                "pipeline": distinct.index(own),
                "samples": sum(micro_batch.size for micro_batch in row if micro_batch.real),
            }
            for own, row in zip(sizes, run.micro_batches)
        ],
        "pipelines": [_pipeline(run, mesh.rank({DATA: sizes.index(own)}), own) for own in distinct],
        "passes": [_pass(diff, changes[diff.name]) for diff in run.diffs()],
    }


def _pipeline(run: "DryRun", rank: int, sizes: tuple[int, ...]) -> dict[str, Any]:
    stages = [_stage(run, rank, stage) for stage in range(run.mesh.pp)]
    return {"sizes": sizes, "length": _rounded(run.timeline(rank).length), "stages": stages}


def _stage(run: "DryRun", rank: int, stage: int) -> dict[str, Any]:
    estimator, timeline, times = run.estimator(rank), run.timeline(rank), run.times(rank, stage)
    slices = min(_SLICES, _ALL_SLICES // run.mesh.pp + 1)
    curve = thinned(estimator.memory_over_time(stage, timeline), timeline.length, slices)
    return {
        **asdict(estimator.figures(stage, timeline)),
        "offloaded_bytes": estimator.offloaded_bytes(stage),
        "at_peak": estimator.at_peak(stage),
        "in_update": estimator.in_update(stage),
        "traffic": estimator.traffic(stage),
        "times": times and times._asdict(),
        "memory": [(_rounded(time), *parts) for time, parts in curve],
        "spans": [
            (_rounded(start), _rounded(end), *action) for action, start, end in timeline.spans[stage] if end > start
        ],
    }


def _pass(diff: "Diff", change: str) -> dict[str, Any]:
    return {
        "name": diff.name,
        "change": change,
        "lines": diff.lines,
        "cuts": list(diff.cuts.items()),
        "folds": list(folds(diff.lines, diff.around_cuts)),
    }


def _rounded(time: float) -> float:
    return float(f"{time:.7g}")
