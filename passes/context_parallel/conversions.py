"""A graph's values as this rank has them, and the ops that make one layout from another."""

from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.compiler.parts import RESHAPES, RESIZERS
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Primitive, Value
from autostrategy.graph.ir import map_args
from autostrategy.graph.mesh import CONTEXT
from autostrategy.graph.ops import operands
from autostrategy.graph.primitives.context import DEAL, JOIN, REDEAL, ZERO_PADDING

from .attention import earlier_form
from .layouts import Dealt, Way, local_type


class Parts:
    """`layouts` has those in which values were computed. One that it lacks is whole."""

    def __init__(self, rewriter: Rewriter, ranks: int) -> None:
        self._rewriter, self._ranks = rewriter, ranks
        self.layouts: dict[Value, Dealt] = {}
        self.gathers = 0
        self._held: dict[tuple[Value, Dealt | None], Value] = {}

    def define(self, value: Value, layout: Dealt | None, own: Value) -> None:
        self._held[value, layout] = own
        self.layouts.update({value: layout} if layout else {})

    def move(self, value: Value, layout: Dealt | None) -> None:
        """Later ops start from `value` in this layout."""
        self.as_(value, layout, hoists=False)
        self.layouts.pop(value)
        self.layouts.update({value: layout} if layout else {})

    def own(self, value: Value) -> Value:
        return self._held.get((value, self.layouts.get(value)), value)

    def as_(self, value: Value, layout: Dealt | None, hoists: bool = True, **attrs: Any) -> Value:
        """`attrs` go to the gather, if it takes one."""
        have = self.layouts.get(value)
        if (value, layout) not in self._held and layout != have:
            self._held[value, layout] = self._converted(value, have, layout, hoists, attrs)
        return self._held.get((value, layout), value)

    def _converted(self, value: Value, have: Dealt | None, want: Dealt | None, hoists: bool, attrs: Any) -> Value:
        if (want and (value, None) in self._held) or have is None:
            assert want is not None
            return self._emit(DEAL, self.as_(value, None), value, None, want)
        is_sent = want is None or want.is_heads
        if (
            hoists
            and is_sent
            and (found := earlier_form(self._rewriter.graph, value, want))
            and found[0].args[0] in self.layouts
        ):
            return self.run(*found, **attrs)[0]
        if want is None:
            self.gathers += 1
            return self._emit(JOIN, self.own(value), value, have, None, **attrs)
        if want.is_heads != have.is_heads and want.axis != have.axis:
            return self._emit(REDEAL, self.own(value), value, have, want, to="heads" if want.is_heads else "positions")
        return self._emit(DEAL, self.as_(value, None, hoists), value, None, want)

    def run(self, op: Op, way: Way | None, **attrs: Any) -> Sequence[Value]:
        """Emit the op on the rank's parts, or without a `way` on whole tensors. Its results are new values."""
        count = len(operands(op))
        layouts = way.layouts if way else (None,) * (count + len(op.results))
        wanted = iter([layout for arg, layout in zip(operands(op), layouts) if type(arg) is Value])

        def read(value: Value) -> Value:
            own = self.as_(value, layout := next(wanted), **attrs)
            return self.zero_padded(own, value, layout) if way and way.is_summed and layout else own

        given = dict(zip(op.results, layouts[count:]))
        args, outs = map_args(op.args, read), map_args(op.outs, lambda v: local_type(v, given[v], self._ranks))
        local, kind, seed = op.replace(args=args, outs=outs), op.kind.removesuffix("_"), op.seed
        if way and (way.factor.rewrites or kind in RESHAPES):
            return RESIZERS[kind](self._rewriter, local)
        if seed and way:  # ranks draw alike for a tensor that each holds whole
            feed = self._rewriter.graph.feeds[seed]
            seed = self._rewriter.feed(feed._replace(axes=(*feed.axes, CONTEXT)), seed.shape, seed.dtype)
        return self._rewriter.keep(local, seed=seed).results

    def zero_padded(self, own: Value, value: Value, layout: Dealt) -> Value:
        return self._emit(ZERO_PADDING, own, value, layout, layout)

    def _emit(
        self, primitive: Primitive, source: Value, whole: Value, have: Dealt | None, want: Dealt | None, **attrs: Any
    ) -> Value:
        """The primitives want positions and heads on axes of their own."""
        dealt = {layout.axis: layout for layout in (have, want) if layout}
        shapes: tuple[list[int], list[int]] = [], []
        for axis, size in enumerate(whole.shape):
            if (layout := dealt.get(axis)) is None:
                for shape in shapes:
                    shape.append(size)
                continue
            count, inner = layout.places.length, layout.inner
            outer = [size // (count * inner)] * (size != count * inner)
            dim = len(shapes[0]) + len(outer)
            attrs |= {"heads": dim} if layout.is_heads else {"dim": dim, "_places": layout.places}
            for shape, own in zip(shapes, (have, want)):
                shape += [*outer, layout.slots(self._ranks) if own == layout else count, *[inner] * (inner != 1)]
        attrs |= {"axis": CONTEXT} if primitive.sent else {}
        made = self._rewriter.emit(
            primitive, [self._shaped(source, shapes[0])], [whole.like(shape=tuple(shapes[1]))], **attrs
        )
        return self._shaped(made.result, local_type(whole, want, self._ranks).shape)

    def _shaped(self, value: Value, shape: Sequence[int]) -> Value:
        return value if len(shape) == len(value.shape) else self._rewriter.call(paddle.reshape, value, list(shape))
