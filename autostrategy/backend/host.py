"""Tensors in host memory, whatever the device."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np
import paddle

from autostrategy.backend import accelerator, process_groups, tensors
from autostrategy.backend.tensors import Tensor


def zeros(numel: int, dtype: str, pinned: bool) -> Tensor:
    """Only CUDA can pin it."""
    tensor = tensors.full([numel], 0, dtype, tensors.HOST)
    return tensor.pin_memory() if pinned and accelerator.is_cuda() else tensor


def memory(flat: Tensor) -> memoryview:
    """The bytes of a flat tensor on the host, valid while the tensor lives."""
    return memoryview((ctypes.c_char * (flat.shape[0] * flat.element_size())).from_address(flat.data_ptr()))


def elements(tensor: Tensor) -> np.ndarray:
    """A contiguous tensor as a flat array, with bfloat16 as uint16. On the CPU it is the same memory."""
    tensor = tensor if tensor.place.is_cpu_place() else tensor._copy_to(paddle.CPUPlace(), True)
    return process_groups.as_bytes(tensor).view(tensors.dtype_name(tensor.dtype).replace("bfloat16", "uint16"))


def bounded(tensor: Tensor) -> Tensor:
    """A contiguous CPU tensor's memory as an allocation of its own, which keeps the whole one alive.

    Paddle's numpy(), and so paddle.save, copies a tensor's whole allocation. DLPack would serve other devices
    too, but Paddle never frees memory that it has imported twice.
    """
    if not (tensor.place.is_cpu_place() and tensors.is_part(tensor) and process_groups.numel(tensor)):
        return tensor
    return process_groups.as_tensor(elements(tensor).reshape(tensor.shape))


def trim() -> None:
    """Hand freed memory back to the system; glibc keeps blocks of up to 32 MiB for itself."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def use_threads(count: int) -> None:
    """For Paddle's own products on the CPU. Idle threads sleep soon, as by default they would spin for 200 ms."""
    if count > 1:
        paddle.base.core.set_num_threads(count)
        with suppress(OSError, AttributeError):  # a build without Intel's OpenMP
            ctypes.CDLL("libiomp5.so").kmp_set_blocktime(1)


def use_huge_pages(tensor: Tensor) -> None:
    """For memory that is about to be written for the first time, which would otherwise fault every 4 KiB."""
    with suppress(AttributeError):  # not Linux
        start, size = (
            tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE,
            process_groups.numel(tensor) * tensor.element_size(),
        )
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
