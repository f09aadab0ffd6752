"""Running a region of a low-precision model on a CPU, which lacks most float16 and bfloat16 kernels."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import paddle
from paddle import _C_ops
from paddle.utils import flatten, map_structure

from autostrategy.backend import modes
from autostrategy.backend.capture.patching import Replacement, replaced
from autostrategy.backend.state.weights import Weight
from autostrategy.graph.dtypes import LOW_PRECISION

_OPERATORS = "add sub mul truediv pow matmul neg lt le gt ge eq ne radd rsub rmul rtruediv rpow"


def widening(weights: Iterable[Weight]) -> AbstractContextManager[None]:
    """Within, an op without a kernel for its type computes in float32 and rounds its result."""
    is_needed = modes.device() == "cpu" and any(weight.dtype in LOW_PRECISION for weight in weights)
    return replaced(_replacements()) if is_needed else nullcontext()


@cache
def _names() -> list[tuple[Any, str]]:
    ops = [(_C_ops, name) for name, op in vars(_C_ops).items() if callable(op) and not name.endswith("_")]
    return ops + [(paddle.Tensor, f"__{name}__") for name in _OPERATORS.split()]


def _replacements() -> list[Replacement]:
    return [(owner, name, _widened(getattr(owner, name))) for owner, name in _names()]


def _is_low(item: Any) -> bool:
    return isinstance(item, paddle.Tensor) and item.dtype in (paddle.float16, paddle.bfloat16)


def _widened(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        try:
            return op(*args, **options)
        except RuntimeError as error:
            low = next(filter(_is_low, flatten([args, options])), None)
            if low is None or "is not registered" not in str(error):
                raise
        args, options = map_structure(lambda item: item.astype("float32") if _is_low(item) else item, (args, options))
        found = op(*args, **options)
        first, *others = found if isinstance(found, tuple | list) else [found]
        first = first.astype(low.dtype) if first.dtype == paddle.float32 else first
        return (first, *others) if isinstance(found, tuple | list) else first

    return call
