"""A debug mode that proves, for one run, that no value is overwritten while something will still read it."""

from collections.abc import Iterable, Mapping

import paddle
import xxhash

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.plan import Step
from autostrategy.errors import PrintableError
from autostrategy.graph import Graph, Op, Value

CHECK_VALUES = "AUTOSTRATEGY_CHECK_VALUES"


class OverwrittenError(PrintableError, RuntimeError):
    """A value does not hold what its op gave."""


def checksum(tensor: Tensor) -> int | None:
    """None for what is no tensor yet, such as a collective under way."""
    if not isinstance(tensor, paddle.Tensor) or not tensors.has_memory(tensor):
        return None
    return xxhash.xxh3_64_intdigest(tensors.to_numpy(tensor).tobytes())


def _named(op: Op) -> str:
    return f"{op.kind} ({op.role}, in {op.layer or 'the model'}{f' at {op.source}' if op.source else ''})"


class Checksums:
    """Of the values of one frame, taken when each is made and compared whenever it is read."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._taken: dict[Value, int | None] = {}

    def record(self, frame: Mapping[Value, Tensor], values: Iterable[Value]) -> None:
        self._taken.update({value: checksum(frame[value]) for value in values})

    def verify(self, frame: Mapping[Value, Tensor], values: Iterable[Value], until: str) -> None:
        for value in values:
            if self._taken.get(value) is not None and self._taken[value] != checksum(frame[value]):
                producer = self._graph.producers.get(value)
                what = f"the result of {_named(producer)}" if producer else self._graph.names.get(value, "an input")
                raise OverwrittenError(
                    f"{what} was overwritten before {until}; an op that a pass adds must leave its operands "
                    "unchanged and return new memory on each call, and if no pass is yours, please report this"
                )

    def before(self, frame: Mapping[Value, Tensor], step: Step) -> None:
        # A variable may change between steps, but only an op with an effect may change it.
        variables = [value for value in step.inputs if value in self._graph.names]
        self.record(frame, variables)
        self.record(frame, (value for value in step.inputs if value in self._graph.feeds and value not in self._taken))
        for value in step.inputs:
            reader = next(op for op in step.ops if value in op.inputs)
            self.verify(frame, [value], f"{_named(reader)} read it")

    def after(self, frame: Mapping[Value, Tensor], step: Step) -> None:
        primitive = step.ops[0].primitive
        if not (primitive and primitive.effect):
            variables = (value for value in step.inputs if value in self._graph.names)
            self.verify(frame, variables, f"{_named(step.ops[-1])} ended")
        if not (primitive and primitive.reserves):
            self.record(frame, step.outputs)
