"""The layers that can be compressed, found by how the graph uses their weights."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Op, Value, name_patterns
from autostrategy.graph.ops import Trait, has, row_of
from autostrategy.graph.primitives.python import lines_with_products

SECTION = "compression_training"


class Site(NamedTuple):
    path: str  # what patterns are searched in
    kind: str  # "linear", "convolution", "embedding" or "norm"
    weight: str
    shape: tuple[int, ...]
    outputs: int  # the weight's axis of output features
    bias: str | None
    op: Op

    @property
    def inputs(self) -> int:
        return 1 - self.outputs


def site_of(graph: Graph, op: Op) -> Site | None:
    kind, scale, convolves = op.kind, row_of(op).scale, has(op, Trait.CONVOLUTION)
    if kind not in ("matmul", "embedding") and not convolves and scale is None:
        return None
    # A convolution in one dimension runs as one in two.
    weight = _before(graph, op.args[1], ("unsqueeze", "assign")) if convolves else op.args[scale or 1]
    if not (name := _weight(graph, weight)):
        return None
    path, shape = name.removesuffix(".weight"), weight.shape
    if scale is not None:
        return Site(path, "norm", name, shape, 0, _weight(graph, op.args[scale + 1]), op)
    if kind == "embedding":
        return Site(path, kind, name, shape, 0, None, op)
    if convolves:
        # A grouped transposed convolution has no axis of all its outputs, so its inputs stand in.
        axis = int(kind.endswith("_transpose") and op.attrs["groups"] == 1)
        return Site(path, "convolution", name, shape, axis, _bias(graph, op, shape[axis]), op)
    if len(shape) != 2:
        return None
    axis = 0 if op.attrs["transpose_y"] else 1
    return Site(path, "linear", name, shape, axis, _bias(graph, op, shape[axis]), op)


def _weight(graph: Graph, arg: Any) -> str | None:
    name = graph.names.get(arg) if isinstance(arg, Value) else None
    return name if name and graph.variables[name].is_weight else None


def _before(graph: Graph, value: Value, kinds: Collection[str]) -> Value:
    while (made := graph.producers.get(value)) and made.kind in kinds:
        value = made.args[0]
    return value


def _bias(graph: Graph, product: Op, width: int) -> str | None:
    users = graph.users.get(product.result, ())
    beyond = [user for op in users if op.kind == "squeeze" for user in graph.users.get(op.result, ())]
    for add in (*users, *beyond):
        for value in add.inputs if add.kind == "add" else ():
            source = _before(graph, value, ("reshape", "unsqueeze"))
            if (name := _weight(graph, source)) and source.numel == width:
                return name
    return None


class Sites:
    """A tied weight counts as what it is used as first."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._all: dict[str, Site] = {}
        for line in lines_with_products(graph):
            context.note(f"{SECTION}: {line}: the layers that run inside the eager region here are not compressed")
        for op in graph.ops:
            if site := site_of(graph, op):
                self._all.setdefault(site.path, site)

    def matching(self, wanted: Collection[str], kinds: Collection[str], field: str) -> list[Site]:
        paths = [path for path, site in self._all.items() if site.kind in kinds]
        what = f"{' or '.join(kinds)} layer"
        return [self._all[path] for path in name_patterns.select(wanted, paths, self._context.where(field), what)]

    def grouped(
        self, technique: str, groups: Mapping[str, Any], kinds: Collection[str], relates: bool = False
    ) -> Iterator[tuple[str, Any, list[list[Site]]]]:
        """Each group's field and settings, with the sites that each of its patterns adds."""
        owners: dict[str, str] = {}
        for name, group in groups.items():
            field, found = f"{SECTION}.{technique}.different_groups.{name}", []
            if group.related_modules and not relates:
                reason = "only row, head and channel pruning shrink other layers"
                self._context.no_effect(f"{field}.related_modules", reason)
            for pattern in group.modules:
                sites = self.matching([pattern], kinds, f"{field}.modules")
                if taken := next((site for site in sites if owners.get(site.path, name) != name), None):
                    raise StrategyError(
                        f"{self._context.where(f'{field}.modules')}: {taken.path} is in the group "
                        f"{owners[taken.path]} already; narrow the patterns of one of the two"
                    )
                found.append([site for site in sites if site.path not in owners])
                owners.update(dict.fromkeys((site.path for site in sites), name))
            yield field, group, found
