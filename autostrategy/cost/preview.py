"""Every rank's plans for one batch, compiled in one process."""

from collections.abc import Sequence
from functools import cache

from autostrategy.backend import modes
from autostrategy.backend.capture.specs import Spec
from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.micro_batches import even
from autostrategy.compiler.plan import Plan
from autostrategy.compiler.request import Request
from autostrategy.cost.estimator import Estimator
from autostrategy.graph import Graph
from autostrategy.graph.mesh import DATA


class Preview:
    def __init__(
        self, compiler: Compiler, mode: str, specs: Sequence[Spec], history: list[tuple[str, Graph]] | None = None
    ) -> None:
        self.mesh, given = compiler.mesh, Request(mode, tuple(specs)).samples
        shares = even(given, self.mesh.dp) if compiler.strategy.split_data else [given] * self.mesh.dp
        self.samples = sum(shares)
        request, self.micro_batches = compiler.request(mode, specs, shares, outputs=mode == "predict")
        with modes.eager():
            largest = compiler.plan(request, history)
            sizes = {micro_batch.size for row in self.micro_batches for micro_batch in row} - {request.samples}
            self._plans = {size: compiler.plan(request.sized(size)) for size in sizes} | {request.samples: largest}
        self._estimator = cache(lambda sizes: Estimator([self._plans[size] for size in sizes], self.mesh))

    def estimator(self, rank: int) -> Estimator:
        return self._estimator(
            tuple(micro_batch.size for micro_batch in self.micro_batches[self.mesh.index(rank, DATA)])
        )

    def plan(self, rank: int) -> Plan:
        return self._plans[self.micro_batches[self.mesh.index(rank, DATA)][0].size]
