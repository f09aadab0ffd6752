"""The two ways to run an attention on a split sequence, and the choice between them.

Ranks either exchange their positions for some of the heads, or keep their queries and gather all keys and values.
"""

import math
from typing import NamedTuple

import paddle

from autostrategy.compiler.pass_manager import Context
from autostrategy.graph import Graph, Mesh, Op, Value
from autostrategy.graph.ops import FactorKind, operands, ports
from autostrategy.graph.primitives.context import Places

from .layouts import Dealt, Way, factors, way_through
from .sequences import PRODUCTS, is_fused_attention

_LONGEST = 96  # of the paths from the scores to the values
_RESTATES = "transpose reshape flatten squeeze unsqueeze expand tile repeat_interleave cast scale assign".split()


class Plan(NamedTuple):
    ways: dict[Op, Way]
    gathers_keys: bool


def earlier_form(graph: Graph, value: Value, layout: Dealt | None) -> tuple[Op, Way | None] | None:
    """The op that only turns or repeats its operand, if ranks can send that instead and run the op afterwards."""
    op = graph.producers.get(value)
    if op is None or op.primitive or op.kind not in _RESTATES or len(op.inputs) != 1 or op.args[0] is not op.inputs[0]:
        return None
    way = layout and way_through(op, len(operands(op)), layout)
    is_able = layout is None or (way and way.layouts[0])
    if not is_able or not op.args[0].is_static:
        return None
    # A cast to low precision may follow a repeat that has made the tensor larger still.
    source = _sent_form(graph, op.args[0], way and way.layouts[0]) if op.kind == "cast" else op.args[0]
    return (op, way) if source.nbytes <= value.nbytes else None


def _sent_form(graph: Graph, value: Value, layout: Dealt | None) -> Value:
    while found := earlier_form(graph, value, layout):
        value, layout = found[0].args[0], found[1] and found[1].layouts[0]
    return value


class Attentions:
    def __init__(self, graph: Graph, active: set[Value], mesh: Mesh) -> None:
        self._graph, self._active, self._mesh = graph, active, mesh
        self._order = {op: index for index, op in enumerate(graph.ops)}

    def plan(self, op: Op, by_query: Way | None) -> Plan | None:
        """For the op that scores, the way that sends less."""
        ways = (self._followed(op, way) for way in (*self._by_heads(op), by_query) if way)
        plans = [
            Plan(each, not any(layout and layout.is_heads for layout in each[op].layouts)) for each in ways if each
        ]
        return min(plans, key=self._sent, default=None)

    def _by_heads(self, op: Op) -> list[Way]:
        """With a group of heads that share their keys kept together, and then with none."""
        keys, ranks = operands(op)[1], self._mesh.cp * self._mesh.mp
        shared = [each.dims[0] for each in factors(op) if each.kind is FactorKind.PASSED and all(each.dims[:2])]
        # Samples come before heads, and a mask may differ between them.
        heads = next((dim for dim in reversed(shared) if dim and (dim.axis or len(keys.shape) == 3)), None)
        if heads is None:
            return []
        repeats = (
            heads.length // keys.shape[2]
            if is_fused_attention(op)
            else max(value.numel // _sent_form(self._graph, value, None).numel for value in op.inputs)
        )
        sizes = (group for group in dict.fromkeys((repeats, 1)) if not heads.length % (group * ranks))
        layouts = (Dealt(heads.axis, Places(n := heads.length // group, n), group, is_heads=True) for group in sizes)
        return [way for layout in layouts if (way := way_through(op, 0, layout))]

    def _followed(self, first: Op, way: Way) -> dict[Op, Way] | None:
        """Up to the product with the values. None if an op between does not allow it."""
        graph, ways = self._graph, {first: way}
        if is_fused_attention(first):
            return ways
        layouts = _results(first, way)
        waiting = {user for value in layouts for user in graph.users.get(value, ())}
        while waiting and len(ways) < _LONGEST:
            waiting.remove(op := min(waiting, key=self._order.__getitem__))
            port, value = next((port, value) for port, value in enumerate(operands(op)) if value in layouts)
            if not op.results:
                continue
            if (found := way_through(op, port, layouts[value])) is None or found.is_summed:
                return None
            ways[op] = found
            if op.kind in PRODUCTS:
                return ways
            layouts |= _results(op, found)
            waiting |= {user for value in op.results for user in graph.users.get(value, ())}
        return None

    def _sent(self, plan: Plan) -> float:
        """In an update, by all ranks. Keys and values are gathered again for backward, and their gradients summed."""
        made = {value for op in plan.ways for value in op.results}
        given = {
            value: layout
            for op, way in plan.ways.items()
            for value, layout in zip(operands(op), way.layouts)
            if value in self._active and value not in made
        }
        if plan.gathers_keys:
            return 3 * sum(_sent_form(self._graph, v, None).nbytes for v, layout in given.items() if layout is None)
        arriving = sum(_sent_form(self._graph, value, layout).nbytes for value, layout in given.items())
        return 2 * (arriving + list(plan.ways)[-1].result.nbytes) / self._mesh.cp


def _results(op: Op, way: Way) -> dict[Value, Dealt]:
    return {value: layout for value, layout in zip(ports(op), way.layouts) if layout and value in op.results}


def with_enough_keys(graph: Graph, context: Context) -> Graph:
    """A kernel that the model calls can be divided only by heads, so shared keys are repeated until they divide."""
    rewriter, ranks, is_changed = context.rewriter(graph), context.mesh.cp * context.mesh.mp, False
    for op in rewriter:
        heads, shared = (op.args[0].shape[2], op.args[1].shape[2]) if op.results and is_fused_attention(op) else (1, 1)
        if shared % ranks and not heads % (wanted := math.lcm(shared, ranks)):
            repeated = (rewriter.call(paddle.repeat_interleave, value, wanted // shared, 2) for value in op.args[1:3])
            op, is_changed = op.replace(args=(op.args[0], *repeated, *op.args[3:])), True
        rewriter.keep(op)
    return rewriter.finish() if is_changed else graph
