"""Building a `.pdmodel` program that reads the weights of a graph's PIR export."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from paddle.base import core

from autostrategy.backend.inference import variables_read
from autostrategy.graph import Graph, Value

Ports: TypeAlias = Mapping[str, Value | Sequence[Value]]

_KINDS = core.VarDesc.VarType
_TYPES = {
    "bool": _KINDS.BOOL,
    "uint8": _KINDS.UINT8,
    "int8": _KINDS.INT8,
    "int16": _KINDS.INT16,
    "int32": _KINDS.INT32,
    "int64": _KINDS.INT64,
    "float32": _KINDS.FP32,
}


class UnsupportedError(Exception):
    """The graph has an op or a type that is not translated. The message names it."""


class _Op(NamedTuple):
    kind: str
    inputs: dict[str, list[Value]]
    outputs: dict[str, list[Value]]
    attrs: Mapping[str, Any]


def type_code(dtype: str) -> int:
    return int(_type(dtype))


def _type(dtype: str) -> Any:
    if dtype not in _TYPES:
        raise UnsupportedError(f"a tensor of {dtype}")
    return _TYPES[dtype]


def _lists(ports: Ports) -> dict[str, list[Value]]:
    return {slot: [given] if isinstance(given, Value) else list(given) for slot, given in ports.items()}


def _values(ports: Mapping[str, list[Value]]) -> list[Value]:
    return [value for values in ports.values() for value in values]


class LegacyProgram:
    """Ops are added in order, over the graph's values and new ones. Those that no output needs are left out."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        """`names` are those of the batch's arrays."""
        self._graph = graph
        self._feeds = {value: names[feed.number] for value, feed in graph.feeds.items()}
        self._ops: list[_Op] = []
        self._sealed: set[Value] = set()

    def add(self, kind: str, inputs: Ports, outputs: Ports, **attrs: Any) -> None:
        self._ops.append(_Op(kind, _lists(inputs), _lists(outputs), attrs))

    def apply(self, kind: str, x: Value, y: Value | None = None, like: Value | None = None, **attrs: Any) -> Value:
        """An op from X, or X and Y, to Out, which has the type of `like` or else of `x`."""
        result = (like or x).like()
        self.add(kind, {"X": x} | ({"Y": y} if y else {}), {"Out": result}, **attrs)
        return result

    def constant(self, array: np.ndarray) -> Value:
        result, slot = Value(array.shape, array.dtype.name), f"{array.dtype.name.replace('float', 'fp')}_values"
        attrs = {"shape": list(array.shape), "dtype": type_code(result.dtype), slot: array.ravel().tolist()}
        self.add("assign_value", {}, {"Out": result}, **attrs)
        return result

    def seal(self, value: Value) -> None:
        """Keep Paddle Inference from fusing the op that makes `value` with the next, by giving it a second reader."""
        self._sealed.add(value)

    def serialized(self) -> bytes:
        # oneDNN's layouts must not reach the caller, and `assign` has no kernel that keeps them.
        outputs = [self.apply("assign", output.value) for output in self._graph.outputs.values()]
        weights = {self._graph.variables[name].value: name for name in sorted(variables_read(self._graph))}
        names = weights | self._feeds | {value: f"fetch_name_{number}" for number, value in enumerate(outputs)}
        ops, program = self._needed(outputs), core.ProgramDesc()
        block = program.block(0)
        for value in (value for op in ops for value in _values(op.outputs)):
            names.setdefault(value, f"value@{len(names)}")
        for value, name in names.items():
            variable = _declare(block, name, _KINDS.DENSE_TENSOR, value in weights)
            variable.set_dtype(_type(value.dtype))
            variable.set_shape(list(value.shape))
        _declare(block, "feed", _KINDS.FEED_MINIBATCH, True)
        _declare(block, "fetch", _KINDS.FETCH_LIST, True)
        for column, name in enumerate(self._feeds.values()):
            _append(block, "feed", {"X": ["feed"]}, {"Out": [name]}, {"col": column})
        for kind, *ports, attrs in ops:
            reads, writes = ({slot: [names[v] for v in values] for slot, values in each.items()} for each in ports)
            _append(block, kind, reads, writes, attrs)
        for column, value in enumerate(outputs):
            _append(block, "fetch", {"X": [names[value]]}, {"Out": ["fetch"]}, {"col": column})
        return program.serialize_to_string()

    def _needed(self, outputs: Sequence[Value]) -> list[_Op]:
        needed, ops = set(outputs), []
        for op in reversed(self._ops):
            if made := [value for value in _values(op.outputs) if value in needed and value not in _values(op.inputs)]:
                for value in filter(self._sealed.__contains__, made):
                    ops.append(_Op("shape", {"Input": [value]}, {"Out": [Value((len(value.shape),), "int32")]}, {}))
                ops.append(op)
                needed.update(_values(op.inputs))
        return ops[::-1]


def _declare(block: Any, name: str, kind: Any, persistable: bool) -> Any:
    variable = block.var(name.encode())
    variable.set_type(kind)
    variable.set_persistable(persistable)
    return variable


def _append(
    block: Any, kind: str, inputs: dict[str, list[str]], outputs: dict[str, list[str]], attrs: Mapping[str, Any]
) -> None:
    op = block.append_op()
    op.set_type(kind)
    for slot, names in inputs.items():
        op.set_input(slot, names)
    for slot, names in outputs.items():
        op.set_output(slot, names)
    try:
        for name, value in attrs.items():
            if isinstance(value, float):
                op._set_float32_attr(name, value)
            elif isinstance(value, list) and value and isinstance(value[0], float):
                op._set_float32s_attr(name, value)
            else:
                op._set_attr(name, value)
        if kind != "assign_value":  # its default for the newer spelling of the values would hide them
            op.check_attrs()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"the op {kind} with these attributes") from error
