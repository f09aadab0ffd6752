"""Computing the sections of a fused projection apart, where they cannot all be split alike.

The weight is cut in place of the result. Queries can then be split by head beside a single key head that is not.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import paddle

from autostrategy.compiler.parts import RESHAPES
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.ops import Dim, Trait, has, operands
from autostrategy.graph.ops.rules import axes_of, slice_bounds
from autostrategy.graph.symbols import Span

from . import packing
from .regions import Choices
from .rules import divisible_factors

_CUTTABLE = ("add", "assign", "cast", "matmul", "multiply", "scale")


class _Cut(NamedTuple):
    """Sections that lie end to end along an axis."""

    axis: int
    sizes: tuple[int, ...]

    def shapes(self, value: Value) -> list[tuple[int, ...]]:
        return [(*value.shape[: self.axis], size, *value.shape[self.axis + 1 :]) for size in self.sizes]

    def spans(self) -> list[Span]:
        return [Span(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]


def fused_values(choices: Choices) -> list[Value]:
    """The activations that are read in sections, can be computed so, and were left whole or would be gathered."""

    def falls_short(value: Value, op: Op) -> bool:
        is_split = {reader in choices.shardings for reader in choices.graph.users.get(value, ())}
        return op not in choices.shardings or len(is_split) > 1

    return [
        value
        for value, op in choices.graph.producers.items()
        if value in choices.features and value.is_static and falls_short(value, op)
        if (cut := _cut_of(choices, value)) and _can_cut(choices, value, cut)
    ]


def unfuse(choices: Choices, fused: Sequence[Value], origin: str) -> tuple[Graph, dict[Value, list[Value]]]:
    """The graph with dead ops still in it, and what takes the place of each fused value."""
    unfuser = _Unfuser(choices, origin)
    return unfuser.run(fused), unfuser.stand_ins


def _read_spans(op: Op, value: Value) -> tuple[int, list[Span]] | None:
    """The axis along which `op` takes sections of `value`, and those."""
    if op.primitive or operands(op)[0] is not value:
        return None
    if packing.is_grouped(op):
        axis = len(value.shape) - 3
        return axis, _Cut(axis, (value.shape[axis] - 2, 1, 1)).spans()
    if op.kind in ("split", "split_with_num") and divisible_factors(op) and len(op.results) == len(op.outs[0]):
        (axis,) = axes_of(op, -1)
        return axis, _Cut(axis, tuple(result.shape[axis] for result in op.results)).spans()
    bounds = slice_bounds(op) if op.kind == "slice" else {}
    windows = [(axis, [span]) for axis, span in bounds.items() if span.length < value.shape[axis]]
    return windows[0] if len(windows) == 1 else None


def _cut_of(choices: Choices, value: Value) -> _Cut | None:
    readers = choices.graph.users.get(value, ())
    reads = [read for op in readers if (read := _read_spans(op, value))]
    if value in choices.returned or len(reads) < len(readers) or len({axis for axis, _ in reads}) != 1:
        return None
    axis, spans = reads[0][0], sorted({span for _, spans in reads for span in spans}, key=lambda span: span.start)
    cut = _Cut(axis, tuple(span.length for span in spans))
    return (
        cut
        if all(cut.sizes) and len(spans) > 1 and cut.spans() == spans and spans[-1].stop == value.shape[axis]
        else None
    )


def _cuts_before(op: Op, cut: _Cut) -> dict[int, _Cut] | None:
    """The cuts of operands, by port, from which `op` gives the sections of its result."""
    kind, count = op.kind.removesuffix("_"), len(operands(op))
    for factor in divisible_factors(op) if kind in (*_CUTTABLE, *RESHAPES) else ():
        new = factor.dims[count]
        if new is None or new.axis != cut.axis:
            continue
        dims: dict[int, Dim] = {port: dim for port, dim in enumerate(factor.dims[:count]) if dim}
        is_aligned = all(dim.length * dim.unit == factor.period for dim in (new, *dims.values()))
        if is_aligned and not any(size * new.unit % factor.grain for size in cut.sizes):
            return {p: _Cut(d.axis, tuple(size * new.unit // d.unit for size in cut.sizes)) for p, d in dims.items()}
    return None


def _joined_from(op: Op, cut: _Cut) -> Sequence[Value]:
    """The sections themselves, if `op` only joins them."""
    pieces = op.args[0] if op.kind == "concat" else ()
    return pieces if [getattr(piece, "shape", None) for piece in pieces] == cut.shapes(op.result) else ()


def _can_cut(choices: Choices, value: Value, cut: _Cut) -> bool:
    if value not in choices.batched:
        return True
    op = choices.graph.producers.get(value)
    if op is None or has(op, Trait.RANDOM):
        return False
    if _joined_from(op, cut):
        return True
    cuts = _cuts_before(op, cut)
    sources = [(operands(op)[port], own) for port, own in (cuts or {}).items()]
    # An activation with other readers would be computed twice.
    return bool(sources) and all(
        (source not in choices.batched or choices.only_reader(source)) and _can_cut(choices, source, own)
        for source, own in sources
    )


class _Unfuser:
    def __init__(self, choices: Choices, origin: str) -> None:
        self._choices, self._rewriter = choices, Rewriter(choices.graph, origin)
        self._viewed: dict[Value, Value] = {}  # what each reshaped value is a view of
        self.stand_ins: dict[Value, list[Value]] = {}

    def run(self, fused: Sequence[Value]) -> Graph:
        rewriter, graph = self._rewriter, self._choices.graph
        cuts = {value: cut for value in fused if (cut := _cut_of(self._choices, value))}
        sections: dict[Value, dict[Span, Value]] = {}
        taken: set[Value] = set()
        for old, op in zip(graph.ops, rewriter):
            source = old.inputs[0] if old.inputs else None
            if source in sections and (read := _read_spans(old, source)):
                self._read(op, [sections[source][span] for span in read[1]])
                taken.update(() if packing.is_grouped(old) else old.results)
            elif source in taken and op.kind in RESHAPES and op.result.is_static:
                rewriter.replace(op.result, self._view(op.args[0], op.result.shape))
            else:
                rewriter.keep(op)
                if op.kind in RESHAPES and op.inputs:
                    self._viewed[op.result] = op.args[0]
            for value in (value for value in old.results if value in cuts):
                pieces = self._sections(value, cuts[value])
                sections[value] = dict(zip(cuts[value].spans(), pieces))
                self.stand_ins[value] = [self._base(piece) for piece in pieces]
        return rewriter.finish()

    def _read(self, op: Op, pieces: Sequence[Value]) -> None:
        if packing.is_grouped(op):
            shapes = [(*piece.shape[:-3], math.prod(piece.shape[-3:-1]), piece.shape[-1]) for piece in pieces]
            self._rewriter.keep(packing.unpacked(op, *map(self._view, pieces, shapes)))
            return
        for result, piece in zip(op.results, pieces):
            self._rewriter.replace(result, self._view(piece, result.shape))

    def _base(self, value: Value) -> Value:
        while value in self._viewed:
            value = self._viewed[value]
        return value

    def _view(self, value: Value, shape: tuple[int, ...]) -> Value:
        """In one reshape, as a shape on the way may have no axis that follows the heads."""
        base = self._base(value)
        if base.shape == shape:
            return base
        view: Value = self._rewriter.call(paddle.reshape, base, shape)
        self._viewed[view] = base
        return view

    def _sections(self, value: Value, cut: _Cut) -> list[Value]:
        rewriter = self._rewriter
        if value not in self._choices.batched:
            return list(rewriter.call(paddle.split, rewriter.current(value), cut.sizes, cut.axis))
        op = self._choices.graph.producers[value]
        if pieces := _joined_from(op, cut):
            return [rewriter.current(piece) for piece in pieces]
        cuts = _cuts_before(op, cut) or {}
        sources = {port: self._sections(op.args[port], own) for port, own in cuts.items()}
        if op.kind.removesuffix("_") in RESHAPES:
            return list(map(self._view, sources[0], cut.shapes(value)))
        op, results = op.reading(rewriter.current), [value.like(shape=shape) for shape in cut.shapes(value)]
        for index, result in enumerate(results):
            args = tuple(sources[port][index] if port in sources else arg for port, arg in enumerate(op.args))
            rewriter.keep(op, args=args, outs=(result,))
        return results
