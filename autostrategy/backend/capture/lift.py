"""Reading PIR ops as graph ops."""

import linecache
import re
from collections.abc import Callable, Iterable
from typing import Any

from autostrategy.backend.capture.marks import marks_of
from autostrategy.backend.lower.templates import attrs_of, copy_template, template_of
from autostrategy.backend.stacks import LIBRARIES
from autostrategy.backend.tensors import dtype_name
from autostrategy.errors import ModelError
from autostrategy.graph import Const, Meta, Op, Value
from autostrategy.graph.annotation import ANNOTATION, SHARD
from autostrategy.graph.dtypes import ITEMSIZE
from autostrategy.graph.ir import DETACH, LOAD, STORE, Call, flatten
from autostrategy.graph.ops import TABLE, Trait

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CONTROL = re.compile(r"^[^#]*\b(if|elif|while|for|cond|while_loop)\b")
_LONGEST_BODY = 30
_SKIPPED = ("builtin.shadow_output", "builtin.set_parameter", "pd_op.fetch")


def _reads_host_state(op: Any) -> bool:
    kind, suffix, _ = op.name().split(".", 1)[1].rpartition("_grad")
    return bool(suffix) and kind in TABLE and Trait.HOST_STATE in TABLE[kind].traits


def source_line(op: Any) -> str:
    """The innermost line of the user's that led to `op`."""
    return users_line(reversed(op.callstack if op.has_attr("op_callstack") else []))


def users_line(frames: Iterable[str]) -> str:
    """The first of these lines of a traceback that is in the user's code."""
    for frame in frames:
        match = _FRAME.search(frame)
        if match and not match[1].startswith(LIBRARIES):
            return f"{match[1]}:{match[2]}"
    return ""


def value_of(result: Any) -> Value:
    return Value(tuple(result.shape), dtype_name(result.dtype))


def _statement_line(op: Any) -> str:
    """The line of the `if` or the loop that made `op`. Paddle records one within its body."""
    inner = (source_line(child) for block in op.blocks() for child in block.ops)
    place = source_line(op) or next(filter(None, inner), "")
    if not place:
        return "the model"
    file, _, line = place.rpartition(":")
    above = range(int(line), max(int(line) - _LONGEST_BODY, 0), -1)
    return f"{file}:{next((n for n in above if _CONTROL.search(linecache.getline(file, n))), line)}"


class Lifter:
    """Turns PIR ops into pure ones. An op that works in place gives a new value, which later ops read."""

    def __init__(self, scope: Callable[[Any], tuple[Call, ...]] | None = None) -> None:
        """With `scope`, the ops are a model's: they get layer names and lines, and may stop gradients."""
        self.ops: list[Op] = []
        self._scope = scope
        self._known: dict[str, Any] = {}
        self._state: set[Value] = set()
        self._written: dict[Value, Value] = {}  # the newest value of a variable, to that variable

    def bind(self, source: Any, arg: Any, is_state: bool = False) -> None:
        self._known[source.id] = arg
        if is_state:
            self._state.add(arg)

    def __getitem__(self, source: Any) -> Any:
        return self._known[source.id] if source is not None and source.initialized() else None

    def lift(self, ops: Iterable[Any]) -> None:
        for op in ops:
            name = op.name()
            if op.num_regions():
                what = name.removeprefix("pd_op.")
                raise ModelError(
                    f"{_statement_line(op)}: `{what}` on a tensor stays in the graph as control flow, "
                    "which cannot be rewritten; use paddle.where, a loop over a Python range, or a fused "
                    "layer such as nn.LSTM"
                )
            if name == "builtin.combine":
                self.bind(op.result(0), tuple(self[source] for source in op.operands_source()))
            elif name == "builtin.split":
                for result, item in zip(op.results(), self[op.operand_source(0)]):
                    if result.initialized():
                        self.bind(result, item)
            elif name == "builtin.slice":
                self.bind(op.result(0), self[op.operand_source(0)][op.attrs()["index"]])
            elif name not in _SKIPPED and not self._fold(op):
                self._lift(op)

    def finish(self, lifted: list[Op] | None = None) -> list[Op]:
        """The ops, or `lifted` in their place, with each variable that they write loaded first and stored after."""
        copies = {variable: variable.like() for variable in self._written.values()}
        ops: list[Op] = []
        waiting = dict(copies)
        for op in self.ops if lifted is None else lifted:
            for variable in op.inputs:
                if variable in waiting:
                    ops.append(_beside(op, LOAD, (variable,), (waiting.pop(variable),)))
            touches = not copies.keys().isdisjoint(op.inputs)
            ops.append(op.reading(lambda value: copies.get(value, value)) if touches else op)
            ops += [_beside(op, STORE, (self._written[v], v), ()) for v in op.results if v in self._written]
        return ops

    def writes_since(self, first: int) -> bool:
        """Whether one of the ops from that index on writes a buffer."""
        return any(value in self._written for op in self.ops[first:] for value in op.results)

    def _fold(self, op: Any) -> bool:
        name = op.name()
        if name not in ("pd_op.full", "pd_op.full_int_array"):
            return False
        attrs, result = attrs_of(op), value_of(op.result(0))
        result = result.like(shape=tuple(attrs.get("shape", result.shape)))  # which may be symbolic
        on_host = attrs["place"].is_cpu_place()
        if name == "pd_op.full_int_array":
            self.bind(op.result(0), Const(tuple(attrs["value"]), result.dtype, result.shape, on_host))
        elif result.numel == 1 and "complex" not in result.dtype and isinstance(attrs["value"], float | int):
            self.bind(op.result(0), Const(attrs["value"], result.dtype, result.shape, on_host))
        else:
            return False
        return True

    def _lift(self, op: Any) -> None:
        sources = op.operands_source()
        args = tuple(self._operand(op, source) for source in sources)
        kind = op.name().split(".", 1)[1]
        place = self._place(op)
        if SHARD in place.get("marks", ()):  # an annotation counts even though nothing reads its result
            if isinstance(args[0], Value):
                self.ops.append(Op(ANNOTATION.kind, args, (), {}, ANNOTATION, **place))
            return
        outs = tuple(self._result(op, result) for result in op.results())
        if kind in TABLE and (scratch := TABLE[kind].scratch):  # as bytes, so that nothing casts them
            outs = tuple(out.like(dtype="uint8") if index in scratch else out for index, out in enumerate(outs))
        if kind == "full" and any(map(_reads_host_state, op.result(0).all_used_ops())):
            outs = (outs[0].like(on_host=True),)  # or a cut between the two would move it to the device
        if kind == "assign_out_" and self._scope:  # a copy, which later readers of the target get
            template = copy_template()
            self.ops.append(Op("assign", args[:1], outs, template.attrs, template, **place))
            self.bind(op.result(0), outs[0])
            self._overwrite(sources[1], args[1], outs[0])
            return
        if kind in ("share_data_", "share_data"):
            lifted = Op(DETACH.kind, args, outs, {}, DETACH, **place)
        else:
            template = template_of(op)
            lifted = Op(kind, args, outs, template.attrs, template, **place)
        self.ops.append(lifted := self._followed(lifted))
        for result, out in zip(op.results(), lifted.outs):
            if out is not None:
                self.bind(result, out)
        if self._scope and lifted.impl is not DETACH:
            self._stop_gradients(op, lifted)
            self._follow_writes(lifted, sources)

    def _followed(self, op: Op) -> Op:
        return op

    def _place(self, op: Any) -> dict[str, Any]:
        return {"scope": self._scope(op), "source": source_line(op), "marks": marks_of(op)} if self._scope else {}

    def as_value(self, arg: Value | Const) -> Value:
        if isinstance(arg, Value):
            return arg
        template = copy_template()
        self.ops.append(Op("assign", (arg,), (Value(arg.shape, arg.dtype),), template.attrs, template))
        return self.ops[-1].result

    def _operand(self, op: Any, source: Any) -> Any:
        arg = self[source]
        if self._scope or arg is None or not op.name().endswith("_grad") or not op.is_no_need_buffer(source):
            return arg
        items = tuple(
            Meta(item.shape, item.dtype) if isinstance(item, Value) and item.is_static else item
            for item in flatten([arg])
        )
        return items if isinstance(arg, tuple) else items[0]

    def _result(self, op: Any, result: Any) -> Any:
        if not result.initialized():
            return None
        if result.is_dense_tensor_type() and dtype_name(result.dtype) in ITEMSIZE:
            return value_of(result)
        if result.is_combine():
            parts = next((user for user in result.all_used_ops() if user.name() == "builtin.split"), None)
            if parts is not None:
                return tuple(self._result(op, part) for part in parts.results())
            types = result.type().as_vec_type().as_list()
            return tuple(Value(tuple(item.shape), dtype_name(item.dtype)) for item in types)
        raise ModelError(
            f"{source_line(op) or 'the model'}: {op.name()} gives a {result.type()}, but only dense tensors "
            "can be compiled; use dense tensors and Python lists"
        )

    def _stop_gradients(self, op: Any, lifted: Op) -> None:
        """Make `no_grad` and `stop_gradient = True` visible as ops."""
        if all(source.stop_gradient for source in op.operands_source() if source.initialized()):
            return
        for result, out in zip(op.results(), lifted.outs):
            if isinstance(out, Value) and out.is_float and result.stop_gradient:
                self.ops.append(_beside(lifted, DETACH, (out,), (out.like(),)))
                self.bind(result, self.ops[-1].result)

    def _follow_writes(self, op: Op, sources: list[Any]) -> None:
        attrs = op.attrs
        if attrs.get("use_global_stats") or (attrs.get("is_test") and not attrs.get("trainable_statistics")):
            return  # batch norm that only reads its statistics
        for result, operand in op.impl.mutates.items():
            old, new = op.args[operand], op.outs[result]
            if isinstance(new, Value) and old is not None:
                self._overwrite(sources[operand], old, new)

    def _overwrite(self, source: Any, old: Any, new: Value) -> None:
        self.bind(source, new)
        if old in self._state or old in self._written:
            self._written[new] = self._written.pop(old, old)


def _beside(op: Op, primitive: Any, args: tuple[Any, ...], outs: tuple[Any, ...]) -> Op:
    marks = {key: value for key, value in op.marks.items() if key != "fetch"}
    return Op(primitive.kind, args, outs, {}, primitive, scope=op.scope, source=op.source, marks=marks)
