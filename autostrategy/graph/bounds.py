"""Upper bounds for the sizes that depend on the data, by which their ops are priced."""

import math

from autostrategy.graph.ir import Graph, Op, Value, map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.primitives.python import EAGER_REGION


def _selects(op: Op) -> bool:
    return has(op, Trait.SIZED_BY_VALUES) or op.kind == "masked_select"


def _is_open(value: Value) -> bool:
    return not value.is_static and not value.on_host  # a token has no size


def selections(graph: Graph) -> list[Op]:
    """The ops whose results have as many rows as the data decides, and of which no pass knows what to expect."""
    return [op for op in graph.ops if _selects(op) and not op.result.is_static and "_expected" not in op.attrs]


def _lengths(op: Op, result: Value, given: dict[Value, Value]) -> int:
    """The product of the result's open dimensions, at most. `given` has the operands, with their bounds."""
    if "_expected" in op.attrs:  # a pass knows better
        return op.attrs["_expected"]
    known = [math.prod(new.shape[axis] for axis, n in enumerate(old.shape) if n < 0) for old, new in given.items()]
    opened = [length for length, old in zip(known, given) if _is_open(old)]
    if _selects(op):
        return max(value.numel for value in given.values())
    if op.kind in ("reshape", "flatten", "reshape_grad", "flatten_grad") and opened:
        return max(given[op.args[0]].numel // max(result.numel, 1), 1) if op.args[0] in given else opened[0]
    if op.kind == "concat":
        return max(sum(value.numel for value in given.values()) // max(result.numel, 1), 1)
    if op.impl is EAGER_REGION and not opened:  # it is taken to choose among the rows that it is given
        rows = (math.prod(value.shape[:-1]) for old, value in given.items() if old in op.args[0])
        return max(rows, default=1)
    alike = [length for length, old in zip(known, given) if old.shape == result.shape]
    return max(alike or opened, default=1)


def bounded(graph: Graph) -> Graph:
    """The graph with every open dimension at its bound, op for op. It is for estimates, and cannot run."""
    if not any(_is_open(value) for op in graph.ops for value in op.results[:1]):
        return graph
    closed: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        given = {value: closed.get(value, value) for value in op.inputs}
        for value in filter(_is_open, op.results if given else ()):
            lengths = iter([_lengths(op, value, given)])
            closed[value] = value.like(shape=tuple(next(lengths, 1) if size < 0 else size for size in value.shape))
        ops.append(op.reading(lambda v: closed.get(v, v)).replace(outs=map_args(op.outs, lambda v: closed.get(v, v))))
    outputs = {name: out._replace(value=closed.get(out.value, out.value)) for name, out in graph.outputs.items()}
    return graph.replace(ops=tuple(ops), outputs=outputs)
