"""A fusion is a table of patterns, each with the function that replaces it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from autostrategy.backend.lower import gpu_fusions
from autostrategy.compiler.pass_manager import Context, Pass
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value
from autostrategy.graph.analysis import from_batch, requires_grad
from autostrategy.graph.binding import hinted
from autostrategy.graph.dtypes import LOW_PRECISION

from .kernel import Kernel
from .patterns import Found, matches, region, unwidened

_FLOATS = ("float32", *LOW_PRECISION)
# Paddle passes over fewer in the time that it takes to leave its program for a kernel.
FEWEST_ELEMENTS = 1 << 16


def is_dense(*args: Any) -> bool:
    """Whether these are tensors that the kernels take."""
    return all(type(arg) is Value and arg.dtype in _FLOATS and arg.is_static and arg.numel for arg in args)


def is_large(value: Value, times: int = 1) -> bool:
    """Whether a kernel that only passes over it is faster than Paddle's op."""
    return hinted(value.numel) >= FEWEST_ELEMENTS * max(times, 1)


def is_gpu_dense(*args: Any) -> bool:
    """Whether these are tensors of one type that Paddle's fused GPU ops take."""
    return is_dense(*args) and len({arg.dtype for arg in args}) == 1


class Facts:
    """What replacements ask about a graph, worked out once."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.returned = {output.value for output in graph.outputs.values()}

    @cached_property
    def positions(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.graph.ops)}

    @cached_property
    def from_batch(self) -> set[Value]:
        return from_batch(self.graph)

    @cached_property
    def requires_grad(self) -> set[Value]:
        return requires_grad(self.graph)


class Match:
    def __init__(self, found: Found, facts: Facts) -> None:
        self.facts, self.graph = facts, facts.graph
        self.root, self.ops, self._names = found.ops[0], found.ops, found.names

    def __getitem__(self, name: str) -> Any:
        """None for a name in an alternative that was not taken."""
        return self._names.get(name)

    def maker(self, name: str) -> Op:
        return self.graph.producers[self[name]]

    def is_inner(self, *values: Value) -> bool:
        """Whether nothing outside the match reads these values."""
        readers = (user for value in values for user in self.graph.users.get(value, ()))
        return self.facts.returned.isdisjoint(values) and all(reader in self.ops for reader in readers)

    def is_closed(self) -> bool:
        """Whether the inner ops go once the root is replaced. Those with several results are left to the rule."""
        inner = (op.result for op in self.ops[1:] if len(op.results) == 1)
        return self.is_inner(*inner) and all(region(op) == region(self.root) for op in self.ops)

    def fused(self, primitive: Primitive, args: Sequence[Any], outs: Sequence[Any] | None = None, **attrs: Any) -> Op:
        """An op in the root's place, which by default defines the root's results."""
        outs = self.root.outs if outs is None else tuple(outs)
        origin = self.facts.context.running
        if isinstance(primitive, Kernel):
            args = [unwidened(arg, self.root, self.graph) for arg in args]
        return self.root.replace(
            kind=primitive.kind, impl=primitive, args=tuple(args), outs=outs, attrs=attrs, origin=origin
        )

    def called(self, function: Callable[..., Any], *args: Any) -> list[Op]:
        """The ops of a Paddle function in the root's place. The last one's first result is the root's."""
        rewriter = self.facts.context.rewriter(self.graph)
        rewriter.at(self.root)
        rewriter.call(function, *args)
        *others, last = rewriter.ops
        return [*others, last.replace(outs=(self.root.result, *last.outs[1:]))]


# A pattern, and a function that gives the ops to put in the place of its last op, or None to leave it.
Rule = tuple[Any, Callable[[Match], Op | list[Op] | None]]


class Fusion(Pass):
    phase = "select"
    fusion = True
    sections = ("fused_passes",)
    rules: ClassVar[Sequence[Rule]] = ()  # tried in order
    gpu_rules: ClassVar[Sequence[Rule]] = ()

    def enabled(self, mesh: Mesh) -> bool:
        return False  # fused_passes_list decides

    def apply(self, graph: Graph, context: Context) -> Graph:
        result = self.rewrite(graph, context)
        if result is graph and (graph.training or context.optimizer is None):
            for name in self.config.fused_passes_list if self.config else ():
                if name in (self.name, *self.aliases):
                    which = name if name == self.name else f"{self.name}, named as {name},"
                    place = context.where("fused_passes.fused_passes_list")
                    context.note(f"{place}: {which} matches nothing in this model on the {context.device}")
        return result

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        """Returns `graph` itself if nothing matches."""
        return rewritten(graph, context, {"cpu": self.rules, "gpu": self.gpu_rules}.get(context.device, ()))


class KernelFusion(Fusion):
    """On the CPU its ops are kernels, which read and write any precision, so its patterns look through casts."""

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        return (
            rewritten(graph, context, self.rules, True) if context.device == "cpu" else super().rewrite(graph, context)
        )


def rewritten(graph: Graph, context: Context, rules: Sequence[Rule], through_casts: bool = False) -> Graph:
    facts = Facts(graph, context)
    replaced: dict[Op, list[Op]] = {}
    taken: set[Op] = set()
    for root in reversed(graph.ops):  # from the end, a long pattern is met before its parts
        if root not in taken and (hit := _first(rules, root, facts, through_casts)):
            match, ops = hit
            defined = {value for op in ops for value in op.results}
            inner = [op for op in match.ops[1:] if not defined.isdisjoint(op.results)]
            replaced.update({root: ops} | {op: [] for op in inner})
            taken.update(match.ops)
    if not replaced:
        return graph
    return graph.replace(ops=tuple(new for op in graph.ops for new in replaced.get(op, [op])))


def _first(rules: Sequence[Rule], root: Op, facts: Facts, through_casts: bool) -> tuple[Match, list[Op]] | None:
    for pattern, replace in rules:
        for found in matches(pattern, root, facts.graph, through_casts):
            match = Match(found, facts)
            if match.is_closed() and (ops := replace(match)) is not None:
                ops = ops if isinstance(ops, list) else [ops]
                if all(map(gpu_fusions.can_run, ops)):
                    return match, ops
    return None
