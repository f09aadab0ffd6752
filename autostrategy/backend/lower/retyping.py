"""Paddle refuses to build an op at a type for which it has no kernel, but lowering can give a clone any type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autostrategy.graph import Const, Meta, Op, Value
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.ir import flatten, map_args


def with_type(args: Sequence[Any], old: Sequence[str], new: str) -> tuple[Any, ...]:
    """`args` with a new type for those of an `old` one. A constant on the host is a setting, and keeps its own."""

    def change(arg: Any) -> Any:
        if type(arg) is tuple:
            return tuple(map(change, arg))
        is_setting = isinstance(arg, Const) and arg.on_host
        return replace(arg, dtype=new) if getattr(arg, "dtype", None) in old and not is_setting else arg

    return tuple(map(change, args))


def is_low(args: Sequence[Any]) -> bool:
    return any(getattr(arg, "dtype", None) in LOW_PRECISION for arg in flatten(args))


def narrowed(ops: Sequence[Op], given: Mapping[Value, Value], results: Sequence[Any]) -> tuple[Any, Any]:
    """The ops and results of a function that was built on float32 stand-ins, for the values `given` in their place."""
    known, found = dict(given), []
    shapes = {Meta(v.shape, "float32"): Meta(v.shape, v.dtype) for v in given.values() if is_low([v])}

    def shaped(arg: Any) -> Any:
        return tuple(map(shaped, arg)) if type(arg) is tuple else shapes.get(arg, arg)

    for op in ops:
        before, op = op, op.replace(args=shaped(op.args)).reading(lambda value: known.get(value, value))
        types = {value.dtype for value in op.inputs if value.is_float}
        if len(types) == 1 and is_low(op.inputs) and not op.attrs.get("dtype"):
            (dtype,) = types
            op = op.replace(args=with_type(op.args, ["float32"], dtype), outs=with_type(op.outs, ["float32"], dtype))
            known.update(zip(before.results, op.results))
        found.append(op)
    return tuple(found), map_args(results, lambda value: known.get(value, value))
