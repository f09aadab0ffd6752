"""Patterns over a graph's ops.

A pattern is one of
    op("add", "x", op("relu", "y"))   the result of an op, whose leading operands match in turn
    "x"                               anything, which gets this name; a name used twice means one value
    either(a, b)                      the first that leads to a replacement
    named("x", a)                     what `a` matches, under a name
    (a, b)                            a list of operands
    a function                        an operand for which it returns true

A search may look through casts. One cast may then stand between any two ops, and a name is given to what was widened.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.annotation import EXCLUDED, RECOMPUTE
from autostrategy.graph.dtypes import LOW_PRECISION

_COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True)
class Node:
    kinds: tuple[str, ...]
    args: tuple[Any, ...]
    attrs: Mapping[str, Any]
    result: int


@dataclass(frozen=True)
class Either:
    options: tuple[Any, ...]


@dataclass(frozen=True)
class Named:
    name: str
    pattern: Any


class Found(NamedTuple):
    names: Mapping[str, Any]
    ops: tuple[Op, ...]
    through_casts: bool = False


def op(kinds: str, *args: Any, result: int = 0, **attrs: Any) -> Node:
    """`kinds` are separated by spaces; none means any op. `attrs` must be equal."""
    return Node(tuple(kinds.split()), args, attrs, result)


def either(*options: Any) -> Either:
    return Either(options)


def named(name: str, pattern: Any) -> Named:
    return Named(name, pattern)


def maybe_cast(pattern: Any) -> Either:
    return either(op("cast", pattern), pattern)


def number(value: float | None = None) -> Callable[[Any], bool]:
    """A constant number, or this one."""
    return lambda arg: type(arg) is Const and not isinstance(arg.value, tuple) and value in (None, arg.value)


def kind_of(item: Op) -> str:
    """An op that Paddle runs in place is as pure as any other in a graph."""
    return item.kind if item.primitive else item.kind.removesuffix("_")


def region(item: Op) -> tuple[Any, ...]:
    """Ops are fused only with others of their stage, role and recomputed segment."""
    return item.stage, item.role, item.marks.get(RECOMPUTE), item.marks.get(EXCLUDED)


def is_precision_cast(item: Op) -> bool:
    """Whether it goes from float32 to float16 or bfloat16, or back."""
    if item.kind != "cast" or type(item.args[0]) is not Value:
        return False
    return any({item.args[0].dtype, item.result.dtype} == {"float32", low} for low in LOW_PRECISION)


def _cast_of(arg: Any, reader: Op, graph: Graph) -> Op | None:
    maker = graph.producers.get(arg) if type(arg) is Value else None
    return maker if maker and is_precision_cast(maker) and region(maker) == region(reader) else None


def unwidened(arg: Any, reader: Op, graph: Graph) -> Any:
    """The same numbers, in low precision if they were cast from it."""
    cast = _cast_of(arg, reader, graph)
    return cast.args[0] if cast and arg.dtype == "float32" else arg


def matches(pattern: Any, root: Op, graph: Graph, through_casts: bool = False) -> Iterator[Found]:
    """Every way in which `root` is the last op of `pattern`."""
    if isinstance(pattern, Either):
        for option in pattern.options:
            yield from matches(option, root, graph, through_casts)
    else:
        yield from _op(pattern, root, Found({}, (), through_casts), graph)


def _op(node: Node, item: Op, found: Found, graph: Graph) -> Iterator[Found]:
    if node.kinds and kind_of(item) not in node.kinds:
        return
    if len(item.args) < len(node.args) or any(item.attrs.get(key) != value for key, value in node.attrs.items()):
        return
    found = found._replace(ops=(*found.ops, item))
    yield from _each(node.args, item.args, found, graph)
    if kind_of(item) in _COMMUTATIVE:
        yield from _each(node.args, item.args[::-1], found, graph)


def _each(patterns: Sequence[Any], args: Sequence[Any], found: Found, graph: Graph) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _arg(patterns[0], args[0], found, graph):
        yield from _each(patterns[1:], args[1:], more, graph)


def _named(name: str, arg: Any, found: Found) -> Iterator[Found]:
    if found.names.get(name, arg) == arg:
        yield found._replace(names={**found.names, name: arg})


def _arg(pattern: Any, arg: Any, found: Found, graph: Graph) -> Iterator[Found]:
    cast = _cast_of(arg, found.ops[0], graph) if found.through_casts else None
    if isinstance(pattern, str):
        yield from _named(pattern, unwidened(arg, found.ops[0], graph) if cast else arg, found)
    elif isinstance(pattern, Named):
        for more in _named(pattern.name, cast.args[0] if cast else arg, found):
            yield from _arg(pattern.pattern, arg, more, graph)
    elif isinstance(pattern, Either):
        for option in pattern.options:
            yield from _arg(option, arg, found, graph)
    elif isinstance(pattern, Node):
        if cast:
            arg, found = cast.args[0], found._replace(ops=(*found.ops, cast))
        producer = graph.producers.get(arg)
        # Two casts in a row are the model's own rounding.
        if producer and producer.results.index(arg) == pattern.result and not (cast and is_precision_cast(producer)):
            yield from _op(pattern, producer, found, graph)
    elif isinstance(pattern, tuple):
        if isinstance(arg, tuple) and len(arg) == len(pattern):
            yield from _each(pattern, arg, found, graph)
    elif pattern(arg):
        yield found
