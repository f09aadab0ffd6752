"""How fast training goes: tokens and FLOPs in a second, and the share of the devices' peak."""

import time

from autostrategy.backend import modes
from autostrategy.backend.capture.specs import Kind, feed_order
from autostrategy.compiler.plan import Plan
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.errors import StrategyError
from autostrategy.graph import Op
from autostrategy.graph.analysis import flops
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.ir import REPLAYED
from autostrategy.graph.ops import TABLE
from autostrategy.planner.machine import cluster_for


class Throughput:
    """Over the updates since it was last read, with the reading of data and the saves between them."""

    def __init__(self, session: Session, peak_flops: float | None) -> None:
        self._session, self._peak = session, peak_flops
        try:
            cluster = None if peak_flops else cluster_for(session.strategy, None)
        except StrategyError as error:  # a planned strategy may name a file that only the planning host has
            cluster = None
            session.note(f"the logs lack the share of the peak FLOP/s: {error}")
        self._cluster = cluster if cluster and cluster.device == modes.device() else None
        self.restart()

    def restart(self) -> None:
        self._since, self._work = time.perf_counter(), 0

    def count(self, batch: Batch) -> None:
        self._work += self._session.samples * (_length(batch) or 1)

    def read(self, batch: Batch) -> dict[str, float]:
        """`batch` is the last one, whose FLOPs for a token or a sample stand for those of the others."""
        rate, length = self._work / max(time.perf_counter() - self._since, 1e-9), _length(batch)
        self.restart()
        figures = {"tokens_per_second": rate} if length else {}
        plan, mesh = self._session._plan, self._session.axes.mesh  # `plan` would be built anew for symbolic sizes
        if plan is None or not (rows := _rows(plan, batch)):
            return figures
        wide, narrow = (rate * each * mesh.mp * mesh.cp / rows / (length or 1) for each in _model_flops(plan))
        if wide + narrow:
            figures["flops_per_second"] = wide + narrow
        peak = self._peak or (self._cluster and self._cluster.flops)
        if wide + narrow and peak:
            narrow_peak = (self._cluster and self._cluster.flops_16bit) or peak
            figures["mfu"] = (wide / peak + narrow / narrow_peak) / self._session.axes.world.size
        return figures


def _length(batch: Batch) -> int:
    """Tokens in a sample, if the inputs begin with a matrix of integers, or with masks of its shape. Otherwise 0."""
    inputs = [spec for spec in batch.specs if spec.has_rows and spec.kind is Kind.ARRAY and not spec.is_label]
    for spec in inputs:
        if len(spec.shape) != 2 or spec.shape != inputs[0].shape or spec.shape[1] == 1:
            break
        if "int" in spec.dtype:
            return spec.shape[1]
    return 0


def _rows(plan: Plan, batch: Batch) -> int:
    """The samples of the micro-batch that the plan is for."""
    order = feed_order(batch.specs)
    for value, feed in plan.graph.feeds.items():
        if feed.kind == "batch" and not feed.whole and feed.number < len(order):
            index, sample = order[feed.number]
            if sample is None and batch.specs[index].has_rows:
                return int(plan.sized(value).shape[0])
    return 0


def _model_flops(plan: Plan) -> tuple[float, float]:
    """Of one rank's micro-batch through all stages, in full and in low precision. Recomputing is not counted."""
    totals = [0.0, 0.0]
    for op in plan.graph.ops:
        if op.role != "update" and REPLAYED not in op.marks and _has_flops(op):
            totals[any(value.dtype in LOW_PRECISION for value in op.inputs)] += flops(plan.sized(op))
    return totals[0], totals[1]


def _has_flops(op: Op) -> bool:
    """Giving numbers to the sizes of all other ops would take much longer."""
    described = op.primitive or TABLE.get(op.kind.removesuffix("_grad"))
    return bool(described and described.flops)
