"""What each forward op will cost once it is differentiated."""

from typing import NamedTuple

from autostrategy.cost.model import work, work_of
from autostrategy.graph import Graph, Mesh, Op
from autostrategy.graph.analysis import flops, from_batch, requires_grad
from autostrategy.graph.bounds import bounded

_UNFUSED_GRADIENT = 1.5  # the gradient of an op without a product reads one more tensor than the op


class Cost(NamedTuple):
    forward: float
    backward: float  # the input gradients
    weight: float


def costs(graph: Graph, mesh: Mesh) -> dict[Op, Cost]:
    """Ops behind frozen weights have no gradient, so their stage can take more of them."""
    on_path, activations = requires_grad(graph), from_batch(graph)
    found = {}
    for op, priced in zip(graph.ops, bounded(graph).ops):
        forward, wanted = work_of(priced, graph, mesh), on_path.intersection(op.inputs)
        inputs = len(wanted & activations)
        if flops(op):
            found[op] = Cost(forward, forward * min(inputs, 2), forward * (len(wanted) > inputs))
        elif inputs:
            found[op] = Cost(forward, forward * _UNFUSED_GRADIENT, 0.0)
        else:
            found[op] = Cost(forward, 0.0, work(0, sum(v.nbytes for v in (*op.inputs, *op.results))) * bool(wanted))
    return found


def runtimes(graph: Graph, mesh: Mesh) -> tuple[float, float, float]:
    """The times of all forwards, input gradients and weight gradients, with the first as 1."""
    each = costs(graph, mesh).values()
    forward, backward, weight = (sum(cost[part] for cost in each) for part in range(3))
    return (1.0, round(backward / forward, 2), round(weight / forward, 2)) if forward else (1.0, 1.0, 1.0)
