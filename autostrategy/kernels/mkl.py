"""The sgemm of the MKL that Paddle ships."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from autostrategy.kernels import paddle_libraries
from autostrategy.kernels.jit.declare import Strided2

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112


@functools.cache
def library() -> ctypes.CDLL | None:
    if (loaded := paddle_libraries.load("libmklml_intel.so")) is None:
        return None
    matrix: list[Any] = [ctypes.c_void_p, ctypes.c_int]
    loaded.cblas_sgemm.argtypes = [*[ctypes.c_int] * 6, ctypes.c_float, *matrix * 2, ctypes.c_float, *matrix]
    loaded.cblas_sgemm.restype = None
    return loaded


def sgemm(c: Strided2, a: Strided2, b: Strided2, rows: int, columns: int, depth: int, beta: float) -> None:
    """c = a @ b + beta * c, on the calling thread alone."""
    loaded = library()
    assert loaded is not None
    (a_form, a_lead), (b_form, b_lead) = _form(a, rows, depth), _form(b, depth, columns)
    operands = (a[0], a_lead, b[0], b_lead)
    before = loaded.MKL_Set_Num_Threads_Local(1)
    loaded.cblas_sgemm(_ROW_MAJOR, a_form, b_form, rows, columns, depth, 1, *operands, beta, c[0], max(c[1], columns))
    loaded.MKL_Set_Num_Threads_Local(before)


def _form(matrix: Strided2, rows: int, columns: int) -> tuple[int, int]:
    # An axis of length 1 may have any stride, but MKL insists on one that spans the other axis.
    row_stride, column_stride = matrix[1:3]
    if column_stride == 1 and (row_stride >= columns or rows == 1):
        return _AS_IS, max(row_stride, columns)
    return _TRANSPOSED, max(column_stride, rows)
