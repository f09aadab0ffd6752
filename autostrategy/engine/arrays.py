"""The user's tensors, lists and shapes as NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy import limits
from autostrategy.backend import tensors
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.errors import ModelError
from autostrategy.graph.dtypes import ITEMSIZE


def is_array(item: Any) -> bool:
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind not in "OSU"
    return (
        isinstance(item, paddle.Tensor | paddle.static.InputSpec)
        or hasattr(item, "__array_interface__")
        or (hasattr(item, "__array__"))
    )


def is_numbers(item: Any) -> bool:
    """Whether it is a number, or lists of numbers alone."""
    if isinstance(item, list | tuple):
        return bool(item) and all(map(is_numbers, item))
    return isinstance(item, int | float | np.number | np.bool_)


def as_array(item: Any, name: str) -> np.ndarray:
    if isinstance(item, paddle.static.InputSpec):  # shapes only: a view of one element
        shape = [1 if size is None or size < 0 else size for size in item.shape]
        return placeholder(shape, tensors.dtype_name(item.dtype))
    refuse_sharded(item, name)
    try:
        array = tensors.to_numpy(item) if isinstance(item, paddle.Tensor) else np.asarray(item)
    except ValueError as error:
        raise ModelError(f"{name} is not an array; pad its samples to one shape ({error})") from error
    if type(item) in (list, tuple, float) and array.dtype == np.float64:  # as paddle.to_tensor does
        array = array.astype(paddle.get_default_dtype())
    if array.dtype.name not in ITEMSIZE:
        raise ModelError(f"{name} holds {array.dtype.name}, not numbers of a type that Paddle has; convert it")
    return array


def placeholder(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Zeros that take no memory."""
    limits.SAMPLES.check(shape[0] if len(shape) else 1, "the first dimension of a spec", error=ModelError)
    limits.ELEMENTS.check(math.prod(shape), "the shape of a spec", error=ModelError)
    return np.broadcast_to(np.zeros((), dtype), shape)
