"""The pass that splits the sequence over the cp ranks. Whatever it cannot split runs whole, on every rank."""

import re
from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value
from autostrategy.graph.annotation import ANNOTATION
from autostrategy.graph.mesh import CONTEXT
from autostrategy.graph.ops import Trait, has, operands, ports
from autostrategy.graph.ops.rules import axes_of, integers, slice_bounds
from autostrategy.graph.primitives.context import SUM_PARTS
from autostrategy.graph.primitives.python import EAGER_REGION

from .attention import Attentions, with_enough_keys
from .conversions import Parts
from .layouts import Dealt, Way, way_through
from .sequences import activations, is_fused_attention, is_scoring, own_positions, sequences


def _term_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [rewriter.call(paddle.scale, grads[0], 1 / op.attrs["ranks"])]


def _complete_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [rewriter.emit(SUM_PARTS, grads, [grads[0].like()], axis=CONTEXT).result]


# Between the terms of a gradient that the ranks compute, and the complete one that each has of the loss.
GRADIENT_TERM = Primitive("gradient_term", lambda ctx, op, x: x, _term_vjp, view=True)
COMPLETE_GRADIENT = Primitive("complete_gradient", lambda ctx, op, x: x, _complete_vjp, view=True)


@register_pass("context_parallel")
class ContextParallel(Pass):
    phase = "placement"
    sections = ("mesh.cp",)
    provides = ("split_sequence",)

    def enabled(self, mesh: Mesh) -> bool:
        return mesh.cp > 1

    def apply(self, graph: Graph, context: Context) -> Graph:
        return _Splitter(with_enough_keys(graph, context), context).run()


def _summed_mean(x: Any, axes: Sequence[int], shape: Sequence[int], count: int) -> Any:
    return (x.sum(axes) / count).reshape(shape)


class _Splitter:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context, self._ranks = graph, context, context.mesh.cp
        self._rewriter, self._active = context.rewriter(graph), activations(graph)
        self._parts, self._sequences = Parts(self._rewriter, self._ranks), sequences(graph, self._active)
        self._attentions = Attentions(graph, self._active, context.mesh)
        self._planned: dict[Op, tuple[Way, bool]] = {}  # each with whether it gathers keys or values

    def run(self) -> Graph:
        graph, rewriter, parts = self._graph, self._rewriter, self._parts
        for op in graph.ops:
            rewriter.at(op)
            before = parts.gathers
            self._emit(op)
            if parts.gathers > before and op not in self._planned:
                place = op.source or re.sub(r"\.\d+", ".*", op.layer) or "the model"
                what = "an eager region" if op.impl is EAGER_REGION else op.kind
                self._context.note(f"{place}: {what} needs the whole sequence, so every cp rank gathers its operands")
        if not parts.layouts:
            self._context.no_effect(
                "mesh.cp", "no layer of the model runs on a sequence, so its ranks repeat the same work"
            )
        outputs = {}
        for name, output in graph.outputs.items():
            rewriter.at(graph.producers.get(output.value))
            value = parts.as_(output.value, None)
            outputs[name] = output._replace(value=self._term(value) if name == "loss" and graph.training else value)
        return rewriter.finish(outputs=outputs)

    def _term(self, value: Value) -> Value:
        return self._rewriter.emit(GRADIENT_TERM, [value], [value.like()], ranks=self._ranks).result

    def _emit(self, op: Op) -> None:
        parts = self._parts
        if op not in self._planned:
            self._leave_heads(op)
            self._plan_attention(op)
        if op in self._planned:
            way, gathers_keys = self._planned[op]
            self._on_parts(op, way, **({"again": True} if gathers_keys else {}))
        elif op.impl is ANNOTATION:
            self._rewriter.keep(op.reading(parts.own))
        elif found := self._way(op):
            self._on_parts(op, found)
        elif not (self._shifts(op) or self._averages(op)):
            self._whole(op)

    def _leave_heads(self, op: Op) -> None:
        """After the transpose that follows an attention, which its kernel may then leave out."""
        for value in op.inputs if op.kind != "transpose" else ():
            if (layout := self._parts.layouts.get(value)) and layout.is_heads:
                self._parts.move(value, self._sequences.get(value))

    def _plan_attention(self, op: Op) -> None:
        if not op.results or self._parts.layouts.keys().isdisjoint(op.inputs):
            return
        if is_fused_attention(op):
            by_query = None
        elif is_scoring(op, self._graph, self._active):
            owned = ((port, own_positions(op, port)) for port in (0, 1))
            ways = (way_through(op, port, self._as_split(op.inputs[port], layout)) for port, layout in owned if layout)
            by_query = min(filter(None, ways), key=lambda way: _result_axis(op, way), default=None)
        else:
            return
        if plan := self._attentions.plan(op, by_query):
            self._planned |= {each: (way, plan.gathers_keys) for each, way in plan.ways.items()}

    def _as_split(self, value: Value, layout: Dealt) -> Dealt:
        own = self._parts.layouts.get(value)
        return own if own and own.axis == layout.axis else layout

    def _way(self, op: Op) -> Way | None:
        """That of an operand. An op whose operands are all whole starts a split if its result is a sequence."""
        layouts, count = self._parts.layouts, len(operands(op))
        split = [(port, layouts[value]) for port, value in enumerate(operands(op)) if value in layouts]
        if not split and op.results and op.result in self._sequences:
            split = [(count, self._sequences[op.result])]
        split.sort(key=lambda item: -ports(op)[item[0]].numel)
        ways = [way for port, layout in split if (way := way_through(op, port, layout))]
        read = [count + n for n, value in enumerate(op.results) if not n or value in self._graph.users]
        usable = (way for way in ways if (len(read) == 1 if way.is_summed else all(way.layouts[n] for n in read)))
        return min(usable, key=lambda way: way.is_summed, default=None)

    def _on_parts(self, op: Op, way: Way, **attrs: Any) -> None:
        results = self._parts.run(op, way, **attrs)
        for value, layout, own in zip(op.results, way.layouts[len(operands(op)) :], results):
            self._parts.define(value, layout, self._total(own) if way.is_summed and value is op.result else own)

    def _total(self, term: Value) -> Value:
        return self._rewriter.emit(SUM_PARTS, [term], [term.like()], axis=CONTEXT).result

    def _shifts(self, op: Op) -> bool:
        """Dropping a few positions, as before a loss on the next token, only makes padding of them."""
        source = op.args[0] if op.kind == "slice" else None
        if (layout := self._parts.layouts.get(source)) is None or op.attrs["decrease_axis"]:  # type: ignore[arg-type]
            return False
        spans, places = slice_bounds(op), layout.places
        if list(spans) != [layout.axis] or op.args[0].shape[layout.axis] != places.length:
            return False
        if 2 * (span := spans[layout.axis]).length < places.total or span.length < 2:
            return False
        shifted = layout._replace(places=places._replace(length=span.length, start=places.start + span.start))
        self._parts.define(op.result, shifted, self._parts.own(op.args[0]))
        return True

    def _averages(self, op: Op) -> bool:
        source = op.args[0] if has(op, Trait.AVERAGES) else None
        if (layout := self._parts.layouts.get(source)) is None or (op.kind == "mean" and None in integers(op, 1)):  # type: ignore[arg-type]
            return False
        whole, parts = op.args[0], self._parts
        axes = axes_of(op, 1) if op.kind == "mean" else range(len(whole.shape))
        own, count = parts.zero_padded(parts.own(whole), whole, layout), whole.numel // op.result.numel
        parts.define(
            op.result, None, self._total(self._rewriter.call(_summed_mean, own, list(axes), op.result.shape, count))
        )
        return True

    def _whole(self, op: Op) -> None:
        """A backward pass of the user's own may not be linear, so it gets the complete gradient."""
        new = op.reading(lambda value: self._parts.as_(value, None))
        if op.impl is not EAGER_REGION or not (part := op.attrs["_part"]).region.has_own_backward:
            self._rewriter.keep(op if new.args == op.args else new)
            return
        given = (self._term(value) if about.needs_gradient else value for value, about in zip(new.args[0], part.inputs))
        self._rewriter.keep(new.replace(args=(tuple(given), *new.args[1:])))
        for value, about in zip(op.outs[0], part.results):
            if about.has_gradient:
                self._parts.define(value, None, self._rewriter.emit(COMPLETE_GRADIENT, [value], [value.like()]).result)


def _result_axis(op: Op, way: Way) -> int:
    layout = way.layouts[len(operands(op))]
    return layout.axis if layout else len(op.result.shape)
