"""Putting one of Paddle's ops into a PIR program, by cloning a detached copy of it.

Rebuilding ops through Paddle's Python functions is not general: many gradient ops have none.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import paddle
from paddle.base.libpaddle import pir

from autostrategy.backend import modes
from autostrategy.backend.lower.formulas import formula_for
from autostrategy.backend.lower.retyping import with_type
from autostrategy.backend.tensors import DTYPES, dtype_name, has_kernel
from autostrategy.graph import Const, Meta, Op, Value
from autostrategy.graph.binding import bound, hinted, is_symbolic
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.ir import flatten
from autostrategy.graph.symbols import Binding, hint

MARKS = "autostrategy_marks"
# What Paddle records about an op's place in its program, and not about what it computes.
_BOOKKEEPING = ("op_callstack", "struct_name", "stop_gradient", "persistable", "op_role", "chunk_id", MARKS)
_KEEP_OPERANDS = pir.CloneOptions(False, True, False)

_library = paddle.static.Program()
_templates: dict[str, "Template"] = {}
NOTED: dict[int, dict[str, Any]] = {}  # while sizes are symbolic: such attributes, by the id of their op


@dataclass(frozen=True, eq=False)
class Template:
    op: Any
    attrs: Mapping[str, Any]
    mutates: Mapping[int, int]  # result to operand, for an op that works in place
    changed: tuple[str, ...] = ()  # the attributes that `op` has only the hints of

    def with_sizes(self, binding: Binding) -> "Template":
        attrs = bound(self.attrs, binding) if self.changed else self.attrs
        return self if attrs is self.attrs else replace(self, attrs=attrs)


def attrs_of(op: Any) -> dict[str, Any]:
    return op.attrs() | NOTED.get(op.id(), {})


@lru_cache(maxsize=4096)
def _with_symbols(template: Template, changes: tuple[tuple[str, Any], ...]) -> Template:
    attrs = {name: list(value) if isinstance(value, tuple) else value for name, value in changes}
    return Template(template.op, {**template.attrs, **attrs}, template.mutates, tuple(attrs))


def _noting(template: Template, noted: Mapping[str, Any]) -> Template:
    changes = tuple(sorted((name, tuple(each) if isinstance(each, list) else each) for name, each in noted.items()))
    return _with_symbols(template, changes) if changes else template


@cache
def _placeholder(dtype: str) -> Any:
    with modes.building(_library):
        return paddle.static.data(f"placeholder_{dtype}", [], dtype)


def _clone(op: Any, stand_in: Any) -> Any:
    mapping = pir.IrMapping()
    for operand in op.operands_source():
        if operand.initialized():
            mapping.add(operand, stand_in)
    return op.clone(mapping, _KEEP_OPERANDS)


def template_of(op: Any) -> Template:
    attrs = {key: value for key, value in op.attrs().items() if key not in _BOOKKEEPING}
    present = [value.initialized() for value in (*op.operands_source(), *op.results())]
    key = hashlib.sha1(repr((op.name(), sorted(attrs.items()), present)).encode()).hexdigest()
    if key not in _templates:
        stand_in = _placeholder("float32")
        with modes.building(_library):
            copy = _clone(op, stand_in)
        for name in _BOOKKEEPING:
            if copy.has_attr(name):
                copy.erase_attr(name)
        if attrs.get("sparse"):  # a sparse gradient has the same values, but fits no bucket
            copy.set_bool_attr("sparse", False)
        mutates = pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
        _templates[key] = Template(copy, {key: _plain(value) for key, value in attrs.items()}, mutates)
    return _noting(_templates[key], NOTED.get(op.id(), {}))


@lru_cache(maxsize=4096)
def with_shape(template: Template, shape: tuple[int, ...]) -> Template:
    """For an op that has its result's shape as an attribute."""
    program = paddle.static.Program()
    with modes.building(program):
        copy = _clone(template.op, _placeholder("float32"))
        copy.set_int_array_attr("shape", list(hinted(shape)))
        noted = {name: template.attrs[name] for name in template.changed if name != "shape"}
        return _noting(template_of(copy), noted | ({"shape": shape} if is_symbolic(shape) else {}))


@cache
def copy_template() -> Template:
    program = paddle.static.Program()
    with modes.building(program):
        return template_of(paddle.assign(paddle.ones([2])).get_defining_op())


def _plain(value: Any) -> Any:
    if isinstance(value, paddle.dtype):
        return None if value.name == "UNDEFINED" else dtype_name(value)
    return value


def _type(like: Value | Meta) -> Any:
    return pir.create_shaped_type(_placeholder(like.dtype).type(), list(map(hint, like.shape)))


def _absent() -> Any:
    """The type of a list's item that is not computed."""
    return pir.fake_value().type()


def declare(name: str, like: Value | Meta) -> Any:
    """An input of the program being built. Without a place, its tensor is checked and moved to the device."""
    place = modes.place() if isinstance(like, Meta) else paddle.CPUPlace() if like.on_host else paddle.base.core.Place()
    return paddle._pir_ops.data(name, list(like.shape), DTYPES[like.dtype], place)


@cache
def _input_template(dtype: str, is_meta: bool, on_host: bool, place: str) -> Any:
    like = Meta((), dtype) if is_meta else Value((), dtype, on_host=on_host)
    with modes.building(_library):
        copy = declare("input", like).get_defining_op()
    copy.erase_attr("op_callstack")
    return copy


def cloned_input(name: str, like: Value | Meta) -> Any:
    """As `declare`, without a line of source. Paddle takes several times as long to build an op as to clone one."""
    is_meta, on_host = isinstance(like, Meta), isinstance(like, Value) and like.on_host
    copy = _input_template(like.dtype, is_meta, on_host, str(modes.place())).clone(pir.IrMapping(), _KEEP_OPERANDS)
    copy.set_str_attr("name", name)
    copy.set_int_array_attr("shape", list(like.shape))
    copy.result(0).set_type(_type(like))
    return copy.result(0)


def constant(const: Const) -> Any:
    place = paddle.CPUPlace() if const.on_host else paddle.base.core.Place()
    if isinstance(const.value, tuple) and ("int" not in const.dtype or len(const.shape) != 1):
        return paddle.assign(np.array(const.value, const.dtype)).reshape(const.shape)
    if isinstance(const.value, tuple):
        return paddle._pir_ops.full_int_array(list(const.value), DTYPES[const.dtype], place)
    return paddle._pir_ops.full(list(const.shape), const.value, DTYPES[const.dtype], place)


def emit(op: Op, resolve: Callable[[Value | Meta], Any]) -> tuple[Any, list[Any]]:
    """As `emit_as_is`, but an op that this device cannot run becomes its formula, or runs in float32."""
    formula = None if callable(op.impl) else formula_for(op)
    if formula is None:
        return (_emit_widened if _needs_widening(op) else emit_as_is)(op, resolve)
    found = formula(*(constant(arg) if isinstance(arg, Const) else arg and resolve(arg) for arg in op.args), **op.attrs)
    pairs = zip_longest(op.results, found)
    return None, [paddle.zeros([abs(n) for n in v.shape], v.dtype) if result is None else result for v, result in pairs]


def _needs_widening(op: Op) -> bool:
    """In a plan, a pass has seen to these. They are left in what runs straight from a trace, as an export does."""
    if callable(op.impl):  # spelt with other ops than that of its kind
        return op.result.dtype in LOW_PRECISION and modes.device() == "cpu"
    types = {arg.dtype for arg in flatten(op.args) if isinstance(arg, Value | Const) and arg.dtype in LOW_PRECISION}
    return not all(has_kernel(op.kind, dtype) for dtype in types) and has_kernel(op.kind, "float32")


def _emit_widened(op: Op, resolve: Callable[[Value | Meta], Any]) -> tuple[Any, list[Any]]:
    args, outs = (with_type(ports, LOW_PRECISION, "float32") for ports in (op.args, op.outs))
    given = dict(zip(flatten(args), flatten(op.args)))

    def widened(arg: Value | Meta) -> Any:
        source = resolve(given.get(arg, arg))
        return source if source.dtype == DTYPES[arg.dtype] else source.cast(arg.dtype)

    clone, results = emit_as_is(op.replace(args=args, outs=outs), widened)
    return clone, [r.cast(v.dtype) if v.dtype in LOW_PRECISION else r for v, r in zip(op.results, results)]


def emit_as_is(op: Op, resolve: Callable[[Value | Meta], Any]) -> tuple[Any, list[Any]]:
    """Append `op` to the program being built. Returns the PIR op, and a PIR value for each of `op.results`."""

    def operand(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return paddle._pir_ops.builtin_combine([operand(item) for item in arg])
        return constant(arg) if isinstance(arg, Const) else arg and resolve(arg)

    operands = [operand(arg) for arg in op.args]
    if callable(op.impl):
        (spelt := op.impl(op.result.dtype, *operands)).set_type(_type(op.result))
        return None, [spelt]
    for index in set(op.impl.mutates.values()):
        if operands[index] is not None and not isinstance(op.args[index], tuple):
            operands[index] = paddle._pir_ops.assign(operands[index])  # values never change
    if takes_seed(op) and op.seed is not None:
        operands[1] = resolve(op.seed)
    clone = _clone(op.impl.op, _placeholder("float32"))
    if is_symbolic(op.impl):
        NOTED[clone.id()] = {name: op.attrs[name] for name in op.impl.changed}
    for index, source in enumerate(operands):
        if source is not None:
            clone.operand(index).set_source(source)
    results: list[Any] = []
    for out, result in zip(op.outs, clone.results()):
        if isinstance(out, tuple):
            result.set_type(pir.create_vec_type([_type(v) if v else _absent() for v in out]))
            results.append(tuple(paddle._pir_ops.builtin_split(result)))
        else:
            if out is not None:
                result.set_type(_type(out))
            results.append(result)
    return clone, [result for out, result in zip(flatten(op.outs), flatten(results)) if out is not None]


def takes_seed(op: Op) -> bool:
    """Whether a random op has an operand for its seed. The others draw from the global generator."""
    return op.kind == "dropout"
