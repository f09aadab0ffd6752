"""Quantizing what linear and convolution layers read."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from autostrategy.backend import tensors
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.compression.transforms.quantize import Grid, fake_quantize
from autostrategy.compression.transforms.records import KEY
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.stateful_pass import StatefulPass

from .sites import SECTION, Sites, site_of

_MOMENTUM = 0.95
_BITS = "activation bits"
_NOTHING = (-math.inf, -math.inf)
# What each layer has read in this update on this rank: minus the minimum, and the maximum.
_seen: "WeakKeyDictionary[State, dict[str, Any]]" = WeakKeyDictionary()


def _ranges(state: State) -> dict[str, list[float]]:
    return state.counters.metadata.setdefault(KEY, {}).setdefault("ranges", {})


def _quantize(ctx: ExecutionContext, op: Op, x: Any) -> Any:
    attrs, state = op.attrs, ctx.state
    waits, layer = attrs["offset"] - state.counters.updates, attrs["layer"]
    if 0 in x.shape:
        return x.clone()
    if attrs["per"] != "static":
        groups = x.shape[0] if attrs["per"] == "sample" else math.prod(x.shape[:-1])
        return x.clone() if waits > 0 else fake_quantize(x, Grid(attrs["bits"], attrs["symmetric"], groups))
    # A micro-batch cannot know the whole batch's range, so it uses that of the updates before.
    if waits <= 1 and ctx.update and ctx.micro_batch.real:
        wide, seen = tensors.cast(x, "float32"), _seen.setdefault(state, {})
        seen[layer] = np.maximum(seen.get(layer, _NOTHING), (-wide.min().item(), wide.max().item()))
    span = _ranges(state).get(layer)
    if waits > 0 or span is None:
        return x.clone()
    return fake_quantize(x, Grid(attrs["bits"], attrs["symmetric"]), (span[0], span[1]))


QUANTIZE = Primitive("quantize_activation", _quantize, vjp=lambda rewriter, op, grads, wanted: list(grads))


@register_pass("activation_quantization")
class ActivationQuantization(StatefulPass):
    sections = (f"{SECTION}.activation_quantization",)
    after = ("kept_layers",)
    provides = ("compression", "rounded_activations")

    def enabled(self, mesh: Mesh) -> bool:
        return bool(self.config.shared_parameters.enabled)

    def _choose(self, graph: Graph, context: Context) -> dict[str, int]:
        groups = Sites(graph, context).grouped(self.name, self.config.different_groups, ("linear", "convolution"))
        return {site.path: group.params.bits for _, group, found in groups for sites in found for site in sites}

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        return self.apply(graph, context)

    def apply(self, graph: Graph, context: Context) -> Graph:
        shared, rewriter = self.config.shared_parameters, context.rewriter(graph)
        bits = context.decide(_BITS, lambda: self._choose(graph, context))
        for op in rewriter:
            site = site_of(graph, op)
            if site is None or site.path not in bits or not isinstance(op.args[0], Value):
                rewriter.keep(op)
                continue
            per = "sample" if site.kind == "convolution" else "token"
            rounded = rewriter.emit(
                QUANTIZE,
                op.args[:1],
                [op.args[0].like()],
                bits=bits[site.path],
                symmetric=shared.quantization_type == "symmetric",
                per="static" if shared.range_calibration == "static" else per,
                offset=shared.schedule_offset,
                layer=site.path,
            )
            rewriter.keep(op, args=(rounded.result, *op.args[1:]))
        return rewriter.finish()

    def before_batch(self, state: State, context: Context) -> None:
        _seen.pop(state, None)

    def after_update(self, state: State, context: Context, skipped: bool) -> None:
        shared = self.config.shared_parameters
        if skipped or shared.range_calibration != "static" or state.counters.updates < shared.schedule_offset:
            return
        layers, seen, ranges = context.decisions[_BITS], _seen.get(state, {}), _ranges(state)
        ends = tensors.from_numpy(np.array([seen.get(layer, _NOTHING) for layer in layers], "float32"))
        state.axes.group("world").all_reduce(ends, "the ranges of the activations", "max")
        for layer, span in zip(layers, tensors.to_numpy(ends) * np.array([-1.0, 1.0])):
            if np.isfinite(span).all():
                ranges[layer] = (_MOMENTUM * np.array(ranges.get(layer, span)) + (1 - _MOMENTUM) * span).tolist()
