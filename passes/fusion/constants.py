"""Computing once what a model computes again in every layer or every update, such as masks and rotary tables."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import paddle

from autostrategy.backend.lower import executor
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.graph import Const, Graph, Op, Primitive, Value
from autostrategy.graph.binding import bound, is_symbolic
from autostrategy.graph.ir import DETACH, map_args
from autostrategy.graph.symbols import Binding

from .base import Facts, Fusion
from .patterns import kind_of, region

# Ops whose results follow from their operands. Any other might draw numbers, print or call Python.
_PURE = frozenset(
    "full full_like full_with_tensor assign assign_value arange linspace eye tril triu cast reshape flatten squeeze "
    "unsqueeze transpose expand tile concat stack slice split split_with_num flip roll gather index_select where "
    "masked_fill repeat_interleave scale add subtract multiply divide floor_divide remainder pow elementwise_pow "
    "maximum minimum clip abs exp log sqrt rsqrt square reciprocal sin cos floor cumsum sum mean matmul equal "
    "not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_not bitwise_not".split()
)
_LARGEST = 1 << 22  # bytes; a constant stays in memory as long as its plan


def _is_pure(op: Op) -> bool:
    return op.primitive is None and kind_of(op) in _PURE and all(value.is_static for value in op.results)


def _signature(op: Op) -> Hashable:
    return op.impl, op.args, map_args(op.outs, lambda value: (value.shape, value.dtype, value.sharding))


def _only_copies(op: Op, graph: Graph) -> bool:
    """Libraries cast to float32 for the sake of amp, and in a static graph that is a copy even of a float32 tensor."""
    maker = graph.producers.get(op.args[0]) if op.kind == "cast" else None
    if maker is None or region(maker) != region(op):
        return False
    return all(getattr(op.args[0], name) == getattr(op.result, name) for name in ("dtype", "sharding", "on_host"))


@register_pass("share_subexpressions")
class ShareSubexpressions(Fusion):
    aliases = ("common_subexpression_elimination_pass",)
    after = ("folded_constants",)
    provides = ("constants",)

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        rewriter = context.rewriter(graph)
        # Sharing what follows from a weight would keep a copy of it that sharding means to drop.
        weighty = {variable.value for variable in graph.variables.values() if variable.is_weight}
        first: dict[Hashable, Op] = {}
        returned = Facts(graph, context).returned
        for op in rewriter:
            if _only_copies(op, graph) and op.result not in returned:
                rewriter.replace(op.result, op.args[0])
                continue
            is_shared = _is_pure(op) and weighty.isdisjoint(op.inputs)
            earlier = first.setdefault((_signature(op), region(op)), op) if is_shared else op
            if earlier is op:
                rewriter.keep(op)
            for old, new in zip(op.results, earlier.results) if earlier is not op else ():
                rewriter.replace(old, new)
        return rewriter.finish() if len(rewriter.ops) < len(graph.ops) else graph


class _Constant:
    """Computed when it is first needed, so a dry run allocates nothing."""

    def __init__(self, value: Value, makers: dict[Value, Op]) -> None:
        self.value, self.makers = value, makers

    @cached_property
    def ops(self) -> list[Op]:
        wanted, ops = {self.value}, []
        for op in reversed(dict.fromkeys(self.makers.values())):
            if not wanted.isdisjoint(op.results):
                wanted.update(op.inputs)
                ops.append(op)
        return ops[::-1]

    @cached_property
    def tensor(self) -> Any:
        return executor.executable(self.ops, [], [self.value])([])[0]

    @cached_property
    def program(self) -> executor.Executable | None:
        """Where it depends on the batch's shape."""
        return executor.executable(self.ops, [], [self.value]) if is_symbolic(self.ops) else None

    def with_sizes(self, binding: Binding) -> Any:
        return self if self.program is None else _SizedConstant(self, binding)

    def unfolded(self) -> tuple[list[Op], Value]:
        return self.ops, self.value


class _SizedConstant:
    """It lasts as long as its binding, so that memory does not grow with the number of shapes."""

    def __init__(self, constant: _Constant, binding: Binding) -> None:
        self._constant, self._binding = constant, Binding(binding.symbols, binding.sizes)  # no cycle

    @cached_property
    def tensor(self) -> Any:
        return self._constant.program([], self._binding)[0]  # type: ignore[misc]

    def unfolded(self) -> tuple[list[Op], Value]:
        return bound(self._constant.unfolded(), self._binding)


CONSTANT = Primitive("constant", lambda ctx, op: op.attrs["_constant"].tensor)


def lineage(value: Value, graph: Graph) -> Iterator[Op]:
    """The op that made `value`, the one that made its first operand, and so on, also within a folded constant."""
    makers = graph.producers
    while maker := makers.get(value):
        if maker.impl is CONSTANT:
            value, makers = maker.attrs["_constant"].value, maker.attrs["_constant"].makers
        else:
            yield maker
            if not maker.args:
                return
            value = maker.args[0]


@register_pass("fold_constants")
class FoldConstants(Fusion):
    aliases = ("constant_folding_pass",)
    provides = ("folded_constants", "constants")

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        graph = _without_likes(graph, context)
        rewriter = context.rewriter(graph)
        first: dict[Hashable, Op] = {}
        same: dict[Value, Value] = {}  # each constant, to the first that is computed in the same way
        makers: dict[Value, Op] = {}
        constants: dict[Value, _Constant] = {}
        emitted: dict[Hashable, Value] = {}

        def folded(value: Value, reader: Op) -> Value:
            # A number costs nothing, and other patterns look at how it is made.
            if value not in same or value.numel <= 1 or value.nbytes > _LARGEST:
                return value
            # Each stage has its own, so that none is sent.
            key = same[value], region(reader)
            if key not in emitted:
                constant = constants.setdefault(same[value], _Constant(same[value], makers))
                emitted[key] = rewriter.emit(CONSTANT, [], [value.like()], _constant=constant).result
            return emitted[key]

        for op in rewriter:
            if op.impl is DETACH and op.args[0] in same:
                same[op.result] = same[op.args[0]]
            elif _is_pure(op) and all(value in same for value in op.inputs):
                plain = op.reading(same.__getitem__)
                earlier = first.setdefault(_signature(plain), plain)
                same.update(zip(op.results, earlier.results))
                makers.update(dict.fromkeys(earlier.results, earlier))
            elif not same.keys().isdisjoint(op.inputs):
                op = op.reading(lambda value, reader=op: folded(value, reader))  # type: ignore[misc]
            rewriter.keep(op)
        return rewriter.finish() if emitted else graph


def _without_likes(graph: Graph, context: Context) -> Graph:
    """full_like reads only a shape, and shapes are known."""
    likes = {op for op in graph.ops if op.kind == "full_like" and _is_pure(op) and type(op.args[1]) is Const}
    likes = {op for op in likes if op.result.numel > 1}
    if not likes:
        return graph
    rewriter = context.rewriter(graph)
    for op in graph.ops:
        if op in likes:
            rewriter.at(op)
            rewriter.call(paddle.full, op.result.shape, op.args[1].value, op.result.dtype)
            op = rewriter.ops.pop().replace(outs=op.outs)
        rewriter.keep(op)
    return rewriter.finish()
