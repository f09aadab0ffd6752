"""Primitives that run a function over NumPy views of their tensors."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autostrategy.backend import host, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import ModelError
from autostrategy.graph import Op, Primitive, Value
from autostrategy.kernels.views import bfloat16
from autostrategy.runtime.context import ExecutionContext

LARGEST_KEPT = 1 << 25  # bytes; glibc gets a larger block from the system each time, whatever it is told
_MEMORY: Any = ctypes.c_char * (1 << 46)
_DTYPES = {tensors.DTYPES[name]: np.dtype(name) for name in ("float32", "float16", "int32", "int64")}
_BFLOAT16 = tensors.DTYPES["bfloat16"]

# gradient(rewriter, op, grad, wanted) emits the gradient from that of the first result. Lists follow `op.args`.
Gradient = Callable[[Rewriter, Op, Value, list[bool]], Sequence[Value | None]]


def borrowed(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's memory, for as long as the caller holds the tensor. DLPack takes five times as long."""
    if not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor, got strides {tensor.strides}")
    if (dtype := _DTYPES.get(tensor.dtype)) is None:
        _DTYPES[_BFLOAT16] = bfloat16()
        dtype = _DTYPES[tensor.dtype]
    return np.ndarray(tensor.shape, dtype, _MEMORY.from_address(tensor.data_ptr()))


def arrays(op: Op, args: Sequence[Any]) -> list[Any]:
    return [borrowed(given) if type(arg) is Value else given for arg, given in zip(op.args, args)]


@dataclass(frozen=True, eq=False)
class Kernel(Primitive):
    """compute(op, *outs, *args) fills fresh arrays. Where `op` has None, so has the call.

    Any operand, and the first result, may be in low precision. One that `adds` takes `beta` too, and then leaves
    beta * out + its result in its only output.
    """

    compute: Any = None
    adds: bool = False


def _allocated(value: Value) -> Tensor:
    tensor = tensors.empty(value.shape, value.dtype)
    if value.nbytes >= LARGEST_KEPT:
        host.use_huge_pages(tensor)
    return tensor


def kernel(kind: str, compute: Callable[..., None], gradient: Gradient | None = None, **traits: Any) -> Kernel:
    def run(ctx: ExecutionContext, op: Op, *args: Any) -> list[Tensor]:
        outs = [out and _allocated(out) for out in op.outs]
        try:
            compute(op, *[None if out is None else borrowed(out) for out in outs], *arrays(op, args))
        except ValueError as error:
            raise ModelError(f"{op.source or op.layer or 'the model'}: {kind} failed: {error}") from error
        return [out for out in outs if out is not None]

    return Kernel(kind, run, gradient and as_vjp(gradient), compute=compute, **traits)


def as_vjp(gradient: Gradient) -> Callable[..., list[Any]]:
    def vjp(rewriter: Rewriter, op: Op, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        flags = iter(wanted)
        found = gradient(rewriter, op, grads[0], [type(arg) is Value and next(flags) for arg in op.args])
        given = [grad for arg, grad in zip(op.args, found) if type(arg) is Value]
        return given + [None] * (len(wanted) - len(given))

    return vjp
