"""The C interface of the oneDNN that Paddle ships, and its matmul. It has the bfloat16 instructions and AMX."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_void_p
from typing import Any, TypeVar

import numpy as np

from autostrategy.kernels import paddle_libraries
from autostrategy.kernels.jit.declare import Strided2
from autostrategy.kernels.jit.parts import scratch
from autostrategy.kernels.views import FLOAT32, address, is_bfloat16

T = TypeVar("T")

# The numbers of dnnl_types.h.
_BFLOAT16, _FLOAT32 = 2, 3
_CPU, _IN_ORDER, _USER_SCRATCHPAD, _QUERY_ARGUMENT, _UNIMPLEMENTED, _AVX512_BFLOAT16 = 1, 1, 1, 255, 3, 0xE7
SOURCE, WEIGHTS, BIAS, RESULT, _SCRATCHPAD = 1, 33, 41, 17, 80

_KEPT = 512  # primitives for each thread; a model has a few dozen for one shape of the batch
_local = threading.local()


class _Argument(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("memory", c_void_p))


@functools.cache
def library() -> Any:
    if (loaded := paddle_libraries.load("libdnnl.so.3")) is not None:
        loaded.dnnl_primitive_desc_query_md.restype = c_void_p
        loaded.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return loaded


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16. ONEDNN_MAX_CPU_ISA can hide that."""
    return library() is not None and library().dnnl_get_effective_cpu_isa() & _AVX512_BFLOAT16 == _AVX512_BFLOAT16


def call(name: str, *args: Any) -> None:
    if status := getattr(library(), f"dnnl_{name}")(*args):
        raise (NotImplementedError if status == _UNIMPLEMENTED else RuntimeError)(f"dnnl_{name} returned {status}")


def create(owner: ExitStack, kind: str, *args: Any, by: str = "") -> c_void_p:
    """One of the library's objects, which lasts until `owner` is closed."""
    call(by or f"{kind}_create", byref(handle := c_void_p()), *args)
    owner.callback(call, f"{kind}_destroy", handle)
    return handle


@functools.cache
def engine() -> c_void_p:
    return create(ExitStack(), "engine", _CPU, ctypes.c_size_t(0))


def sizes(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * 12)(*numbers)


def takes(dtype: np.dtype) -> bool:
    return dtype == FLOAT32 or is_bfloat16(dtype)


def type_code(dtype: np.dtype) -> int:
    return _BFLOAT16 if is_bfloat16(dtype) else {FLOAT32: _FLOAT32}[dtype]


def layout(owner: ExitStack, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> c_void_p:
    given = len(shape), sizes(shape), type_code(dtype), sizes(strides)
    return create(owner, "memory_desc", *given, by="memory_desc_create_with_strides")


def attributes(owner: ExitStack, beta: float = 0.0) -> c_void_p:
    found = create(owner, "primitive_attr")
    call("primitive_attr_set_scratchpad_mode", found, _USER_SCRATCHPAD)  # its own is shared between threads
    if beta:
        call("post_ops_append_sum", steps := create(owner, "post_ops"), ctypes.c_float(beta), 0, 0)
        call("primitive_attr_set_post_ops", found, steps)
    return found


@contextmanager
def alone() -> Iterator[None]:
    """Keep the library on the calling thread. Which OpenMP it is bound to depends on what was loaded first."""
    runtimes: list[Any] = [library(), paddle_libraries.load(paddle_libraries.OPENMP)]
    before = [runtime.omp_get_max_threads() for runtime in runtimes]
    for runtime in runtimes:
        runtime.omp_set_num_threads(1)
    try:
        yield
    finally:
        for runtime, count in zip(runtimes, before):
            runtime.omp_set_num_threads(count)


class Primitive:
    """Compiled for one shape, and used by one thread. It takes `owner` over, and is called with addresses."""

    def __init__(self, owner: ExitStack, description: c_void_p, numbers: Sequence[int]) -> None:
        numbers = [*numbers, _SCRATCHPAD]
        query = library().dnnl_primitive_desc_query_md
        self.layouts = [c_void_p(query(description, _QUERY_ARGUMENT, number)) for number in numbers]
        self._handle = create(owner, "primitive", description)
        self._stream = create(owner, "stream", engine(), _IN_ORDER)
        self._memories = [create(owner, "memory", each, engine(), None) for each in self.layouts]
        self._arguments = (_Argument * len(numbers))(*map(_Argument, numbers, self._memories))
        *self.bytes, self._scratchpad = map(library().dnnl_memory_desc_get_size, self.layouts)
        weakref.finalize(self, owner.pop_all().close)

    def __call__(self, *addresses: int) -> None:
        for memory, start in zip(self._memories, (*addresses, scratch(self._scratchpad // 4)), strict=True):
            call("memory_set_data_handle", memory, c_void_p(start))
        call("primitive_execute", self._handle, self._stream, len(self._memories), self._arguments)
        call("stream_wait", self._stream)


def remembered(make: Callable[..., T], *args: Any) -> T:
    """make(*args), once for each thread."""
    if not hasattr(_local, "made"):
        _local.made = functools.lru_cache(_KEPT)(lambda make, *args: make(*args))
    return _local.made(make, *args)


def matmul(
    c: Strided2, a: Strided2, b: Strided2, bias: np.ndarray, rows: int, columns: int, depth: int, beta: float
) -> bool:
    """c = a @ b + beta * c + bias, on the calling thread, with sums in float32. Returns whether the library could."""
    with alone():
        if (primitive := remembered(_matmul, c[1:], a[1:], b[1:], len(bias) > 0, rows, columns, depth, beta)) is None:
            return False
        primitive(a[0], b[0], c[0], *[address(bias)] * (len(bias) > 0))
    return True


def _matmul(c: Any, a: Any, b: Any, biased: bool, rows: int, columns: int, depth: int, beta: float) -> Primitive | None:
    with ExitStack() as owner:
        shapes = (rows, depth), (depth, columns), (rows, columns)
        left, right, result = (layout(owner, shape, each[:2], each[2]) for shape, each in zip(shapes, (a, b, c)))
        bias = layout(owner, (1, columns), (columns, 1), FLOAT32) if biased else None
        given = engine(), left, right, bias, result, attributes(owner, beta)
        try:
            description = create(owner, "primitive_desc", *given, by="matmul_primitive_desc_create")
        except NotImplementedError:
            return None
        return Primitive(owner, description, [SOURCE, WEIGHTS, RESULT, *[BIAS] * biased])
