"""The running range of each layer's input.

All micro-batches of a batch are rounded with the range from before the update, and their largest magnitude joins it
afterwards. So no micro-batch waits for another, and the result does not depend on how the batch is divided.
"""

import math
from typing import Any

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compression.transforms.absmax import KEY, top_level
from autostrategy.graph import Op, Primitive
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.state.training_state import State

_MOMENTUM = 0.9


def step_of(metadata: dict[str, Any], layer: str, bits: int) -> float:
    """0 until the layer has had an input other than zeros."""
    total, count = metadata.get(KEY, {}).get("ranges", {}).get(layer, (0.0, 1.0))
    return total / count / top_level(bits)


def advance(state: State, seen: dict[str, float]) -> None:
    """Every rank must call it, with the largest magnitudes that it saw in this update."""
    everyone = state.axes.group("world").exchange(seen, "the ranges of qat")
    ranges = state.counters.metadata.setdefault(KEY, {}).setdefault("ranges", {})
    for layer in sorted({layer for own in everyone for layer in own}):
        total, count = ranges.get(layer, (0.0, 0.0))
        ranges[layer] = [_MOMENTUM * total + max(own.get(layer, 0.0) for own in everyone), _MOMENTUM * count + 1]


def _steps(ctx: ExecutionContext, op: Op) -> list[Tensor]:
    step = step_of(ctx.state.counters.metadata, op.attrs["layer"], op.attrs["bits"])
    numbers = (1 / step, step, 1.0) if step else (0.0, 0.0, 0.0)
    return [tensors.full((), number, result.dtype) for number, result in zip(numbers, op.results)]


def _observe(ctx: ExecutionContext, op: Op, magnitude: Tensor) -> tuple[()]:
    seen, largest = op.attrs["_seen"], tensors.to_numpy(magnitude).item()
    if ctx.micro_batch.real and math.isfinite(largest):
        seen[op.attrs["layer"]] = max(largest, seen.get(op.attrs["layer"], 0.0))
    return ()


STEPS = Primitive("qat_steps", _steps)  # the inverse of the step, the step, and whether there is one
OBSERVE = Primitive("qat_observe", _observe, effect=True)
