"""How kernels are declared and called. Each is compiled on first use, for the signature that its annotations spell.
Each mix of float32, float16 and bfloat16 among its arrays gets machine code of its own.

numba is imported only to compile. A process that finds the machine code on disk never pays its memory.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from autostrategy.kernels.jit import machine_code
from autostrategy.kernels.jit.definitions import Array, Function, Helper, Parameter, Strided
from autostrategy.kernels.views import FLOAT_TYPES, address

# C-contiguous arrays, by rank and by whether the kernel writes to them.
In1: TypeAlias = np.ndarray
In2: TypeAlias = np.ndarray
Out1: TypeAlias = np.ndarray
Out2: TypeAlias = np.ndarray
Labels: TypeAlias = np.ndarray
Offsets: TypeAlias = np.ndarray
Doubles: TypeAlias = np.ndarray
# A pointer, then the distance in elements between neighbours along each axis. Python adds the dtype at the end.
Strided2: TypeAlias = tuple[Any, ...]
Strided4: TypeAlias = tuple[Any, ...]
# Height and width of each of: the image, the result, the window, its strides, the padding before, and its dilations.
Geometry: TypeAlias = tuple[int, ...]
# The channels, height and width of an image and of its result, the padding before, the rows and columns of tiles in a
# sample, and the rows of tiles that are taken at once.
Tiling: TypeAlias = tuple[int, ...]
Draws: TypeAlias = tuple[int, int, int]  # the keys and the threshold of a dropout

_PARAMETERS: dict[str, Parameter] = {
    "In1": Array(1),
    "In2": Array(2),
    "Out1": Array(1, written=True),
    "Out2": Array(2, written=True),
    "Labels": Array(1, dtype=np.dtype("int64")),
    "Offsets": Array(1, dtype=np.dtype("int64")),
    "Doubles": Array(1, written=True, dtype=np.dtype("float64")),
    "Strided2": Strided(2),
    "Strided4": Strided(4),
    "Geometry": 12,
    "Tiling": 11,
    "Draws": 3,
    "bool": "bool",
    "int": "int64",
    "float": "float32",
}
_SUCCESS = (0, -2)  # numba's two codes for a return


def helper(function: Function) -> Any:
    return Helper(function)


def inline(function: Function) -> Any:
    """Like `helper`, but always inlined, which keeps vectors in registers."""
    return Helper(function, inlined=True)


def kernel(function: Function, *, reorder_sums: bool = False) -> Callable[..., None]:
    """A function that Python calls. It releases the interpreter's lock, and returns nothing."""
    parameters = [_PARAMETERS[each.annotation] for each in inspect.signature(function).parameters.values()]
    # One block of bytes: ctypes would take longer over the arguments than many kernels take to run.
    pack = struct.Struct("".join(map(_layout, parameters))).pack

    def build(dtypes: Sequence[np.dtype]) -> bytes:
        from autostrategy.kernels.jit import numba_compiler

        given = iter(dtypes)
        typed = [each._replace(dtype=next(given)) if isinstance(each, tuple) else each for each in parameters]
        return numba_compiler.compile_kernel(function, typed, reorder_sums)

    @functools.cache
    def entry(*dtypes: np.dtype) -> Function:
        variant = "".join(dtype.char for dtype in dtypes)
        start = machine_code.address(function, variant, lambda: build(dtypes))
        return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(start)

    def call(*args: Any) -> None:
        fields: list[Any] = []
        dtypes: list[np.dtype] = []
        for parameter, arg in zip(parameters, args, strict=True):
            if type(parameter) is str:
                fields.append(arg)
            elif type(parameter) is Array:
                fields += _array_fields(arg, parameter)
                dtypes.append(arg.dtype)
            elif type(parameter) is Strided:
                fields += arg[:-1]
                dtypes.append(arg[-1])
            else:
                fields += arg
        if entry(*dtypes)(pack(*fields)) not in _SUCCESS:
            raise RuntimeError(f"the kernel {function.__name__} failed")

    return call


def _layout(parameter: Parameter) -> str:
    """Eight bytes for each of the fields that numba passes. An array starts with two for an owner, and has none."""
    if isinstance(parameter, Array):
        return f"16x{3 + 2 * parameter.ndim}q"
    if isinstance(parameter, Strided):
        return f"{1 + parameter.ndim}q"
    return f"{parameter}q" if isinstance(parameter, int) else {"bool": "?7x", "int64": "q", "float32": "d"}[parameter]


def _array_fields(array: np.ndarray, kind: Array) -> tuple[int, ...]:
    ndim, written, dtype = kind
    flags, fits = array.flags, array.dtype in FLOAT_TYPES if dtype is None else array.dtype == dtype
    if not fits or array.ndim != ndim or not flags.c_contiguous:
        raise ValueError(
            f"expected a C-contiguous {ndim}-D {dtype or 'float'} array, got {array.dtype} of {array.shape}"
        )
    if written and not flags.writeable:
        raise ValueError("an output array is read-only")
    return array.size, array.itemsize, address(array), *array.shape, *array.strides
