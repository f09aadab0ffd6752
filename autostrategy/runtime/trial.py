"""A batch that runs under guards or with eager regions, and so may turn out not to fit its plans."""

from collections.abc import Sequence

from autostrategy.backend import tensors
from autostrategy.backend.capture.assumptions import Assumptions
from autostrategy.backend.capture.ladder import Miss
from autostrategy.backend.capture.regions.running import Tape
from autostrategy.backend.state import snapshots
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.plan import Plan, Step
from autostrategy.errors import ModelError
from autostrategy.graph.ir import STORE, Value
from autostrategy.graph.primitives.python import regions_of
from autostrategy.runtime.state.training_state import State


class Trial:
    """Once it is lost, this rank computes nothing more, but still meets the others in every collective."""

    def __init__(self, state: State, plans: Sequence[Plan]) -> None:
        self.misses: list[Miss] = []
        self.error: ModelError | None = None  # which may only follow from another rank's or stage's miss
        self.is_abandoned = False  # because another rank's is lost
        self.tapes: list[Tape] = []  # those that are suspended
        graphs = [plan.graph for plan in dict.fromkeys(plans)]
        self.with_gradient: set[str] = set()  # the weights to which a region has given one
        written = {graph.names[op.args[0]] for graph in graphs for op in graph.ops if op.impl is STORE}
        self._buffers = [(buffer, buffer.clone()) for buffer in map(state.value, written) if buffer is not None]
        stateful: list[Assumptions] = [g.assumes for g in graphs if any(r.is_stateful for r in regions_of(g))]
        self._python = [(each.state, each.state.contents()) for each in stateful]
        self._generators = snapshots.generators() if any(each.draws for each in stateful) else None

    @property
    def is_lost(self) -> bool:
        return bool(self.misses or self.error or self.is_abandoned)

    def rewind_python(self) -> None:
        """One device calls the model once for a batch, so every micro-batch starts from the same Python state."""
        for state, contents in self._python:
            state.restore(contents)
        if self._generators:
            snapshots.set_generators(self._generators)

    def close(self) -> None:
        while self.tapes:
            self.tapes.pop().close()

    def undo(self) -> None:
        self.rewind_python()
        for buffer, before in self._buffers:
            tensors.assign(buffer, before)


def involves_others(step: Step) -> bool:
    op = step.ops[0]
    return op.primitive is not None and bool(
        op.primitive.sent or op.primitive.awaits or op.primitive.starts or op.bucket or op.attrs.get("axis")
    )


def blank(value: Value) -> Tensor:
    return tensors.full([abs(size) for size in value.shape], 0, value.dtype)
