"""Models that skip an expert without tokens. A trace takes every expert to be busy, and then shows that it may."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.analysis import dce
from autostrategy.graph.experts import find_experts, names_in
from autostrategy.graph.experts.mixtures import ROUTERS
from autostrategy.graph.ir import flatten
from autostrategy.graph.outline import difference

Makers = Mapping[Value, Op]
OfCount = Callable[[float], Any]

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
}
_MOVES = ("assign", "detach", "reshape", "flatten", "squeeze", "unsqueeze", "slice", "gather", "gather_nd", "unbind")
_SCATTERS = ("index_add", "scatter", "scatter_nd_add", "index_put")
_COUNTS = (0, 1, 2, 1 << 30)
_FARTHEST = 64  # ops between a router and a count


def busy_answer(value: Value, makers: Makers) -> bool | None:
    """If a condition only asks whether an expert has any tokens, its value for one that has."""
    if (function := _of_count(value, makers)) is None:
        return None
    idle, *busy = (bool(function(count)) for count in _COUNTS)
    return None if idle in busy else not idle


def busy_experts(value: Value, makers: Makers) -> int | None:
    """If `value` lists the experts that have tokens, the number of all of them."""
    while (op := makers.get(value)) and (op.kind in _MOVES[:6] or op.kind == "cast" or _takes_all_rows(op)):
        value = op.args[0]
    if op is None or op.kind != "nonzero" or len(op.args[0].shape) != 1 or not op.args[0].is_static:
        return None
    return op.args[0].shape[0] if busy_answer(op.args[0], makers) else None


def _takes_all_rows(op: Op) -> bool:
    if op.kind in ("split", "split_with_num", "unbind", "unstack"):
        return len(op.results) == 1
    return op.kind == "slice" and 0 not in op.attrs["axes"]


def _of_count(value: Any, makers: Makers) -> OfCount | None:
    """The value as a function of a number of tokens."""
    if (op := makers.get(value)) is None or not op.args or type(op.args[0]) is not Value:
        return None
    if op.kind in ("numel", "shape", "shape64"):
        return None if op.args[0].is_static else lambda count: count
    if op.kind in ("sum", "any", "max", "bincount"):
        return (lambda count: count) if _is_routed(op, makers) else None
    if (inner := _of_count(op.args[0], makers)) is None:
        return None
    if op.kind in _COMPARISONS and (number := _number(op.args[1], makers)) is not None:
        return lambda count: _COMPARISONS[op.kind](inner(count), number)
    if op.kind in ("logical_not", "bitwise_not") and op.result.dtype == "bool":
        return lambda count: not inner(count)
    return inner if op.kind in (*_MOVES, "cast") else None


def _number(arg: Any, makers: Makers) -> Any:
    while (op := makers.get(arg)) and op.kind in ("cast", "assign", "detach"):
        arg = op.args[0]
    if op and op.kind.startswith("assign_value") and len(op.attrs["values"]) == 1:
        return op.attrs["values"][0]
    return arg.value if type(arg) is Const and not isinstance(arg.value, tuple) else None


def _is_routed(count: Op, makers: Makers) -> bool:
    waiting = [count]
    for op in waiting:
        if op.kind in ROUTERS:
            return True
        if len(waiting) < _FARTHEST:
            waiting += (makers[value] for value in op.inputs if value in makers)
    return False


def skipped_weights(busy: Graph, idle: Graph) -> frozenset[str] | None:
    """The listed experts' weights that only `busy` reads. None unless on no tokens it computes what `idle` does."""
    adds = [Counter((op.kind, op.source) for op in graph.ops if _adds_rows(op)) for graph in (busy, idle)]
    if adds[1] - adds[0] or any(map(_may_lose_rows, busy.ops)):
        return None
    first, second = _without_tokens(busy), _without_tokens(idle)
    if difference(first, second) or difference(second, first):
        return None
    read = {name for value, name in idle.names.items() if value in idle.users}
    weights = {name: v.value for name, v in busy.variables.items() if v.is_weight and v.value in busy.users}
    found = [mixture.family for mixture in find_experts(busy).mixtures]
    own = {name for family in found for name in names_in(family)}
    # The router's weights are idle too if all experts are, but they meet every token.
    others = [weights[name] for name in weights.keys() - read - own]
    if own <= read or not all(op.result.is_static for value in others for op in busy.users[value] if op.results):
        return None
    return frozenset(own.difference(read, *(family.stacks for family in found)))


def _adds_rows(op: Op) -> bool:
    return op.kind.removesuffix("_") in _SCATTERS and any(-1 in index.shape for index in flatten(op.args[1:2]))


def _may_lose_rows(op: Op) -> bool:
    """Squeezing takes the axis of the rows away if there is just one, and the model may have code for that."""
    return op.kind == "squeeze" and -1 in op.args[0].shape and getattr(op.args[1], "value", None) == ()


def _without_tokens(graph: Graph) -> Graph:
    same: dict[Value, Value] = {}
    zeros: set[Value] = set()
    ops = []
    for op in graph.ops:
        op = op.reading(lambda value: same.get(value, value))
        terms = [value for value in op.args if value not in zeros] if op.kind.removesuffix("_") == "add" else ()
        if _adds_rows(op):
            same[op.result] = op.args[0]
        elif op.kind.removesuffix("_") == "add" and len(terms) < 2 and op.args[0].shape == op.args[1].shape:
            same[op.result] = (terms or op.args)[0]
        else:
            zeros.update(op.results if _makes_zeros(op) else ())
            ops.append(op)
    outputs = {name: out._replace(value=same.get(out.value, out.value)) for name, out in graph.outputs.items()}
    return dce(graph.replace(ops=tuple(ops), outputs=outputs))


def _makes_zeros(op: Op) -> bool:
    if op.kind == "full_like":
        return type(op.args[1]) is Const and op.args[1].value == 0
    return op.kind == "full" and op.attrs["value"] == 0
