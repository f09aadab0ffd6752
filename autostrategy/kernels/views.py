"""Checked views of a kernel's arguments. Compiled code checks no bounds, so sizes are checked here."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

FLOAT32 = np.dtype(np.float32)
_NUMPY_FLOATS = frozenset((FLOAT32, np.dtype(np.float16)))


def bfloat16() -> np.dtype:
    import ml_dtypes  # it can take most of a second, which a run in float32 is spared

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    """Whether kernels can store floats as this type."""
    return dtype in _NUMPY_FLOATS or is_bfloat16(dtype)


def address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # strided, read-only, empty or bfloat16; this way takes three times as long
        return array.ctypes.data


def shaped(array: np.ndarray, *shape: int) -> np.ndarray:
    """A view of `array` with another shape; never a copy, which would swallow what a kernel writes."""
    if not array.flags.c_contiguous:
        raise ValueError(f"expected a C-contiguous array, got strides {array.strides}")
    if array.shape == shape:
        return array
    if array.size != math.prod(shape):
        raise ValueError(f"expected an array of {math.prod(shape)} elements, got shape {array.shape}")
    return array.reshape(shape)


def flat(*arrays: np.ndarray) -> list[np.ndarray]:
    """1-D views of arrays of one size."""
    return [shaped(array, arrays[0].size) for array in arrays]


def rows(*arrays: np.ndarray) -> list[np.ndarray]:
    """2-D views of arrays of one size, with the first one's last axis."""
    *leading, width = arrays[0].shape
    return [shaped(array, math.prod(leading), width) for array in arrays]


def planes(*images: np.ndarray) -> list[np.ndarray]:
    """2-D views, with a row for each of the first one's channels in each of its samples."""
    count = math.prod(images[0].shape[:2])
    return [shaped(image, count, math.prod(image.shape[2:])) for image in images]


def strided(array: np.ndarray, *shape: int) -> tuple[Any, ...]:
    """The address, the strides in elements and the dtype of an array of `shape` whose last axis is contiguous."""
    if not is_float(array.dtype) or array.shape != shape:
        raise ValueError(f"expected a float array of shape {shape}, got {array.dtype} of {array.shape}")
    if array.strides[-1] != array.itemsize and shape[-1] > 1 and array.size:
        raise ValueError(f"expected an array whose last axis is contiguous, got strides {array.strides}")
    return (address(array), *[stride // array.itemsize for stride in array.strides[:-1]], 1, array.dtype)


def writable(*arrays: np.ndarray) -> None:
    """Refuse read-only outputs, where they reach a kernel as bare addresses."""
    if not all(array.flags.writeable for array in arrays):
        raise ValueError("an output array is read-only")
