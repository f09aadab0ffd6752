"""Finding what a model computes from positions and constants alone, such as rotary angles."""

from collections.abc import Collection, Iterable

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import live_ops
from autostrategy.graph.ops import Trait, has


def positional_ops(graph: Graph, frozen: Collection[str]) -> set[Op]:
    """The ops that no weight and no float array of the batch reaches. bfloat16 cannot even hold the position 257."""
    inputs = [value for value, feed in graph.feeds.items() if feed.kind == "batch" and value.is_float]
    weights = {name: variable.value for name, variable in graph.variables.items() if variable.is_weight}
    plain = _unreached(graph, [*inputs, *weights.values()])
    # Some models keep their frequencies in a frozen parameter. It counts as a constant where it meets positions.
    others = (value for name, value in weights.items() if name not in frozen or value.numel not in value.shape)
    candidates = _unreached(graph, [*inputs, *others])
    positions = {value for op in plain if not has(op, Trait.FILLS) for value in op.results}
    meetings = (value for op in candidates if not positions.isdisjoint(op.inputs) for value in op.results)
    return {*plain, *live_ops(candidates, meetings, effects=False)}


def _unreached(graph: Graph, sources: Iterable[Value]) -> list[Op]:
    """Integers are exact wherever they come from, so only floats pass a source on."""
    reached, ops = set(sources), []
    for op in graph.ops:
        if has(op, Trait.FILLS) or reached.isdisjoint(op.inputs):
            ops.append(op)
        else:
            reached.update(value for value in op.results if value.is_float)
    return ops
