"""The pass that rounds weights and activations in forward, and lets their gradients straight through.

The rounding is made of Paddle's own ops, so the passes that split and place a graph see through it.
"""

from typing import Any

import paddle

from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compression.transforms.absmax import KEY, rounded_activation, rounded_weight
from autostrategy.graph import Graph, Op, Value, name_patterns
from autostrategy.graph.ir import DETACH
from autostrategy.graph.primitives.python import lines_with_products
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.stateful_pass import StatefulPass
from autostrategy.strategy.execution import QATConfig

from . import ranges
from .products import Product, products


@register_pass("qat")
class QuantizationAware(StatefulPass):
    phase = "numerics"
    sections = ("qat",)
    after = provides = ("compression",)

    def __init__(self, *configs: Any, **attrs: Any) -> None:
        super().__init__(*configs, **attrs)
        self._axes: dict[str, int | None] = {}  # of the quantized weights
        self._seen: dict[str, float] = {}

    def apply(self, graph: Graph, context: Context) -> Graph:
        found, rewriter = self._products(graph, context), context.rewriter(graph)
        weights = {graph.variables[product.weight].value: product.weight for product in found.values()}
        for op in rewriter:
            if op in found:
                op = _with_activation(op, found[op], self._activation(rewriter, op.args[found[op].port], found[op]))
            # Each reader rounds a weight anew, since readers may be on different pipeline stages.
            own = {v: self._weight(rewriter, v, weights[v]) for v in op.inputs if v in weights and op.results}
            rewriter.keep(op.reading(lambda value, own=own: own.get(value, value)) if own else op)  # type: ignore[misc]
        return rewriter.finish()

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        """The graph with its activations rounded at today's ranges. `metadata` learns which weights are."""
        found, rewriter, bits = self._products(graph, context), context.rewriter(graph), self.config.activation_bits
        for op in rewriter:
            if op in found and (step := ranges.step_of(metadata, found[op].weight, bits)):
                x = rewriter.call(rounded_activation, op.args[found[op].port], 1 / step, step, bits)
                op = _with_activation(op, found[op], x)
            rewriter.keep(op)
        self._record(metadata)
        return rewriter.finish()

    def before_batch(self, state: State, context: Context) -> None:
        self._seen.clear()

    def after_update(self, state: State, context: Context, skipped: bool) -> None:
        if not skipped:
            ranges.advance(state, self._seen)
        self._record(state.counters.metadata, updates=state.counters.updates)

    def _record(self, metadata: dict[str, Any], **more: Any) -> None:
        metadata.setdefault(KEY, {}).update(weights=dict(self._axes), bits=self.config.weight_bits, **more)

    def _products(self, graph: Graph, context: Context) -> dict[Op, Product]:
        config = self.config
        if config.algo is not None:
            context.no_effect("qat.algo", "a range is the moving average of the largest magnitude")
        if not config.onnx_format:
            context.no_effect("qat.onnx_format", "the export always quantizes in separate ops")
        found = products(graph, context.decide("qat skipped", lambda: self._skipped(graph, context)))
        for line in lines_with_products(graph):
            context.note(f"qat: {line}: the layers that run inside the eager region here are not quantized")
        if not found:
            context.no_effect("qat.enable", "no linear or convolution layer is left to quantize")
        for product in found.values():
            self._axes.setdefault(product.weight, product.axis if config.channel_wise_abs_max else None)
        return found

    def _skipped(self, graph: Graph, context: Context) -> set[str]:
        names = name_patterns.layer_paths(graph) if name_patterns.has_layers(graph) else list(graph.variables)
        given = [
            pattern
            for pattern in self.config.not_quant_pattern
            if pattern not in QATConfig().not_quant_pattern
            or any(name_patterns.matches(pattern, name) for name in names)
        ]
        return set(name_patterns.find(graph, given, context.where("qat.not_quant_pattern")))

    def _weight(self, rewriter: Rewriter, weight: Value, name: str) -> Value:
        still = _detached(rewriter, weight)
        rounded, _ = rewriter.call(rounded_weight, still, self._axes[name], self.config.weight_bits)
        return rewriter.call(_straight_through, rounded, weight, still)

    def _activation(self, rewriter: Rewriter, x: Value, product: Product) -> Value:
        bits, still = self.config.activation_bits, _detached(rewriter, x)
        if rewriter.graph.training:
            largest = rewriter.call(_largest, still, product.features)
            rewriter.emit(ranges.OBSERVE, [largest], layer=product.weight, _seen=self._seen)
        numbers = [Value((), x.dtype) for _ in range(3)]
        inverse, step, is_known = rewriter.emit(ranges.STEPS, [], numbers, layer=product.weight, bits=bits).results
        rounded = rewriter.call(rounded_activation, still, inverse, step, bits)
        return rewriter.call(_straight_through, rounded, x, rewriter.call(paddle.multiply, still, is_known))


def _with_activation(op: Op, product: Product, x: Value) -> Op:
    return op.replace(args=(*op.args[: product.port], x, *op.args[product.port + 1 :]))


def _detached(rewriter: Rewriter, value: Value) -> Value:
    return rewriter.emit(DETACH, [value], [value.like()]).result


def _straight_through(rounded: Any, value: Any, still: Any) -> Any:
    return rounded + (value - still)


def _largest(x: Any, features: int) -> Any:
    """In two steps, so that where features are split only a vector is gathered."""
    others = [axis for axis in range(len(x.shape)) if axis != features]
    return paddle.max(paddle.max(x.abs(), others) if others else x.abs())
