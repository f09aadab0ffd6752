"""Finding, in a shrunk graph, the activations and weights that fit int8, and the layers that read one of each."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autostrategy.backend.legacy.ops import kind_of
from autostrategy.graph import Const, Graph, Op, Value

TOP = 127  # the highest level


class Rounding(NamedTuple):
    """round(clip(source * inverse, -top, top)) / inverse"""

    source: Value
    inverse: float
    top: float

    @property
    def limit(self) -> float:
        return self.top / self.inverse


class Weight(NamedTuple):
    levels: Value  # a variable of int8
    steps: np.ndarray  # a vector: one step, or one for each index along `axis`
    axis: int | None


class Layer(NamedTuple):
    rounding: Rounding
    weight: Weight


class Patterns:
    def __init__(self, graph: Graph, arrays: Mapping[str, np.ndarray]) -> None:
        self.graph = graph
        self.arrays = {graph.variables[name].value: array for name, array in arrays.items()}
        self.roundings = {op.result: rounding for op in graph.ops if (rounding := self._rounding(op))}
        self.weights = {op.result: weight for op in graph.ops if (weight := self._weight(op))}
        self.layers = {op: layer for op in graph.ops if (layer := self._layer(op))}

    def _rounding(self, op: Op) -> Rounding | None:
        """The ops of `absmax.rounded_activation`, of which `op` is the last."""
        chain: list[Op] = []
        each: Op | None = op
        for kind in ("scale", "round", "clip", "scale"):
            if each is None or each.kind != kind or each.attrs.get("bias") or each.attrs.get("decimals"):
                return None
            chain.append(each)
            each = self.graph.producers.get(each.args[0])
        operands = [arg for link in chain for arg in link.args[1:]]
        if op.result.dtype != "float32" or not all(isinstance(arg, Const) for arg in operands):
            return None
        step, low, top, inverse = (arg.value for arg in operands)
        fits = top == -low and top in range(1, TOP + 1) and step > 0 and abs(step * inverse - 1) < 1e-6
        return Rounding(chain[-1].args[0], inverse, top) if fits else None

    def _weight(self, op: Op) -> Weight | None:
        """The ops of `Store.quantized` for plain int8."""
        cast = self.graph.producers.get(op.args[0]) if op.kind == "multiply" else None
        if cast is None or cast.kind != "cast" or not all(v in self.arrays for v in (cast.args[0], op.args[1])):
            return None
        levels, steps = cast.args[0], self.arrays[op.args[1]]
        axes = [axis for axis, size in enumerate(steps.shape) if size > 1]
        if levels.dtype != "int8" or steps.ndim != len(levels.shape) or len(axes) > 1 or not steps.all():
            return None
        return Weight(levels, steps.ravel(), axes[0] if axes else None)

    def _layer(self, op: Op) -> Layer | None:
        if kind_of(op) in ("conv2d", "depthwise_conv2d") and op.attrs["data_format"] == "NCHW":
            axis = 0
        elif op.kind == "matmul" and not op.attrs["transpose_x"] and len(op.args[1].shape) == 2:
            axis = int(not op.attrs["transpose_y"])
        else:
            return None
        rounding, weight = self.roundings.get(op.args[0]), self.weights.get(op.args[1])
        if rounding and weight and weight.axis in (None, axis) and 2 <= len(op.args[0].shape) <= 4:
            return Layer(rounding, weight)
        return None
