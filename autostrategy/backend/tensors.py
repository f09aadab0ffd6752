"""Eager tensors: making them, and sharing their memory without copies."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base import core

from autostrategy.backend import accelerator, modes
from autostrategy.graph.dtypes import ITEMSIZE, LOW_PRECISION

Tensor: TypeAlias = Any

DTYPES = {name: getattr(paddle, name) for name in ITEMSIZE}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HOST = paddle.CPUPlace()
_PADDING = 4096  # allocators round sizes up


def dtype_name(dtype: Any) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("paddle.")


def empty(shape: Sequence[int], dtype: str, place: Any = None) -> Tensor:
    return paddle._C_ops.empty(shape, DTYPES[dtype], place or modes.place())


def full(shape: Sequence[int], value: float, dtype: str, place: Any = None) -> Tensor:
    return paddle._C_ops.full(shape, value, DTYPES[dtype], place or modes.place())


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """`tensor` itself where it has that type already."""
    return tensor if tensor.dtype == DTYPES[dtype] else paddle._C_ops.cast(tensor, DTYPES[dtype])


def window(flat: Tensor, start: int, stop: int) -> Tensor:
    """A range of a flat tensor, in the same memory."""
    if start >= stop:
        return empty([0], dtype_name(flat.dtype))
    return wrap(flat.get_tensor()._slice(start, stop))  # the eager tensor's own _slice leaks on every call


def take(tensor: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """Those places along an axis. The CPU has no kernel for float16, so its bits pass as another type's."""
    if tensor.dtype != DTYPES["float16"]:
        return paddle.index_select(tensor, index, axis)
    return paddle.index_select(tensor.contiguous().view(paddle.bfloat16), index, axis).view(paddle.float16)


def resized(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Cut short along an axis, or padded with zeros at its end."""
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    if shape[axis] < 0:
        return paddle.slice(tensor, [axis], [0], [length]).contiguous()
    return paddle.concat([tensor, full(shape, 0, dtype_name(tensor.dtype))], axis) if shape[axis] else tensor


def assign(target: Tensor, values: Tensor) -> None:
    """Write into the memory of `target`, converting the type."""
    if target.data_ptr() != values.data_ptr():
        copy(target, _shaped(cast(values, dtype_name(target.dtype)), target.shape))


def copy(target: Tensor, values: Tensor) -> None:
    """Of one type and shape. The host waits only where its own memory takes part."""
    target.copy_(values, is_on_host(target) or is_on_host(values))


def store(buffer: Tensor, value: Tensor) -> None:
    """Give a model's buffer what forward has written to it."""
    copy(buffer, _shaped(value, buffer.shape))


def _shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def is_on_host(tensor: Tensor) -> bool:
    return bool((place := tensor.place).is_cpu_place() or place.is_cuda_pinned_place())


def add_into(target: Tensor, values: Tensor) -> None:
    values = values.reshape(target.shape)
    dtype = dtype_name(target.dtype)
    if dtype in LOW_PRECISION and target.place.is_cpu_place():  # the CPU has no such add
        assign(target, cast(target, "float32") + cast(values, "float32"))
    else:
        paddle._C_ops.add_(target, cast(values, dtype))


def has_memory(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized())


def view(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's memory as a writable array."""
    return np.from_dlpack(tensor)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy. NumPy has no bfloat16, so low precision is widened."""
    low = dtype_name(tensor.dtype) in LOW_PRECISION
    tensor = cast(tensor, "float32") if low else tensor
    # numpy() would copy all the memory that it is a part of, and would wait for a device with Python's lock held.
    if is_part(tensor) or not is_on_host(tensor):
        tensor = tensor.contiguous()._copy_to(HOST, True)
    return np.asarray(tensor.numpy())


def is_part(tensor: Tensor) -> bool:
    """Whether its allocation is much larger than it is, as that of a weight in a bucket or of a slice of a data set."""
    return bool(tensor._holder_size() > math.prod(tensor.shape) * tensor.element_size() + _PADDING)


def from_numpy(array: np.ndarray, place: Any = None) -> Tensor:
    tensor = empty([0], "float32", HOST)  # Paddle's Tensor() constructor leaks a few bytes on every call
    tensor.get_tensor().set(array if array.flags.c_contiguous else array.copy(), HOST)
    return tensor if place is HOST else on_device(tensor)  # setting it there would make the host wait


def on_device(tensor: Tensor) -> Tensor:
    """`tensor` itself where it is there already."""
    is_away = modes.device() != "cpu" and isinstance(tensor, paddle.Tensor) and is_on_host(tensor)
    return tensor._copy_to(modes.place(), False) if is_away else tensor


def on_host(tensor: Tensor) -> Tensor:
    return tensor if is_on_host(tensor) else tensor._copy_to(HOST, True)


def alias(tensor: Tensor) -> Tensor:
    """Another tensor over the same memory, which outlives a change to the first and tracks no gradient."""
    return wrap(tensor.get_tensor())


def share(dense: Any, tensor: Tensor) -> None:
    """Point one of the executor's tensors at `tensor`'s memory."""
    dense._share_data_with(tensor.get_tensor())  # get_tensor() dangles if `tensor` is a temporary


def wrap(dense: Any) -> Tensor:
    """One of the executor's tensors as an eager one, over the same memory."""
    tensor = empty([0], "float32", HOST)
    tensor.get_tensor()._share_data_with(dense)
    return tensor


def peak_bytes(reset: bool = False) -> int:
    """The most that Paddle's allocator has held at once."""
    if modes.device() != "cpu":
        return accelerator.peak_memory(reset)
    peak = core.host_memory_stat_peak_value("Allocated", 0)
    if reset:
        core.host_memory_stat_reset_peak_value("Allocated", 0)
    return int(peak)


def has_kernel(kind: str, dtype: str) -> bool:
    """Whether this process's device has its own kernel for an op at that type."""
    kernels = _kernels().get(kind.removesuffix("_"), ())
    prefix = tuple(f"({backend}," for backend in accelerator.kernel_backends())
    usable = (kernel for kernel in kernels if "STRIDED" not in kernel)  # those are for eager views only
    return any(kernel.startswith(prefix) and kernel.endswith(f" {dtype})") for kernel in usable)


_registered: dict[str, list[str]] = {}


def _kernels() -> dict[str, list[str]]:
    if not _registered:
        for kind, kernels in core._get_registered_phi_kernels("function").items():
            _registered[kind] = list(kernels)
    return _registered
