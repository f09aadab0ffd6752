"""The checks that every pass's result must pass."""

from autostrategy.errors import PrintableError
from autostrategy.graph.ir import ROLES, Graph, Value
from autostrategy.graph.seeds import is_unseeded


class GraphError(PrintableError, RuntimeError):
    """A pass made a graph that cannot run."""


def check(graph: Graph, after: str, seeded: bool = True) -> None:
    """`seeded` is false only until the model's own random ops have been given their seeds."""

    def fail(problem: str) -> GraphError:
        return GraphError(f"pass {after!r} left a broken graph: {problem}")

    defined: set[Value] = {*graph.feeds, *graph.names}
    for index, op in enumerate(graph.ops):
        if op.role not in ROLES or not 0 <= op.stage < graph.schedule.chunks:
            raise fail(f"op {index} ({op.kind}) has role {op.role!r} on stage {op.stage}")
        if not defined.issuperset(op.inputs):
            raise fail(f"op {index} ({op.kind} in {op.layer or 'the model'}) reads an undefined value")
        if not defined.isdisjoint(op.results):
            raise fail(f"op {index} ({op.kind} in {op.layer or 'the model'}) defines a value again")
        if seeded and is_unseeded(op):
            raise fail(f"op {index} ({op.kind} in {op.layer or 'the model'}) is random but has no seed")
        if op.role == "update" and not op.primitive:
            raise fail(f"op {index} ({op.kind}) is Paddle's, which the update cannot run; put it at an earlier op")
        defined.update(op.results)
    for name, output in graph.outputs.items():
        if output.value not in defined:
            raise fail(f"nothing defines the output {name!r}")
