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
            kinds = {(each.size, each.whole): each for row in self.micro_batches for each in row}
            requests = {kind: request.of(each) for kind, each in kinds.items()}
            self._plans = {kind: largest if own == request else compiler.plan(own) for kind, own in requests.items()}
        self._estimator = cache(lambda kinds: Estimator([self._plans[kind] for kind in kinds], self.mesh))

    def estimator(self, rank: int) -> Estimator:
        return self._estimator(
            tuple((each.size, each.whole) for each in self.micro_batches[self.mesh.index(rank, DATA)])
        )

    def plan(self, rank: int) -> Plan:
        first = self.micro_batches[self.mesh.index(rank, DATA)][0]
        return self._plans[first.size, first.whole]
