"""Finding the linear and convolution ops, and the weight behind each."""

from collections.abc import Collection
from typing import NamedTuple

from autostrategy.graph import Graph, Op, Value, name_patterns
from autostrategy.graph.analysis import downstream, from_batch
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.ops.rules import channel_axis


class Product(NamedTuple):
    weight: str
    axis: int  # of the weight's output features
    port: int  # the op's operand that is the activation
    features: int  # the activation's axis that the op sums over


def products(graph: Graph, skipped: Collection[str]) -> dict[Op, Product]:
    """`skipped` are layer paths, or the names of parameters."""
    batched = from_batch(graph)
    weighted = downstream(graph.ops, (v.value for v in graph.variables.values() if v.is_weight)) - batched
    found = {}
    for op in graph.ops:
        for port, axis, features in _readings(op):
            x, matrix = op.args[port], op.args[1 - port]
            if x in batched and matrix in weighted and (behind := _behind(graph, matrix, axis, weighted)):
                names = (behind[0], *(call.path for call in op.scope))
                if not any(name_patterns.within(name, skipped) for name in names):
                    found[op] = Product(*behind, port, features % len(x.shape))
    return found


def _readings(op: Op) -> list[tuple[int, int, int]]:
    """The places that an activation may have, each with the other operand's output axis and its own summed one."""
    if has(op, Trait.CONVOLUTION):
        return [(0, int(op.kind.endswith("_transpose")), channel_axis(op))]
    if op.kind != "matmul":
        return []
    left, right = op.attrs["transpose_x"], op.attrs["transpose_y"]
    both = (0, int(not right), -1 - left), (1, int(left), right - 2)
    return [reading for reading in both if len(op.args[1 - reading[0]].shape) == 2]


def _behind(graph: Graph, value: Value, axis: int, weighted: Collection[Value]) -> tuple[str, int] | None:
    """The weight of which `value` is a transposed, masked or widened copy, and its axis that becomes `axis`."""
    while value not in graph.names:
        op = graph.producers[value]
        source = max((each for each in op.inputs if each in weighted), key=lambda each: each.numel)
        if op.kind == "transpose":
            axis = op.attrs["perm"][axis]
        elif source.numel != value.numel or source.shape[:2] != value.shape[:2]:
            return None
        value = source
    return graph.names[value], axis
