"""What the compiler is told of a kernel: its parameters, and the helpers and instructions that it calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Function = Callable[..., Any]


class Array(NamedTuple):
    ndim: int
    written: bool = False
    dtype: np.dtype | None = None  # by default any type of storage for floats, which each call chooses


class Strided(NamedTuple):
    """A pointer and a stride for each axis."""

    ndim: int
    dtype: np.dtype | None = None


PART, WORK = "part", "work"
# An array of either kind, the length of a tuple of integers, the dtype of a number, `PART` or `WORK`.
Parameter: TypeAlias = Array | Strided | int | str

# The words with which a job starts. `work` is the address of scratch memory, of which each part has `floats`, and the
# first `sliced` parameters are arrays of which it gets its own rows.
HEADER = ("function", "parts", "size", "multiple", "work", "floats", "sliced")


def layout(parameter: Parameter) -> str:
    """In a job: eight bytes for each of the fields that numba passes. An array starts with two for an owner."""
    if isinstance(parameter, Array):
        return f"16x{3 + 2 * parameter.ndim}q"
    if isinstance(parameter, Strided):
        return f"{1 + parameter.ndim}q"
    if isinstance(parameter, int):
        return f"{parameter}q"
    return {"bool": "?7x", "int64": "q", "float32": "d", PART: "", WORK: ""}[parameter]


@dataclass(frozen=True)
class Helper:
    """A function that only kernels call."""

    function: Function
    inlined: bool = False


@dataclass(frozen=True)
class Instruction:
    """A function that emits LLVM code where a kernel calls it, without its first argument, the builder.

    Each letter of `roles` says what an argument arrives as, and `result` what is returned: a vector, a pointer (as a
    result, like the first argument), one to wide floats, an index, a float, a boolean or nothing.
    """

    emit: Function
    roles: str
    result: str


def instruction(roles: str, result: str) -> Callable[[Function], Any]:
    return lambda emit: Instruction(emit, roles, result)
