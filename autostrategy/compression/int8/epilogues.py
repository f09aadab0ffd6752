"""The ops after a layer that its kernel can do too: a bias, a batch norm and an activation."""

from dataclasses import dataclass
from typing import NamedTuple

from autostrategy.backend.legacy.ops import kind_of, uses_running_statistics
from autostrategy.compression.int8.patterns import Patterns
from autostrategy.graph import Op, Value
from autostrategy.graph.analysis import from_batch


class Activation(NamedTuple):
    """As oneDNN names it."""

    name: str = ""
    alpha: float = 0.0
    beta: float = 0.0


_ACTIVATIONS = {
    "relu": Activation("relu"),
    "relu6": Activation("relu6", 0.0, 6.0),
    "hardswish": Activation("hard_swish", 1 / 6, 0.5),
    "silu": Activation("swish", 1.0),
    "swish": Activation("swish", 1.0),
    "tanh": Activation("tanh"),
}


@dataclass
class Epilogue:
    result: Value  # of its last op
    activation: Activation
    bias: Value | None = None
    norm: Op | None = None


def epilogues(found: Patterns) -> dict[Op, Epilogue]:
    batched = from_batch(found.graph)
    return {op: _epilogue(found, op, batched) for op in found.layers}


def only_reader(found: Patterns, value: Value) -> Op | None:
    readers = found.graph.users.get(value, [])
    is_output = any(output.value is value for output in found.graph.outputs.values())
    return readers[0] if len(readers) == 1 and readers[0].args[0] is value and not is_output else None


def _epilogue(found: Patterns, layer: Op, batched: set[Value]) -> Epilogue:
    tail, is_linear = Epilogue(layer.result, Activation()), layer.kind == "matmul"
    shape = layer.result.shape
    per_feature = [shape[-1:]] if is_linear else [(1, shape[1], 1, 1), (shape[1], 1, 1)]
    op = only_reader(found, tail.result)
    bias = op.args[1] if op and kind_of(op) == "add" else None
    if op and isinstance(bias, Value) and bias not in batched and bias.shape in per_feature:
        tail.result, tail.bias = op.result, bias
    op = only_reader(found, tail.result)
    if op and not is_linear and _is_fixed_norm(found, op):
        tail.result, tail.norm = op.result, op
    op = only_reader(found, tail.result)
    if op and kind_of(op) == "gelu":
        tail.result, tail.activation = op.result, Activation("gelu_tanh" if op.attrs["approximate"] else "gelu_erf")
    elif op and kind_of(op) in _ACTIVATIONS:
        tail.result, tail.activation = op.result, _ACTIVATIONS[kind_of(op)]
    return tail


def _is_fixed_norm(found: Patterns, op: Op) -> bool:
    if kind_of(op) != "batch_norm" or op.attrs["data_format"] != "NCHW":
        return False
    return uses_running_statistics(op) and all(arg in found.arrays for arg in op.args[1:])
