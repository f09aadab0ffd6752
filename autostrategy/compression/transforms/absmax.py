"""The rounding of `qat`: symmetric, with the largest magnitude on the last level. It is eager or static alike."""

from typing import Any

import paddle

KEY = "qat"  # in the counters' metadata


def top_level(bits: int) -> float:
    return 2.0 ** (bits - 1) - 1


def rounded_weight(weight: Any, axis: int | None, bits: int) -> tuple[Any, Any]:
    """The weight on its levels, and their step. With an `axis`, each index along it has its own."""
    others = [other for other in range(len(weight.shape)) if other != axis]
    largest = paddle.max(weight.abs(), others, keepdim=True)
    largest = largest + (1 - largest.sign())  # a channel of zeros has any step
    step = largest * (1 / top_level(bits))
    return paddle.round(weight / largest * top_level(bits)) * step, step


def rounded_activation(x: Any, inverse: Any, step: Any, bits: int) -> Any:
    return paddle.round(paddle.clip(x * inverse, -top_level(bits), top_level(bits))) * step
