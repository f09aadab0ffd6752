"""The patterns by which a strategy names parts of a model.

A pattern is a regular expression that is searched in the paths of `named_sublayers()`, and `*` alone means all.
A static script has no such paths, so there it is searched in the names of the parameters. `place` is the field
that holds the patterns, from `context.where`. Evaluation may skip layers that training runs, so a pass that sees
both should look its patterns up under `context.decide`.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from autostrategy.errors import StrategyError
from autostrategy.graph.ir import Graph


def matches(pattern: str, name: str) -> bool:
    return pattern == "*" or re.search(pattern, name) is not None


def select(patterns: Iterable[str], names: Collection[str], place: str, what: str = "layer") -> list[str]:
    """The names that a pattern matches, in their order. A pattern that matches none is an error."""
    found: set[str] = set()
    for pattern in patterns:
        matched = [name for name in names if matches(pattern, name)]
        if not matched:
            near = difflib.get_close_matches(re.sub(r"[\\^$*]", "", pattern), names, 4, 0)
            advice = f"the nearest are {', '.join(near)}" if near else "the model has none, so remove the pattern"
            raise StrategyError(f"{place}: {pattern!r} matches no {what}; {advice}")
        found.update(matched)
    return [name for name in names if name in found]


def has_layers(graph: Graph) -> bool:
    """Whether the graph is a Layer's, whose outermost call has the empty path."""
    return any(op.scope and not op.scope[0].path for op in graph.ops)


def lineage(path: str) -> Iterator[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    parts = path.split(".") if path else []
    return (".".join(parts[: depth + 1]) for depth in range(len(parts)))


def layer_paths(graph: Graph) -> list[str]:
    """The layers that compute something or hold a tensor, and the containers above them."""
    called = dict.fromkeys(call.path for op in graph.ops for call in op.scope)
    owners = (name.rpartition(".")[0] for name in graph.variables)
    return list(dict.fromkeys(above for path in (*called, *owners) for above in lineage(path)))


def find(graph: Graph, patterns: Iterable[str], place: str) -> list[str]:
    """The layer paths that the patterns match, or in a static script the parameter names."""
    if has_layers(graph):
        return select(patterns, layer_paths(graph), place)
    return select(patterns, graph.variables, place, "parameter")


def within(path: str, found: Collection[str]) -> bool:
    """Whether a layer or a weight is one of `found`, or belongs to a layer that is."""
    return any(above in found for above in lineage(path))
