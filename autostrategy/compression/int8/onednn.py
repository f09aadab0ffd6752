"""The program with oneDNN's int8 kernels, for Paddle Inference on x86.

Without VNNI those kernels add pairs of products in 16 bits, which saturate unless the activations are from 0 to 127.
So an input that may be negative is split into its positive and negative parts, which meet the weight and its negation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autostrategy.backend.legacy.ops import kind_of, reshaped, translate
from autostrategy.backend.legacy.program import LegacyProgram
from autostrategy.compression.int8.epilogues import Activation, Epilogue, epilogues, only_reader
from autostrategy.compression.int8.patterns import Layer, Patterns, Rounding
from autostrategy.graph import Graph, Op, Value

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softmax")
_KEEPS_SIGN = ("pool2d", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "dropout", "index_select", "split")
_KEEPS_COMMON_SIGN = ("concat", "add", "multiply")
_GEOMETRY = ("strides", "paddings", "padding_algorithm", "dilations", "groups", "data_format")


def onednn_program(found: Patterns, names: Sequence[str]) -> bytes:
    return _Writer(found, names).serialized()


def _never_negative(graph: Graph) -> set[Value]:
    values: set[Value] = set()
    for op in graph.ops:
        kind = kind_of(op)
        operands = op.args[0] if kind == "concat" else op.args if kind in _KEEPS_COMMON_SIGN else op.args[:1]
        if kind in _NEVER_NEGATIVE or (kind in (*_KEEPS_SIGN, *_KEEPS_COMMON_SIGN) and values.issuperset(operands)):
            values.update(op.results)
    return values


class _Writer:
    def __init__(self, found: Patterns, names: Sequence[str]) -> None:
        self._found, self._program = found, LegacyProgram(found.graph, names)
        self._unsigned, tails = _never_negative(found.graph), epilogues(found)
        # The two parts of a grouped convolution's input would have to be interleaved, so it stays in float.
        self._tails = {op: tails[op] for op in found.layers if not self._is_split(op) or op.attrs.get("groups", 1) == 1}
        self._levels: dict[Rounding, Value] = {}

    def serialized(self) -> bytes:
        ends = {tail.result: op for op, tail in self._tails.items()}
        for op in self._found.graph.ops:
            if layer := ends.get(op.result):
                self._layer(layer, self._found.layers[layer], self._tails[layer])
            elif rounding := self._found.roundings.get(op.result):
                levels = self._quantized(self._clipped(rounding), rounding.inverse, "int8")
                self._program.add("dequantize", {"Input": levels}, {"Output": op.result}, Scale=rounding.inverse)
            else:
                translate(self._program, op)
        return self._program.serialized()

    def _is_split(self, op: Op) -> bool:
        return self._found.layers[op].rounding.source not in self._unsigned

    def _layer(self, op: Op, layer: Layer, tail: Epilogue) -> None:
        program, is_linear = self._program, op.kind == "matmul"
        weight, bias, steps = self._operands(op, layer, tail)
        inputs = {"Input": self._input(op, layer.rounding), "W" if is_linear else "Filter": weight}
        result, activation, output_scale = tail.result, tail.activation, 1.0
        if following := self._following(tail):
            # The kernel rounds for the next layer. Only under a relu's name does it give uint8.
            result = self._levels[following] = result.like(dtype="uint8")
            limit = min(following.limit, activation.beta or np.inf)
            activation, output_scale = Activation("relu6", 0.0, limit), following.inverse
        attrs: dict[str, Any] = dict(zip(("fuse_activation", "fuse_alpha", "fuse_beta"), activation))
        attrs.update(Scale_in=layer.rounding.inverse, Scale_weights=(1 / steps).tolist(), Scale_out=output_scale)
        attrs.update(force_fp32_output=not following, use_mkldnn=True, mkldnn_data_type="int8")
        inputs.update({"Bias": bias} if bias else {})
        if is_linear:
            attrs.update(in_num_col_dims=len(result.shape) - 1, activation_type="relu" if following else "")
            program.add("fc", inputs, {"Out": result}, **attrs)
        else:
            attrs.update({name: op.attrs[name] for name in _GEOMETRY})
            program.add("fused_conv2d", inputs, {"Output": result}, **attrs)
        program.seal(result)  # Paddle's fusions take no account of the scales

    def _following(self, tail: Epilogue) -> Rounding | None:
        """The rounding of another int8 layer's input, if nothing else reads the relu that ends `tail`."""
        if tail.activation.name not in ("relu", "relu6"):
            return None
        value = tail.result
        while reader := only_reader(self._found, value):
            value = reader.result
            if rounding := self._found.roundings.get(value):
                is_direct = rounding.source is tail.result and only_reader(self._found, value) in self._tails
                return rounding if is_direct else None
        return None

    def _input(self, op: Op, rounding: Rounding) -> Value:
        if rounding in self._levels:
            return self._levels[rounding]
        clipped, axis = self._clipped(rounding), len(op.result.shape) - 1 if op.kind == "matmul" else 1
        levels = self._quantized(clipped, rounding.inverse, "uint8")
        if self._is_split(op):
            levels = self._joined(levels, self._quantized(clipped, -rounding.inverse, "uint8"), axis)
        if op.kind == "matmul" and len(levels.shape) > 2:
            levels = reshaped(self._program, levels, levels.shape)  # fc cannot merge the axes of a transposed layout
        return levels

    def _operands(self, op: Op, layer: Layer, tail: Epilogue) -> tuple[Value, Value | None, np.ndarray]:
        """The float weight and bias, which Paddle computes once as it loads, and the weight's steps."""
        program, weight, steps = self._program, op.args[1], layer.weight.steps.astype("float64")
        bias = tail.bias and reshaped(program, tail.bias, (tail.bias.numel,))
        if op.attrs.get("transpose_y"):
            transposed = weight.like(shape=weight.shape[::-1])
            program.add("transpose2", {"X": weight}, {"Out": transposed, "XShape": weight.like()}, axis=[1, 0])
            weight = transposed
        if tail.norm:
            (_, mean, variance, gamma, beta), epsilon = tail.norm.args, tail.norm.attrs["epsilon"]
            deviation = program.apply("sqrt", program.apply("scale", variance, scale=1.0, bias=epsilon))
            factor = program.apply("elementwise_div", gamma, deviation)
            weight = program.apply("elementwise_mul", weight, reshaped(program, factor, (factor.numel, 1, 1, 1)))
            offset = program.apply("elementwise_sub", mean, bias) if bias else mean
            bias = program.apply("elementwise_sub", beta, program.apply("elementwise_mul", offset, factor))
            steps = steps * self._found.arrays[gamma] / np.sqrt(self._found.arrays[variance] + epsilon)
        if self._is_split(op):
            weight = self._joined(weight, program.apply("scale", weight, scale=-1.0), int(op.kind != "matmul"))
        return weight, bias, np.where(np.abs(steps) < 1e-30, 1, steps)  # a norm's factor may be zero

    def _clipped(self, rounding: Rounding) -> Value:
        return self._program.apply("clip", rounding.source, min=-rounding.limit, max=rounding.limit)

    def _quantized(self, x: Value, scale: float, dtype: str) -> Value:
        levels = x.like(dtype=dtype)
        self._program.add("quantize", {"Input": x}, {"Output": levels}, Scale=scale, is_negative_input=dtype == "int8")
        return levels

    def _joined(self, first: Value, second: Value, axis: int) -> Value:
        both = first.like(shape=tuple(2 * size if place == axis else size for place, size in enumerate(first.shape)))
        self._program.add("concat", {"X": [first, second]}, {"Out": both}, axis=axis)
        return both
