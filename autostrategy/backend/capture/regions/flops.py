"""Counting the multiplies and adds of the products, convolutions and recurrent ops that run eagerly."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import paddle
from paddle import _C_ops

from autostrategy.backend.capture.patching import replaced
from autostrategy.backend.capture.regions.region import Part

Rule = Callable[..., int]  # gives the pairs of numbers that are multiplied, from the result and the arguments


def _size(tensor: Any, first: int = 0) -> int:
    return math.prod(tensor.shape[first:])


def _matmul(out: Any, x: Any = None, y: Any = None, transpose_x: bool = False, *_: Any, **named: Any) -> int:
    shape = (named["input"] if x is None else x).shape
    return _size(out) * int(shape[-2 if transpose_x is True and len(shape) > 1 else -1])


def _einsum(out: Any, operands: Sequence[Any], equation: str) -> int:
    terms = equation.partition("->")[0].split(",")
    sizes: dict[Any, int] = {}
    for term, operand in zip(terms, operands):
        before, dots, after = term.partition("...")
        spread = range(len(before) + len(after) - operand.ndim, 0) if dots else ()
        for label, size in zip([*before, *spread, *after], operand.shape):
            sizes[label] = max(size, sizes.get(label, 1))
    return math.prod(sizes.values()) if len(terms) > 1 else 0


_RULES: dict[str, Rule] = {
    "matmul bmm mv linear linear_v2": _matmul,
    "addmm baddbmm": lambda out, added, x, *_, **__: _matmul(out, x),
    "einsum": _einsum,
    "conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias": (
        lambda out, x, weight, *_: _size(out) * _size(weight, 1)
    ),
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": (
        lambda out, x, weight, *_: _size(x) * _size(weight, 1)
    ),
    "rnn": lambda out, x, states, weights, *_: math.prod(x.shape[:2]) * sum(map(_size, weights)),
}


def counting(part: Part) -> AbstractContextManager[None]:
    """Within, what Paddle computes eagerly adds to `part.flops`."""

    def counted(function: Any, rule: Rule) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            out = function(*args, **kwargs)
            if isinstance(out[0] if isinstance(out, tuple | list) else out, paddle.Tensor):
                part.flops += 2.0 * rule(out, *args, **kwargs)
            return out

        return call

    found = [(_C_ops, name, rule) for names, rule in _RULES.items() for name in names.split()]
    found.append((paddle.Tensor, "__matmul__", _matmul))  # it does not pass through `_C_ops`
    return replaced((owner, name, counted(getattr(owner, name), rule)) for owner, name, rule in found)
