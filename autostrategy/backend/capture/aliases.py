"""Lifting an eager model's ops, whose views share memory with their base and whose tensors are written in place."""

from collections.abc import Callable
from typing import Any

from paddle.base import core

from autostrategy.backend.capture import op_builder
from autostrategy.backend.capture.breaks import GraphBreak, Stack
from autostrategy.backend.capture.lift import Lifter, value_of
from autostrategy.backend.capture.marks import marks_of
from autostrategy.graph import Const, Op, Primitive, Value
from autostrategy.graph.ir import DETACH, Call, map_args

_ALWAYS_VIEWS = frozenset("slice strided_slice transpose squeeze unsqueeze share_data_ share_data".split())
_VIEWS = _ALWAYS_VIEWS | frozenset(
    "reshape flatten split split_with_num unbind diagonal real imag as_real as_complex as_strided expand".split()
)
_SHARED = "a write in place changes other tensors that share its memory"
_RETYPED = "a tensor is used again after its shape or type was changed in place"


def _straight_through(values: Any, path: Any) -> Any:
    return values + (path - path.detach())


class AliasingLifter(Lifter):
    """It is given the ops a few at a time, so it sees each `stop_gradient` as it was when the tensor was used."""

    def __init__(self, scope: Callable[[Any], tuple[Call, ...]], stack_of: Callable[[Any], Stack]) -> None:
        super().__init__(scope)
        self.carrying: set[Value] = set()  # a gradient may flow through these
        self.underived: dict[Value, Any] = {}  # results of Paddle's ops that have no gradient rule in a graph
        self.has_rewritten = False  # so Paddle's program no longer says what the graph does
        self.weight_writes: dict[Value, Value] = {}  # trainable weights, and what the model has last written to them
        self._trained: dict[str, Value] = {}
        self._stack_of = stack_of
        self._current: Any = None  # the op that a write is blamed on
        self._origins: list[tuple[int, Any]] = []  # each op's index, and the PIR op whose marks it takes
        self._base: dict[str, str] = {}
        self._views: dict[str, dict[str, Any]] = {}  # of each base, with the ops that made them
        self._stale: dict[str, tuple[Any, GraphBreak]] = {}  # with the op that takes the view again, if one can

    def __getitem__(self, source: Any) -> Any:
        if self._stale and source is not None and source.initialized() and source.id in self._stale:
            view, error = self._stale.pop(source.id)
            if view is None:
                raise error
            self._take_again(source, view)
        try:
            return super().__getitem__(source)
        except KeyError:
            raise GraphBreak("a tensor is read that was made outside this call of the model") from None

    def _take_again(self, source: Any, view: Any) -> None:
        """In eager Paddle a view shows what was written to its base, but its gradient goes the way that it did."""
        old = self._known[source.id]
        self._lift(view)
        self.detach(source, view)
        if old in self.carrying:
            self._give_gradient_to(old, source, view)

    def _give_gradient_to(self, path: Value, source: Any, anchor: Any) -> None:
        snippet, first = op_builder.call(_straight_through, (self._known[source.id], path), {}), len(self.ops)
        bound = dict(zip(snippet.formals, (self._known[source.id], path)))
        for op in snippet.ops:
            bound.update({value: value.like() for value in op.results})
            args, outs = map_args(op.args, bound.__getitem__), map_args(op.outs, bound.__getitem__)
            self.ops.append(op.replace(args=args, outs=outs, **self._place(anchor)))
        self._added(first, anchor)
        self.bind(source, bound[snippet.results[0]])

    def knows(self, source: Any) -> bool:
        return source.id in self._known

    def _lift(self, op: Any) -> None:
        if op.name() == "builtin.parameter":
            raise GraphBreak("a parameter is created while the model runs", self._stack_of(op))
        first = len(self.ops)
        try:
            self._current = op
            super()._lift(op)
        except GraphBreak as error:
            raise GraphBreak(error.cause, error.stack or self._stack_of(op)) from None
        self._added(first, op)
        kind = op.name().split(".", 1)[1]
        if kind in _VIEWS:
            self._note_views(op)
        made = self.ops[first] if first < len(self.ops) else None
        is_derived = core.has_vjp(op) or (core.is_forward_only(op) and not kind.endswith("_grad"))
        if made and made.kind == kind and not is_derived and not self.carrying.isdisjoint(made.results):
            self.underived.update(dict.fromkeys(made.results, op))

    def _added(self, first: int, origin: Any) -> None:
        for index in range(first, len(self.ops)):
            op = self.ops[index]
            self._origins.append((index, origin))
            if op.impl is not DETACH and not self.carrying.isdisjoint(op.inputs):
                self.carrying.update(value for value in op.results if value.is_float)

    def _note_views(self, op: Any) -> None:
        operand = op.operand_source(0).id
        base = self._base.get(operand, operand)
        result = op.result(0)
        splits = result.all_used_ops() if result.is_combine() else ()
        for view in [each for split in splits for each in split.results()] or [result]:
            self._base[view.id] = base
            self._views.setdefault(base, {})[view.id] = op

    def add(self, anchor: Any, primitive: Primitive, args: Any, outs: Any, **attrs: Any) -> Op:
        """One of our ops, in the place of the PIR op `anchor`."""
        self.ops.append(Op(primitive.kind, tuple(args), tuple(outs), attrs, primitive, **self._place(anchor)))
        self._origins.append((len(self.ops) - 1, anchor))
        return self.ops[-1]

    def value(self, source: Any) -> Value:
        first = len(self.ops)
        value = self.as_value(self[source])
        self._origins += [(index, source.get_defining_op()) for index in range(first, len(self.ops))]
        return value

    def detach(self, source: Any, anchor: Any) -> None:
        """Later readers of `source` give it no gradient."""
        if (value := self[source]) in self.carrying:
            self.bind(source, self.add(anchor, DETACH, [value], [value.like()]).result)

    def write(self, target: Any, new: Any) -> bool:
        """Later readers of `target` get `new`. If their types differ, it returns False and `target` is spent."""
        self._current, self.has_rewritten = new.get_defining_op(), True
        if (new.shape, new.dtype) != (target.shape, target.dtype):
            self._stale[target.id] = None, GraphBreak(_RETYPED, self._stack_of(self._current))
            return False
        old, value = self[target], self.value(new)
        if value is not old:
            self._overwrite(target, old, value)
        return True

    def _overwrite(self, source: Any, old: Value | Const, new: Value) -> None:
        if (weight := self._trained.get(source.id)) is None:
            super()._overwrite(source, old, new)
        else:  # the optimizer steps it from the new values, by the gradient at those
            self.weight_writes[weight] = self.add(self._current, DETACH, [new], [new.like()]).result
            self.bind(source, self.weight_writes[weight])
            self._give_gradient_to(weight, source, self._current)
        base = self._base.get(source.id, source.id)
        if not (views := self._views.get(base)):
            return
        error, is_base = GraphBreak(_SHARED, self._stack_of(self._current)), base == source.id
        if not is_base:
            if self._known[base] in self._state or self._known[base] in self._written:
                raise error
            self._stale[base] = None, error
        for view, op in views.items():
            if is_base or op.id() != views[source.id].id():  # the parts of one split do not overlap
                kind = op.name().split(".", 1)[1]
                is_view = kind in _ALWAYS_VIEWS or (kind in ("reshape", "flatten") and op.operand_source(0).id == base)
                self._stale[view] = op if is_base and is_view else None, error

    def bind_weight(self, source: Any, is_parameter: bool) -> None:
        self.bind(source, value_of(source), is_state=True)
        if not source.stop_gradient:
            self.carrying.add(self[source])
        if is_parameter and not source.stop_gradient:
            self._trained[source.id] = self[source]

    def take_late_marks(self) -> None:
        """A marked region's ops get their marks when it ends, which may be after they were lifted."""
        for index, origin in self._origins:
            op, marks = self.ops[index], marks_of(origin)
            if "fetch" not in op.marks:
                marks.pop("fetch", None)
            if marks != op.marks:
                self.ops[index] = op.replace(marks=marks)
