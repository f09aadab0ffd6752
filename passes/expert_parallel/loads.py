"""The rows that each expert is expected to get, by which its work is priced: an even share of the router's choices."""

import math
from collections.abc import Iterator

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.experts import Mixture
from autostrategy.graph.experts.mixtures import ROUTERS
from autostrategy.graph.primitives.python import EAGER_REGION

_FARTHEST = 64  # ops between a router and a selection


def expected_rows(graph: Graph, mixture: Mixture) -> int:
    """Of one rank, for one expert."""
    expert, size = mixture.experts[0], mixture.family.size
    if -1 not in expert.lead:
        return -(-math.prod(expert.lead) // (size if mixture.indices else 1))
    selection = next(selections(graph, expert.inputs[0]))
    return -(-_choices(graph, selection) // size)


def selections(graph: Graph, rows: Value) -> Iterator[Op]:
    """The ops that have decided on the number of `rows`."""
    waiting, seen = [graph.producers[rows]], set[Op]()
    while waiting:
        op = waiting.pop()
        opened = [] if op.impl is EAGER_REGION else [value for value in op.inputs if not value.is_static]
        if sources := {graph.producers[value] for value in opened if value in graph.producers}:
            waiting += sources - seen
            seen |= sources
        else:
            yield op


def _choices(graph: Graph, selection: Op) -> int:
    if selection.impl is EAGER_REGION:
        part, first = selection.attrs["_part"], selection
        while first.args[1] is not None:
            first = graph.producers[first.args[1]]
        return max((math.prod(map(abs, value.shape[:-1])) for value in first.args[0]), default=1) * part.fan_out
    waiting = [selection]
    for op in waiting:
        if op.kind in ROUTERS and op.results[-1].is_static:
            return op.results[-1].numel
        if len(waiting) < _FARTHEST:
            waiting += (graph.producers[value] for value in op.inputs if value in graph.producers)
    return max((value.numel for value in selection.inputs), default=1)
