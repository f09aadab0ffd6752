"""The program with `quantize_linear` and `dequantize_linear`, for paddle2onnx."""

from collections.abc import Sequence

import numpy as np

from autostrategy.backend.legacy.ops import translate
from autostrategy.backend.legacy.program import LegacyProgram
from autostrategy.compression.int8.patterns import TOP, Patterns
from autostrategy.graph import Op, Value
from autostrategy.graph.ops import Trait, has


def qdq_program(found: Patterns, names: Sequence[str]) -> bytes:
    program = LegacyProgram(found.graph, names)
    # ONNX Runtime fails on a dequantized weight with several readers, so a tied one is left to a cast.
    alone = [op for op in found.layers if len(found.graph.users[op.args[1]]) == 1]
    weights = {op.args[1]: found.layers[op].weight for op in alone}
    roundings = {op.args[0]: layer.rounding for op, layer in found.layers.items()}
    for op in found.graph.ops:
        if weight := weights.get(op.result):
            _linear(program, "dequantize_linear", weight.levels, op.result, weight.steps, weight.axis)
        elif rounding := roundings.get(op.result):
            # ONNX saturates at -128 and 127, whatever the levels of training.
            clipped = program.apply("clip", rounding.source, min=-rounding.limit, max=rounding.limit)
            levels, steps = clipped.like(), np.array([1 / rounding.inverse])
            _linear(program, "quantize_linear", clipped, levels, steps, None)
            _linear(program, "dequantize_linear", levels, op.result, steps, None)
        elif has(op, Trait.CONVOLUTION):
            # paddle2onnx aborts if it finds a batch norm right after a convolution whose weight is computed.
            translate(program, op.replace(outs=(convolved := op.result.like(),)))
            program.add("assign", {"X": convolved}, {"Out": op.result})
        elif _is_linear_bias(found, op):
            # ONNX Runtime would merge an addition into a Gemm, which it computes in float.
            negated = program.apply("scale", op.args[1], scale=-1.0)
            program.add("elementwise_sub", {"X": op.args[0], "Y": negated}, {"Out": op.result})
        elif op.kind == "scale" and op.attrs["bias_after_scale"] and 0 < abs(op.attrs["bias"]) < 1e-5:
            # paddle2onnx takes so small a bias, such as a norm's epsilon, for zero.
            translate(program, op.replace(outs=(scaled := op.result.like(),), attrs={**op.attrs, "bias": 0.0}))
            bias = program.constant(np.array(op.attrs["bias"], scaled.dtype))
            program.add("elementwise_add", {"X": scaled, "Y": bias}, {"Out": op.result})
        else:
            translate(program, op)
    return program.serialized()


def _is_linear_bias(found: Patterns, op: Op) -> bool:
    layer = found.graph.producers.get(op.args[0]) if op.kind == "add" else None
    return layer in found.layers and layer.kind == "matmul" and len(op.inputs) == 2 and len(op.result.shape) == 2


def _linear(program: LegacyProgram, kind: str, x: Value, result: Value, steps: np.ndarray, axis: int | None) -> None:
    """Paddle's scale is the value of the highest level, not the step."""
    scale, zero = (program.constant(each.astype("float32")) for each in (steps * TOP, np.zeros(1)))
    if kind == "dequantize_linear":
        # paddle2onnx drops a rounding whose two ops are adjacent, unless the layer's output is quantized too.
        x = program.apply("assign", x)
    inputs = {"X": x, "Scale": scale, "ZeroPoint": zero}
    program.add(kind, inputs, {"Y": result}, quant_axis=-1 if axis is None else axis, bit_length=8)
