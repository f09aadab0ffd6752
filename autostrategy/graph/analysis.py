"""Questions about a graph that several passes ask."""

from collections.abc import Iterable, Sequence

from autostrategy.graph.ir import DETACH, Graph, Op, Value
from autostrategy.graph.ops import TABLE, Trait, has


def live_ops(ops: Sequence[Op], roots: Iterable[Value], effects: bool = True) -> list[Op]:
    """The ops that `roots` depend on, in order; with `effects`, those that change state too."""
    live, kept = set(roots), []
    for op in reversed(ops):
        if (effects and op.effect) or not live.isdisjoint(op.results):
            live.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def dce(graph: Graph) -> Graph:
    """The graph without the ops and feeds that nothing needs."""
    roots = [output.value for output in graph.outputs.values()]
    ops = live_ops(graph.ops, roots)
    read = {value for op in ops for value in op.inputs}.union(roots)
    feeds = {value: feed for value, feed in graph.feeds.items() if value in read}
    if len(ops) == len(graph.ops) and len(feeds) == len(graph.feeds):
        return graph
    return graph.replace(ops=tuple(ops), feeds=feeds)


def downstream(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """`sources` and every value computed from one."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.results)
    return reached


def from_batch(graph: Graph) -> set[Value]:
    """The values that depend on the batch."""
    return downstream(graph.ops, (value for value, feed in graph.feeds.items() if feed.kind == "batch"))


def given_gradients(op: Op, wanting: set[Value]) -> set[Value]:
    """Those of `wanting` that the op's gradient rule serves."""
    is_unpaired = has(op, Trait.PAIRS_GRADIENTS) and not wanting.issuperset(op.args[-2:])
    return wanting.intersection(op.inputs[:1] if is_unpaired else op.inputs)


def differentiable(ops: Sequence[Op], sources: Iterable[Value], loss: Value) -> set[Value]:
    """The values on a path along which a gradient flows from `loss` to one of `sources`."""
    reached = set(sources)
    for op in ops:
        if op.impl is not DETACH and not reached.isdisjoint(op.inputs):
            reached.update(result for result in op.results if result.is_float)
    on_path = {loss} & reached
    for op in reversed(ops):
        if not on_path.isdisjoint(op.results):
            on_path.update(given_gradients(op, reached))
    return on_path


def requires_grad(graph: Graph) -> set[Value]:
    """The values of a forward graph that will get a gradient."""
    trained = [variable.value for variable in graph.variables.values() if variable.trainable]
    return differentiable(graph.ops, trained, graph.outputs["loss"].value) if graph.training else set()


def routine_of(graph: Graph, op: Op) -> tuple[str, int]:
    """The role and the chunk in which an op runs."""
    return "backward" if op.role == "weight" and not graph.schedule.splits else op.role, op.stage


def successors(graph: Graph, ops: Iterable[Op]) -> dict[Op, Op]:
    """For each of `ops`, the next of them in its routine."""
    following: dict[Op, Op] = {}
    latest: dict[tuple[str, int], Op] = {}
    for op in ops:
        routine = routine_of(graph, op)
        if routine in latest:
            following[latest[routine]] = op
        latest[routine] = op
    return following


def flops(op: Op) -> float:
    """The multiplies and adds of a matmul, convolution or recurrent op, or of its gradient; else 0."""
    if op.primitive:
        return op.primitive.flops(op) if op.primitive.flops else 0.0
    row = TABLE.get(op.kind.removesuffix("_grad"))
    return row.flops(op) if row and row.flops else 0.0
