"""From a kernel's Python to an object file that needs nothing of numba's or of Python's to run."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

from autostrategy.kernels.jit import machine_code
from autostrategy.kernels.jit.definitions import PART, WORK, Array, Function, Helper, Instruction, Parameter, Strided
from autostrategy.kernels.jit.entry import entry
from autostrategy.kernels.jit.formats import ELEMENTS, rounded
from autostrategy.kernels.jit.numba_pipeline import FrontEnd, optimize
from autostrategy.kernels.jit.vector import FLOATS, LANES, repeat

# Kernels allocate nothing, so they do without numba's runtime.
_njit = functools.partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, pipeline_class=FrontEnd
)


def compile_kernel(function: Function, parameters: Sequence[Parameter], reorder_sums: bool) -> bytes:
    signature = tuple(map(_type_of, parameters))
    compiled = _njit([signature], fastmath={"reassoc", "contract"} if reorder_sums else False)(_linked(function))
    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    optimize(module)
    module.link_in(entry(module.get_function(compiled.overloads[signature].fndesc.llvm_func_name), parameters))
    for needed in module.functions:
        # LLVM would abort the process over a symbol that it cannot find.
        if needed.is_declaration and not (needed.name.startswith("llvm.") or hasattr(ctypes.CDLL(None), needed.name)):
            raise RuntimeError(f"the kernel {function.__name__} calls {needed.name}, which only numba provides")
    return machine_code.target_machine().emit_object(module)


def _type_of(parameter: Parameter) -> Any:
    if isinstance(parameter, Array):
        return types.Array(_element(parameter.dtype), parameter.ndim, "C", readonly=not parameter.written)
    if isinstance(parameter, Strided):
        return types.Tuple([types.CPointer(_element(parameter.dtype)), *[types.int64] * parameter.ndim])
    if parameter in (PART, WORK):
        return types.UniTuple(types.int64, 3) if parameter == PART else types.CPointer(types.float32)
    return types.UniTuple(types.int64, parameter) if isinstance(parameter, int) else getattr(types, parameter)


def _element(dtype: Any) -> Any:
    return NarrowType(dtype.name) if dtype.itemsize == 2 else numba.from_dtype(dtype)


def _linked(function: Any) -> Function:
    """A copy of the function that sees numba's forms of the helpers and instructions that it names."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    ours = {name: _for_numba(value) for name, value in named.items() if isinstance(value, Helper | Instruction)}
    return FunctionType(function.__code__, function.__globals__ | ours)


@functools.cache
def _for_numba(callee: Helper | Instruction) -> Any:
    if isinstance(callee, Helper):
        return _njit(forceinline=callee.inlined)(_linked(callee.function))

    def typer(_: Any, *args: Any) -> Any:
        result = types.CPointer(args[0].dtype) if callee.result == "p" else _RESULTS[callee.result]

        def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            return _lowering(callee.roles, callee.emit)(context, builder, result(*args), values)

        return (result(types.StarArgTuple.from_types(args)), lower) if len(args) == len(callee.roles) else None

    typer.__name__ = callee.emit.__name__
    return intrinsic(typer)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


class NarrowType(types.Type):
    """float16 or bfloat16. A number can be stored as one, but it has no arithmetic, so none is done on its bits."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Number) else None


@register_model(NarrowType)
class _NarrowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: NarrowType) -> None:
        super().__init__(manager, kind, ELEMENTS[kind.name])


@lower_cast(types.Number, NarrowType)
def _round(context: Any, builder: Any, kind: Any, narrow: NarrowType, value: Any) -> Any:
    return rounded(builder, context.cast(builder, value, kind, types.float32), ELEMENTS[narrow.name])


_VECTOR = VectorType()
_RESULTS = {"v": _VECTOR, "w": types.CPointer(types.float32), "f": types.float32, "b": types.boolean, "": types.none}


def _lowering(roles: str, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `emit(builder, *args)` so that each argument arrives as its role."""

    def convert(context: Any, builder: Any, role: str, kind: Any, value: Any) -> Any:
        if role == "i":
            return context.cast(builder, value, kind, types.int64)
        if role == "v" and kind != _VECTOR:
            return repeat(builder, context.cast(builder, value, kind, types.float32))
        if role == "p" and isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, value).data
        return value

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(builder, *(convert(context, builder, *each) for each in zip(roles, signature.args, args)))
        return context.get_dummy_value() if result is None else result

    return lower


def _define_operator(function: Any, instruction: str) -> None:
    pairs = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]

    def typer(a: Any, b: Any) -> Any:
        return _VECTOR if any(isinstance(a, left) and isinstance(b, right) for left, right in pairs) else None

    type_callable(function)(lambda _: typer)
    lower = _lowering("vv", lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for pair in pairs:
        lower_builtin(function, *pair)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)
