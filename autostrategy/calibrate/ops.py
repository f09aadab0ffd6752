"""Timing every op of the probes, in real updates on all ranks at once."""

from collections import defaultdict
from collections.abc import Hashable
from time import perf_counter
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.reference.model_copy import ModelCopy
from autostrategy.calibrate.fitting import fit
from autostrategy.calibrate.probes import Probe, probes
from autostrategy.comm import Group
from autostrategy.compiler.pass_manager import Context, Pass
from autostrategy.cost.model import OpCost, op_cost
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.graph import Graph, Op, Primitive
from autostrategy.strategy import Strategy

_TURNS = {False: 3, True: 5}  # by whether it is fused

Traces = dict[int, dict[Hashable, Graph]]


class _Clocks(Pass):
    """Reads the clock after every op, which also gives each a program of its own."""

    phase = "schedule"

    def __init__(self) -> None:
        super().__init__()
        self.readings: list[tuple[Op, float]] = []

    def apply(self, graph: Graph, context: Context) -> Graph:
        clock = Primitive("clock", lambda _, op: self.readings.append((op.attrs["_of"], perf_counter())), effect=True)
        rewriter = context.rewriter(graph)
        for op in rewriter:
            rewriter.keep(op)
            rewriter.emit(clock, _of=op)
        return rewriter.finish()


class _Run:
    def __init__(self, probe: Probe, fused: bool, group: Group, traces: dict[Hashable, Graph]) -> None:
        with paddle.LazyGuard():
            model = probe.build()
        optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
        strategy, self._clocks = Strategy({**probe.strategy, "fused_passes": {"enable": fused}}), _Clocks()
        self._session = Session(ModelCopy(LayerModel(model, probe.loss)), optimizer, strategy, [self._clocks])
        self._session.is_quiet, self._session.traces = True, traces
        self._batch = Batch.of(*(np.concatenate([array] * group.size) for array in (probe.inputs, probe.labels)))
        self._group, self._turns = group, list[np.ndarray]()
        self._session.run("train", self._batch)

    def turn(self) -> None:
        self._clocks.readings.clear()
        self._group.barrier("a turn of the calibration")
        start = perf_counter()
        self._session.run("train", self._batch)
        self._turns.append(np.diff([start, *(time for _, time in self._clocks.readings), perf_counter()]))

    def results(self) -> tuple[list[tuple[Op, OpCost, float]], float]:
        """Each op with its usual time, and the usual time of all together."""
        gathered = self._group.gather_arrays([np.array(self._turns)], "the times of the calibration")
        self._turns.clear()
        times = np.array([arrays[0] for arrays in gathered])  # by rank, turn and op
        assert self._session.plan is not None
        graph, mesh, timed = self._session.plan.graph, self._session.axes.mesh, []
        for index, (op, _) in list(enumerate(self._clocks.readings))[1:]:  # the first includes the batch's set-up
            done = op_cost(op, graph, mesh, graph.buckets)
            # The last rank to come for a collective waits for nobody.
            meets = done.sent or (op.primitive and op.primitive.barrier)
            timed.append((op, done, float(np.median(times[:, :, index].min(axis=0) if meets else times[:, :, index]))))
        return timed, float(np.median(times[:, :, 1:-1].sum(axis=2).max(axis=0)))


class Probing:
    """All probes, warmed up. They take turns, so that a slow spell of the machine falls on all alike."""

    def __init__(self, fused: bool, group: Group, traces: Traces) -> None:
        self._runs = [_Run(probe, fused, group, traces[index]) for index, probe in enumerate(probes(group.size))]

    def turn(self) -> None:
        for run in self._runs:
            run.turn()

    def take(self) -> tuple[dict[str, list[float]], float]:
        """The rates and the slack of the turns since the last call."""
        results = [run.results() for run in self._runs]
        timed = [sample for samples, _ in results for sample in samples]
        return fit(timed), sum(whole for _, whole in results) / sum(seconds for *_, seconds in timed)


def measure(group: Group) -> dict[str, Any]:
    """The fields of `CostModel` that come from ops."""
    found: dict[str, Any] = {"slack": 0.0}
    traces: Traces = defaultdict(dict)
    for field, fused in (("rates", False), ("fused_rates", True)):  # in this order: fusion changes the process
        probing = Probing(fused, group, traces)
        for _ in range(_TURNS[fused]):
            probing.turn()
        found[field], slack = probing.take()
        found["slack"] += slack / 2
    return found
