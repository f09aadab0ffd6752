"""Which axis of each activation counts positions: that of an attention's queries or keys, wherever it leads."""

from collections import deque

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import downstream, from_batch
from autostrategy.graph.ops import FactorKind, Trait, has, operands, ports

from .layouts import Dealt, along, factors, way_through

PRODUCTS = ("matmul", "bmm", "einsum")
_LONGEST = 24  # of the paths from a product to its softmax


def activations(graph: Graph) -> set[Value]:
    """What follows from both the batch and the weights. Ids, masks and labels are small enough to stay whole."""
    weights = (variable.value for variable in graph.variables.values() if variable.is_weight)
    return from_batch(graph) & downstream(graph.ops, weights)


def is_fused_attention(op: Op) -> bool:
    return has(op, Trait.HOST_STATE) and len(op.result.shape) == 4 and "packed" not in op.kind


def is_scoring(op: Op, graph: Graph, active: set[Value]) -> bool:
    """Whether it multiplies queries by keys."""
    if op.kind not in PRODUCTS or len(op.inputs) != 2 or not active.issuperset(op.inputs) or len(op.result.shape) < 3:
        return False
    front = {op}
    for _ in range(_LONGEST):
        front = {user for each in front for user in graph.users.get(each.result, ()) if user.results}
        front = {user for user in front if user.kind not in PRODUCTS and user.result.numel >= op.result.numel}
        if any(user.kind.startswith("softmax") for user in front):
            return True
    return False


def own_positions(op: Op, port: int) -> Dealt | None:
    """Of one factor of a product, the last axis that reaches the result and that the other factor lacks."""
    own = (each.dims for each in factors(op) if each.kind is FactorKind.PASSED)
    axes = [dim.axis for dims in own if (dim := dims[port]) and not dims[1 - port]]
    return along(operands(op)[port], axes[-1]) if axes else None


def sequences(graph: Graph, active: set[Value]) -> dict[Value, Dealt]:
    """Without attention, the sequence is the second axis of the batch's ids, or of its arrays of three axes."""
    found: dict[Value, Dealt] = {}
    for op in graph.ops:
        if is_fused_attention(op):
            found |= {value: along(value, 1) for value in (*op.args[:3], op.result)}
        elif is_scoring(op, graph, active):
            found |= {value: layout for port, value in enumerate(op.inputs) if (layout := own_positions(op, port))}
    if not found:
        fed = (value for value, feed in graph.feeds.items() if feed.kind == "batch" and value.is_static)
        found = {value: along(value, 1) for value in fed if len(value.shape) == 2 + value.is_float}
    waiting = deque(found)
    while waiting:
        value = waiting.popleft()
        for op in filter(None, (graph.producers.get(value), *graph.users.get(value, ()))):
            way = way_through(op, ports(op).index(value), found[value])
            for other, layout in zip(ports(op), way.layouts if way and not way.is_summed else ()):
                if layout and other in active and other not in found:
                    found[other] = layout
                    waiting.append(other)
    return found
