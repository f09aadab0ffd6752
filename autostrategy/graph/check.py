"""The phases of compiling, and what must hold of a graph in each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from autostrategy.errors import PrintableError
from autostrategy.graph.ir import LOAD, ROLES, STORE, Graph, Op, Value
from autostrategy.graph.mesh import EXPERT, Mesh
from autostrategy.graph.seeds import is_unseeded
from autostrategy.graph.sharding import REPLICATED

PHASES = ("batch", "numerics", "placement", "select", "differentiate", "memory", "update", "fuse", "schedule")


class GraphError(PrintableError, RuntimeError):
    """A pass made a graph that cannot run."""


class Checked(NamedTuple):
    """The result of the pass `origin`. `seeded` is false until the model's own random ops have their seeds."""

    graph: Graph
    origin: str
    mesh: Mesh
    seeded: bool = True

    def show(self, op: Op) -> str:
        return f"op {self.graph.ops.index(op)} ({op.kind} in {op.layer or 'the model'})"


def _definitions(it: Checked) -> Iterator[str]:
    defined: set[Value] = {*it.graph.feeds, *it.graph.names}
    for op in it.graph.ops:
        if not defined.issuperset(op.inputs):
            yield f"{it.show(op)} reads an undefined value"
        if not defined.isdisjoint(op.results):
            yield f"{it.show(op)} defines a value again"
        defined.update(op.results)
    yield from (f"nothing defines the output {n!r}" for n, out in it.graph.outputs.items() if out.value not in defined)


def _places(it: Checked) -> Iterator[str]:
    chunks = it.graph.schedule.chunks
    for op in it.graph.ops:
        if op.role not in ROLES or not 0 <= op.stage < chunks:
            yield f"{it.show(op)} has role {op.role!r} on stage {op.stage}"
        if op.role == "update" and not op.primitive:
            yield f"{it.show(op)} is Paddle's, which the update cannot run; put it at an earlier op"


def _seeds(it: Checked) -> Iterator[str]:
    return (f"{it.show(op)} is random but has no seed" for op in it.graph.ops if it.seeded and is_unseeded(op))


def _shardings(it: Checked) -> Iterator[str]:
    graph, axes = it.graph, {*it.mesh.model_axes, EXPERT}
    made = (value for op in graph.ops for value in op.results if value.sharding is not REPLICATED)
    for value in (*graph.names, *made):
        sharding, dims = value.sharding, [shard.dim for shard in value.sharding.shards]
        named = [*sharding.shard_axes, *sharding.partial, *sharding.partial_grad]
        if len(axes.intersection(named)) < len(named) or dims != sorted(set(dims)):
            source = graph.names.get(value) or it.show(graph.producers[value])
            yield f"{source} has a sharding that names an axis or a dimension twice, or one that {it.mesh} lacks"
    for name, variable in graph.variables.items():
        sharding = variable.value.sharding
        # Any more would not be one run of elements in a checkpoint.
        if sharding.partial or any(shard.dim or shard.sections for shard in sharding.shards[:-1]):
            yield f"{name} is a partial sum, or is sharded along more than its first dimension and one other"
    for name, (value, combine, _) in graph.outputs.items():
        is_summed = combine in ("sum", "mean") or name == "loss"
        if value.sharding.shards or (value.sharding.partial and not is_summed):
            yield f"no rank has the whole output {name!r}; gather or sum it"


def _partial_sums(it: Checked) -> Iterator[str]:
    """Of the ops that no pass has touched: one that a pass adds need not say that its result is partial too."""
    for op in it.graph.ops:
        if op.primitive is None and not op.origin:
            partial = {axis for value in op.inputs for axis in value.sharding.partial}
            if partial and not partial.issubset(op.result.sharding.partial):
                yield f"{it.show(op)} takes a partial sum over {', '.join(sorted(partial))} for the whole value"


def _buffers(it: Checked) -> Iterator[str]:
    """Any other reader would see the new value when backward, or a recompute, comes back to it."""
    written = {op.args[0] for op in it.graph.ops if op.impl is STORE}
    for op in it.graph.ops if written else ():
        if op.impl is not LOAD and op.impl is not STORE and not written.isdisjoint(op.inputs):
            yield f"{it.show(op)} reads a buffer that the graph writes, and not a copy of it"


def _role_order(it: Checked) -> Iterator[str]:
    later: set[Value] = set()
    for op in it.graph.ops:
        if op.role != "forward":
            later.update(op.results)
        elif not later.isdisjoint(op.inputs):
            yield f"{it.show(op)} is part of forward, but reads a result of backward"


def _pending(it: Checked) -> Iterator[str]:
    pending = {value for op in it.graph.ops for value in op.results if value.pending}
    for op in it.graph.ops if pending else ():
        if not pending.isdisjoint(op.inputs) and not (op.primitive and op.primitive.awaits):
            yield f"{it.show(op)} reads a pending result without waiting for it"


def _gradient_order(it: Checked) -> Iterator[str]:
    """What is added to a gradient after its bucket was reduced, or measured, would be lost."""
    graph, reduced, is_measured = it.graph, set(), False
    for op in graph.ops:
        if op.primitive is None:
            continue
        if op.into and (graph.bucket_of.get(op.into), op.stage) in reduced:
            yield f"{it.show(op)} adds to the gradient of {op.into} after that has been reduced"
        if op.bucket and "grad" in op.primitive.writes:
            if is_measured and op.role == "update":
                yield f"{it.show(op)} changes the gradients of {op.bucket} after their norm has been taken"
            reduced.add((op.bucket, None if op.role == "update" else op.stage))
        is_measured = is_measured or (op.primitive.barrier and "grad" in op.primitive.reads)


def _between(first: str, last: str = PHASES[-1]) -> tuple[str, ...]:
    return PHASES[PHASES.index(first) : PHASES.index(last) + 1]


_INVARIANTS: dict[Callable[[Checked], Iterator[str]], tuple[str, ...]] = {
    _definitions: PHASES,
    _places: PHASES,
    _seeds: PHASES,
    _buffers: PHASES,
    _shardings: _between("placement"),
    _partial_sums: _between("placement", "placement"),
    _role_order: _between("differentiate"),
    _pending: _between("memory"),
    _gradient_order: _between("update"),
}


def check(checked: Checked, phase: str) -> None:
    for invariant, phases in _INVARIANTS.items():
        if phase in phases and (problem := next(invariant(checked), None)):
            raise GraphError(f"pass {checked.origin!r} left a broken graph: {problem}")
