"""The sets of weights that may be experts: those of numbered layers that are alike, and stacked ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autostrategy.graph.ir import Const, Graph, Op, Value
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.ops.rules import axes_of, slice_bounds

_NUMBER = re.compile(r"\d+(?=\.|$)")
_VIEWS = ("reshape", "unsqueeze", "squeeze", "flatten", "cast", "assign", "expand", "detach")


class Family(NamedTuple):
    """A list has `columns`, each with one weight's name in every expert. Otherwise there are `stacks`."""

    name: str
    owner: str  # the path of a layer that holds them, and their router
    size: int
    columns: tuple[tuple[str, ...], ...] = ()
    stacks: tuple[str, ...] = ()


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def lists(graph: Graph) -> Iterator[Family]:
    """As in `experts.3.up.weight` and `expert3.weight`. Two lists in one layer, as in `up.3` and `down.3`, are one."""
    found: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in (name for name, variable in graph.variables.items() if variable.is_weight):
        for number in _NUMBER.finditer(name):
            found[name[: number.start()]][name[number.end() :]][int(number[0])] = name
    alike: dict[tuple[str, int], dict[str, list[tuple[str, ...]]]] = defaultdict(dict)
    for prefix, by_rest in found.items():
        columns = [tuple(name for _, name in sorted(column.items())) for column in by_rest.values()]
        types = ({(v.shape, v.dtype) for v in (graph.variables[name].value for name in each)} for each in columns)
        if len({frozenset(each) for each in by_rest.values()}) == 1 and all(len(each) == 1 for each in types):
            alike[_parent(prefix.removesuffix(".")), len(columns[0])][prefix.removesuffix(".")] = columns
    for (owner, size), by_list in alike.items():
        if size > 1:
            yield Family(
                " and ".join(by_list) or "the model", owner, size, tuple(c for each in by_list.values() for c in each)
            )


def unlike_lists(graph: Graph, keys: Mapping[str, str]) -> Iterator[str]:
    """Why numbered layers with weights of the same names are no family. `keys` gives the weight of each key."""
    columns: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in (key for key, name in keys.items() if name in graph.variables):
        for number in _NUMBER.finditer(key):
            columns[key[: number.start()], key[number.end() :]].append(key)
    for (prefix, rest), (first, *others) in columns.items():
        for key in others if prefix and rest.count(".") > 1 else ():  # else they are the layers of a plain stack
            if keys[key] == keys[first]:
                yield f"{key} is tied to {first}, and experts on different ranks cannot share a weight"
            elif graph.variables[keys[key]].value.shape != graph.variables[keys[first]].value.shape:
                yield f"{key} has another shape than {first}, and experts must be alike"


def stacks(graph: Graph) -> Iterator[Family]:
    """The weights of one layer that are alike in their first dimension, where one of them holds matrices."""
    found: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name, variable in graph.variables.items():
        value = variable.value
        is_filter = any(has(op, Trait.CONVOLUTION) for op in readers(graph, value))
        if variable.is_weight and value.shape and value.shape[0] > 1 and value in graph.users and not is_filter:
            found[_parent(name), value.shape[0]].append(name)
    for (layer, size), names in found.items():
        if any(len(graph.variables[name].value.shape) == 3 for name in names):
            yield Family(layer or names[0], _parent(layer), size, stacks=tuple(names))


def readers(graph: Graph, weight: Value) -> Iterator[Op]:
    """Those of its casts stand for the casts."""
    for op in graph.users.get(weight, ()):
        yield from readers(graph, op.result) if op.kind == "cast" else [op]


def slices(graph: Graph, stack: Value) -> Iterator[tuple[int, Value]]:
    """The values that are one expert's part of a stack, each after that expert's number."""
    size = stack.shape[0]
    for op in readers(graph, stack):
        if op.primitive or type(op.args[0]) is not Value or op.args[0].shape != stack.shape or not op.results:
            continue
        if op.result.numel * size != stack.numel or not op.result.is_static:
            continue
        if op.kind in ("unbind", "unstack", "split", "split_with_num"):
            is_first = axes_of(op, -1 if op.kind.startswith("split") else "axis") == [0]
            yield from enumerate(op.results if is_first and len(op.results) == size else ())
        elif op.kind == "slice" and (span := slice_bounds(op).get(0)) and span.length == 1:
            yield span.start, op.result
        elif (index := _index(op, graph)) is not None:
            yield index % size, op.result


def _index(op: Op, graph: Graph) -> int | None:
    """Of an op that takes one fixed place along its first operand's first axis."""
    where: Any = {"gather": 2, "index_select": "axis"}.get(op.kind)
    if op.kind != "gather_nd" and (where is None or axes_of(op, where) != [0]):
        return None
    index = op.args[1]
    while (maker := graph.producers.get(index)) and maker.kind in _VIEWS:
        index = maker.args[0]
    if maker and maker.kind.startswith("assign_value") and len(maker.attrs["values"]) == 1:
        return int(maker.attrs["values"][0])
    return int(index.value) if type(index) is Const and not isinstance(index.value, tuple) else None
