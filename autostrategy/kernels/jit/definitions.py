"""What the compiler is told of a kernel: its parameters, and the helpers and instructions that it calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Function = Callable[..., Any]


class Array(NamedTuple):
    dtype: np.dtype
    ndim: int
    written: bool = False


# An array, the length of a tuple of integers, or the dtype of a number.
Parameter: TypeAlias = Array | int | str


@dataclass(frozen=True)
class Helper:
    """A function that only kernels call."""

    function: Function
    inlined: bool = False


@dataclass(frozen=True)
class Instruction:
    """A function that emits LLVM code where a kernel calls it, without its first argument, the builder.

    Each letter of `roles` says what an argument arrives as, and `result` what is returned: a vector, a pointer, an
    index, a float or nothing.
    """

    emit: Function
    roles: str
    result: str


def instruction(roles: str, result: str) -> Callable[[Function], Any]:
    return lambda emit: Instruction(emit, roles, result)
