"""How kernels are declared and called. Each is compiled on first use, for the signature that its annotations spell.
Each mix of float32, float16 and bfloat16 among its arrays gets machine code of its own.

numba is imported only to compile. A process that finds the machine code on disk never pays its memory.
"""

from __future__ import annotations

import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from autostrategy.kernels.jit import machine_code, pool
from autostrategy.kernels.jit.definitions import HEADER, PART, WORK, Array, Function, Helper, Parameter, Strided, layout
from autostrategy.kernels.jit.parts import LINE, Split, scratch
from autostrategy.kernels.views import address, is_float

# C-contiguous arrays, by rank and by whether the kernel writes to them.
In1: TypeAlias = np.ndarray
In2: TypeAlias = np.ndarray
Out1: TypeAlias = np.ndarray
Out2: TypeAlias = np.ndarray
Labels: TypeAlias = np.ndarray
Offsets: TypeAlias = np.ndarray
Doubles: TypeAlias = np.ndarray
# A pointer, then the distance in elements between neighbours along each axis. Python adds the dtype at the end.
Start: TypeAlias = tuple[Any, ...]
Strided2: TypeAlias = tuple[Any, ...]
Strided4: TypeAlias = tuple[Any, ...]
# Height and width of each of: the image, the result, the window, its strides, the padding before, and its dilations.
Geometry: TypeAlias = tuple[int, ...]
# The channels, height and width of an image and of its result, the padding before, the rows and columns of tiles in a
# sample, and the rows of tiles that are taken at once.
Tiling: TypeAlias = tuple[int, ...]
# A convolution's channels, filters and groups, the rows in a band, whether that may span samples, and whether it is
# pointwise.
Bands: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = tuple[int, int, int]  # the rows, columns and depth of a product
Draws: TypeAlias = tuple[int, int, int]  # the keys and the threshold of a dropout
# Python passes a `Split`. Each thread gets the start, the stop and the index of a part.
Part: TypeAlias = tuple[int, ...]
# Python passes a number of floats. Each part gets a pointer to as many of its own.
Work: TypeAlias = Any

_PARAMETERS: dict[str, Parameter] = {
    "In1": Array(1),
    "In2": Array(2),
    "Out1": Array(1, written=True),
    "Out2": Array(2, written=True),
    "Labels": Array(1, dtype=np.dtype("int64")),
    "Offsets": Array(1, dtype=np.dtype("int64")),
    "Doubles": Array(1, written=True, dtype=np.dtype("float64")),
    "Start": Strided(0),
    "Strided2": Strided(2),
    "Strided4": Strided(4),
    "Geometry": 12,
    "Tiling": 11,
    "Bands": 6,
    "Sizes": 3,
    "Draws": 3,
    "Part": PART,
    "Work": WORK,
    "bool": "bool",
    "int": "int64",
    "float": "float32",
}
_WHOLE = Split(1, 0)


def helper(function: Function) -> Any:
    return Helper(function)


def inline(function: Function) -> Any:
    """Like `helper`, but always inlined, which keeps vectors in registers."""
    return Helper(function, inlined=True)


def kernel(function: Function, *, reorder_sums: bool = False) -> Callable[..., None]:
    """A function that Python calls. It releases the interpreter's lock, and returns nothing."""
    parameters = [_PARAMETERS[each.annotation] for each in inspect.signature(function).parameters.values()]
    # One block of bytes: ctypes would take longer over the arguments than many kernels take to run.
    pack = struct.Struct(f"{len(HEADER)}q" + "".join(map(layout, parameters))).pack

    def build(dtypes: Sequence[np.dtype]) -> bytes:
        from autostrategy.kernels.jit import numba_compiler

        given = iter(dtypes)
        typed = [each._replace(dtype=next(given)) if isinstance(each, tuple) else each for each in parameters]
        return numba_compiler.compile_kernel(function, typed, reorder_sums)

    @functools.cache
    def entry(*dtypes: np.dtype) -> tuple[int, Function]:
        start = machine_code.address(function, "".join(dtype.char for dtype in dtypes), lambda: build(dtypes))
        return start, pool.ENTRY(start)

    def call(*args: Any, sliced: int = 0, rows: Split = _WHOLE) -> None:
        fields: list[Any] = []
        dtypes: list[np.dtype] = []
        floats = 0
        for parameter, arg in zip(parameters, args, strict=True):
            if type(parameter) is Array:
                fields += _array_fields(arg, parameter)
                dtypes.append(arg.dtype)
            elif type(parameter) is Strided:
                fields += arg[:-1]
                dtypes.append(arg[-1])
            elif type(parameter) is int:
                fields += arg
            elif parameter is PART:
                rows = arg
            elif parameter is WORK:
                floats = (arg // LINE + 2) * LINE
            else:
                fields.append(arg)
        start, run = entry(*dtypes)
        job = pack(start, *rows, floats and scratch(rows.parts * floats), floats, sliced, *fields)
        if run(job, 0) if rows.parts == 1 else pool.current.share(job, rows.parts):
            raise RuntimeError(f"the kernel {function.__name__} failed")

    return call


def _array_fields(array: np.ndarray, kind: Array) -> tuple[int, ...]:
    ndim, written, dtype = kind
    flags, fits = array.flags, is_float(array.dtype) if dtype is None else array.dtype == dtype
    if not fits or array.ndim != ndim or not flags.c_contiguous:
        raise ValueError(
            f"expected a C-contiguous {ndim}-D {dtype or 'float'} array, got {array.dtype} of {array.shape}"
        )
    if written and not flags.writeable:
        raise ValueError("an output array is read-only")
    return array.size, array.itemsize, address(array), *array.shape, *array.strides
