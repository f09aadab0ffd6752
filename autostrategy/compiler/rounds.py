"""Running a graph in rounds, where an op needs something from micro-batches that have not run yet.

Each round runs, for every micro-batch, just the ops that its results need. Between rounds, what they posted is joined.
One round, the main one, computes the gradients.
"""

from collections.abc import Iterable
from typing import NamedTuple

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import downstream
from autostrategy.graph.ir import LOAD, STORE
from autostrategy.graph.primitives.batch import OWN_ROWS, POST, RANK_SUM, READ, SCALE_GRADIENTS, WHOLE, joins_batch
from autostrategy.graph.primitives.python import EAGER_REGION, GUARD


class Round(NamedTuple):
    graph: Graph
    is_main: bool
    is_whole: bool  # it reads nothing of any one micro-batch, so it runs once for all


def _waits(op: Op) -> bool:
    return joins_batch(op) and op.once


def _is_stateful(op: Op) -> bool:
    return op.impl is EAGER_REGION and op.attrs["_part"].region.is_stateful


def _can_follow(op: Op) -> bool:
    """Whether the op's effect may come after the gradients."""
    return op.impl is GUARD or op.impl is SCALE_GRADIENTS or (op.impl is STORE and WHOLE in op.marks)


def _has_effect(op: Op) -> bool:
    is_asked = op.impl is LOAD or op.impl is RANK_SUM or op.impl is EAGER_REGION or joins_batch(op)
    return op.effect and not is_asked and op.role != "update"


def _needed(ops: Iterable[Op], roots: set[Op], values: Iterable[Value] = ()) -> list[Op]:
    """The `roots` and what they and the `values` need, as far back as the results of earlier rounds."""
    live, kept = set(values), []
    for op in reversed(list(ops)):
        if op in roots or not live.isdisjoint(op.results):
            kept.append(op)
            live.update(op.inputs if op in roots or not _waits(op) else ())
    return kept[::-1]


class _Timetable:
    """The round of each op that posts or has an effect, and of each output. The main round is 0."""

    def __init__(self, graph: Graph) -> None:
        ops = [op for op in graph.ops if op.role != "update"]
        weights = [variable.value for variable in graph.variables.values() if variable.is_weight]
        weights += [value for op in ops if op.bucket or op.impl is EAGER_REGION for value in op.results]
        self._costly = downstream((op for op in ops if not _waits(op)), weights)
        self.ops = {op: 0 for op in ops if _has_effect(op) and not _can_follow(op)}
        self.outputs = {name: 0 for name, output in graph.outputs.items() if output.value in self._costly}
        self._before(ops, {graph.outputs[name].value: 0 for name in self.outputs})
        ready = self._after(ops)
        self.outputs = {name: max(ready.get(output.value, 0), 0) for name, output in graph.outputs.items()}
        self.stateful = {op: ready[op.outs[1]] for op in ops if _is_stateful(op)}

    def _before(self, ops: list[Op], due: dict[Value, int]) -> None:
        """What the main round needs is posted as late as it can be, so that several posts share a forward pass."""
        for op in reversed(ops):
            times = [due[value] for value in op.results if value in due] + [0] * (op in self.ops)
            if times:
                time = min(times)
                if _waits(op):
                    time = self.ops[op] = time - 1
                due.update({value: min(time, due.get(value, 0)) for value in op.inputs})

    def _after(self, ops: list[Op]) -> dict[Value, int]:
        """The rest is posted with the main round if it can be, or before it if that costs no forward pass."""
        first = min([-1, *self.ops.values()])
        ready: dict[Value, int] = {}
        for op in ops:
            time = max([first, *(ready[value] for value in op.inputs if value in ready)])
            if _waits(op):
                is_cheap = self._costly.isdisjoint(op.inputs)
                time = self.ops.setdefault(op, time if is_cheap else max(time, 0)) + 1
            elif _can_follow(op):
                self.ops[op] = max(time, 0)
            ready.update(dict.fromkeys(op.results, time))
        return ready


def rounds_of(graph: Graph) -> list[Round]:
    """Empty if one pass over the micro-batches does it all."""
    if not any(map(_waits, graph.ops)):
        return []
    table = _Timetable(graph)
    times = {0, *table.ops.values(), *table.outputs.values(), *(max(time, 0) for time in table.stateful.values())}
    return [_round(graph, table, time) for time in sorted(times)]


def _round(graph: Graph, table: _Timetable, time: int) -> Round:
    outputs = {name: graph.outputs[name] for name, when in table.outputs.items() if when == time}
    values = [output.value for output in outputs.values()]
    roots = {op for op, when in table.ops.items() if when == time}
    roots |= {op for op, ready in table.stateful.items() if max(ready, 0) == time}
    needed = _needed(graph.ops, roots, values)
    if time > 0 and any(map(_is_stateful, needed)):  # Python's state is rewound, and must be brought as far again
        roots |= {op for op, ready in table.stateful.items() if ready <= time}
        needed = _needed(graph.ops, roots, values)
    ops = tuple(_half(op, op in roots) if _waits(op) else op for op in needed)
    is_whole = time != 0 and not any(_is_of_one(op, graph) for op in ops) and not _feeds_one(values, graph)
    has_backward = any(op.role != "forward" for op in ops)
    return Round(graph.replace(ops=ops, outputs=outputs, training=has_backward), time == 0, is_whole)


def _half(op: Op, posts: bool) -> Op:
    attrs = {"number": op.attrs["_number"], "_of": op}
    if posts:
        return op.replace(kind=f"post_{op.kind}", outs=(), attrs=attrs, impl=POST)
    return op.replace(args=(), attrs=attrs, impl=READ)


def _feeds_one(values: Iterable[Value], graph: Graph) -> bool:
    feeds = (graph.feeds[value] for value in values if value in graph.feeds)
    return any(feed.kind in ("batch", "seed") and not feed.whole for feed in feeds)


def _is_of_one(op: Op, graph: Graph) -> bool:
    is_own = op.impl is OWN_ROWS or op.impl is RANK_SUM or (op.impl is EAGER_REGION and WHOLE not in op.marks)
    return is_own or _feeds_one(op.inputs, graph)
