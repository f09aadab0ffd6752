"""Which weights a graph trains.

In an eager loop the optimizer leaves a weight alone until its first gradient. After that `clear_grad()` leaves zeros
behind, so the weight decays and keeps its momentum even in updates that do not use it.
"""

from collections.abc import Collection, Mapping

from autostrategy.backend.state.weights import Weight
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Op, Value, Variable
from autostrategy.graph.analysis import differentiable
from autostrategy.graph.primitives.python import EAGER_REGION, UNUSED, regions_of


def reached(graph: Graph, offered: Collection[str]) -> frozenset[str]:
    """Those of the `offered` weights to which the loss may give a gradient."""
    loss = graph.outputs["loss"].value
    if loss.numel != 1 or not loss.is_float:
        raise ModelError(
            f"the loss is {loss.dtype}{list(loss.shape)}, but must be one float; reduce it with mean() or sum()"
        )
    names = {variable.value: name for name, variable in graph.variables.items() if name in offered}
    found = frozenset(names[value] for value in differentiable(graph.ops, names, loss) if value in names)
    if not found:
        raise ModelError(
            "the loss depends on none of the optimizer's trainable parameters; give the optimizer this "
            "model's parameters, and check stop_gradient and detach()"
        )
    return found


def conditional(graph: Graph, names: Collection[str]) -> frozenset[str]:
    """Those of `names` that only eager regions read, and as the model's own weights, and of experts it may skip."""
    inputs = (about for region in regions_of(graph) for part in region.parts for about in part.inputs)
    skippable = graph.assumes.skippable if graph.assumes else frozenset()
    return skippable.intersection(names).union(
        about.key
        for about in inputs
        if about.is_weight
        and about.key in names
        and all(op.impl is EAGER_REGION for op in graph.users[graph.variables[about.key].value])
    )


def with_unused(graph: Graph, weights: Mapping[str, Weight]) -> Graph:
    """The graph with a reader for each of these weights, so that they have a place among the others."""
    if not weights:
        return graph
    added = {name: Variable(Value(each.shape, each.dtype), is_weight=True) for name, each in weights.items()}
    variables = added | dict(graph.variables)
    ops = (Op(UNUSED.kind, (variables[name].value,), (), {}, UNUSED) for name in weights)
    return graph.replace(ops=(*graph.ops, *ops), variables=variables)
