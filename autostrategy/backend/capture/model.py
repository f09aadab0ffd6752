"""What is trained: a Layer with a loss, or a static program. Each gives a graph for a batch's shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autostrategy.backend.capture.ladder import View
from autostrategy.backend.capture.lift import Lifter, value_of
from autostrategy.backend.capture.marks import weight_marks
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.scope import Startup
from autostrategy.backend.state.weights import DroppedWeight, OwnedWeight, Weight
from autostrategy.errors import ModelError
from autostrategy.graph import Feed, Graph, Op, Output, Value, Variable
from autostrategy.graph.ir import STORE, Call

Scope = Callable[[Any], tuple[Call, ...]]


class Model(ABC):
    declares_sizes = False  # so a batch of another size is the user's mistake

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}  # in the order in which they are initialized
        self.keys: dict[str, str] = {}  # of state_dict(), each to its weight's name
        self.dropped: dict[str, str] = {}  # what `keys` has lost to the strategy
        self.logged: set[str] = set()  # the fetches that the progress bar shows
        # Gives the arrays of so many samples, for the traces that have no example of their own.
        self.examples: Callable[[int], Sequence[np.ndarray]] | None = None
        self.spreads_experts = False  # so traces must show every expert, whichever the example's tokens choose
        self._startup = Startup()

    @abstractmethod
    def trace(
        self, mode: str, specs: Sequence[Spec], example: Sequence[np.ndarray] | None = None, view: View = View.OWN
    ) -> Graph:
        """The forward graph in "train", "eval" or "predict" mode. Where values matter, it follows the `example`."""

    def lessons(self, mode: str) -> int:
        """A number that changes whenever tracing has learnt something about the model."""
        return 0

    def run_eagerly(self, mode: str, causes: Mapping[str, str]) -> bool:
        """From now on, the calls at these sites, each for a "line: cause". Returns whether any is new to that."""
        return False

    def gathering_line(self, mode: str) -> str:
        """Where the model's own code gathers tensors from the ranks, if a trace has shown that."""
        return ""

    def condition(self) -> Hashable:
        """What the user may change between updates that changes the graph."""
        return tuple(weight.frozen for weight in self.weights.values() if not isinstance(weight, OwnedWeight))

    def follow_assignments(self) -> bool:
        """Take up the tensors that the user has put in the place of others. Returns False if that needs `rescan`."""
        return True

    def rescan(self, also: Sequence[Any]) -> None:  # noqa: B027
        """List the layers and the weights anew. `also` are the optimizer's parameters."""

    def adopt(self, param: Any) -> Weight | None:
        """The weight of a parameter that the optimizer was given later. None if the model cannot read it."""
        return None

    def own(self, name: str, shape: Sequence[int], dtype: str, initial: Callable[[], np.ndarray]) -> None:
        """Add a tensor that checkpoints keep and state_dict() leaves out, unless it is there already."""
        if name not in self.weights:
            self.weights[name] = OwnedWeight(name, shape, dtype, initial)

    def drop(self, keys: Collection[str]) -> None:
        """Take keys out of state_dict(), and give up the weights that no other key has."""
        self.dropped |= {key: self.keys.pop(key) for key in keys if key in self.keys}
        for name in set(self.dropped.values()) - set(self.keys.values()):
            if not isinstance(self.weights[name], DroppedWeight):
                self.weights[name] = DroppedWeight(self.weights[name])

    def _lift(
        self,
        ops: Sequence[Any],
        state: Sequence[tuple[Any, Weight]],
        feeds: Sequence[Any],
        outputs: Mapping[str, Any],
        scope: Scope,
    ) -> Graph:
        lifter = Lifter(scope)
        values = {weight.name: value_of(source) for source, weight in state}
        for source, weight in state:
            lifter.bind(source, values[weight.name], is_state=True)
        fed = {value_of(source): Feed("batch", index) for index, source in enumerate(feeds)}
        for source, value in zip(feeds, fed):
            lifter.bind(source, value)
        lifter.lift(op for op in ops if op.name() not in ("builtin.parameter", "pd_op.data"))
        found = {name: Output(lifter.as_value(lifter[source])) for name, source in outputs.items()}
        return self._graph(lifter.finish(), [(s, values[w.name], w) for s, w in state], fed, found)

    def _graph(
        self,
        lifted: Sequence[Op],
        state: Sequence[tuple[Any, Value, Weight]],
        fed: Mapping[Value, Feed],
        found: dict[str, Output],
    ) -> Graph:
        for number, op in enumerate(op for op in lifted if "fetch" in op.marks):
            name = op.marks["fetch"] or f"fetch{number}"
            found[f"fetch:{name}"] = Output(op.result)
            if "logged" in op.marks:
                self.logged.add(name)
        written = {op.args[0] for op in lifted if op.impl is STORE}
        variables = {}
        for source, value, weight in state:
            name = weight.name
            if value in written and weight.is_parameter and not weight.frozen:
                raise ModelError(
                    f"the program writes to the trainable parameter {name}; leave updates to the optimizer, "
                    "and do not call optimizer.minimize() as well"
                )
            is_weight = weight.is_parameter and value.is_float and value not in written
            variables[name] = Variable(value, is_weight, marks=weight_marks(weight.param, source))
        return Graph(tuple(lifted), variables, fed, found)


def state_sources(ops: Sequence[Any]) -> Iterator[Any]:
    for op in ops:
        if op.name() == "builtin.parameter" or (op.name() == "pd_op.data" and op.result(0).persistable):
            yield op.result(0)


def ancestry(ops: Sequence[Any], old: set[int]) -> list[Any]:
    """The ops that are not `old`, and the old ones that they read."""
    read: set[int] = set()
    kept = []
    for op in reversed(ops):
        if op.id() not in old or op.id() in read:
            read.update(source.get_defining_op().id() for source in op.operands_source() if source.initialized())
            kept.append(op)
    return kept[::-1]
