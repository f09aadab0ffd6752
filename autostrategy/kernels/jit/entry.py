"""The function by which a kernel is called: it takes a job and the index of a part, and unpacks numba's arguments."""

import struct
from collections.abc import Sequence
from functools import reduce
from itertools import count
from typing import Any

from llvmlite import binding, ir

from autostrategy.kernels.jit import machine_code
from autostrategy.kernels.jit.definitions import HEADER, PART, WORK, Array, Parameter, layout

_PLACE, _WORD, _BYTE, _STATUS = ir.PointerType(), ir.IntType(64), ir.IntType(8), ir.IntType(32)
_KINDS = {"ptr": _PLACE, "i64": _WORD, "i8": _BYTE, "float": ir.FloatType()}
_RETURNED_NONE = -2  # numba's other code for success


def entry(compiled: Any, parameters: Sequence[Parameter]) -> Any:
    """A module with that one function, which returns 0 unless `compiled` fails."""
    kinds, module = [_KINDS[str(argument.type)] for argument in compiled.arguments], ir.Module()
    function = ir.Function(module, ir.FunctionType(_STATUS, [_PLACE, _WORD]), machine_code.ENTRY)
    builder, (job, index), places = ir.IRBuilder(function.append_basic_block()), function.args, count()

    def read(kind: Any) -> Any:
        field = builder.gep(job, [_WORD(next(places))], source_etype=_WORD)
        if kind == _KINDS["float"]:
            return builder.fptrunc(builder.load(field, typ=ir.DoubleType()), kind)
        return builder.load(field, typ=kind)

    header = {name: read(_PLACE if name == "work" else _WORD) for name in HEADER}
    start, stop = (_start(builder, header, each) for each in (index, builder.add(index, _WORD(1))))
    # numba first takes places for a result and for an exception.
    args = [builder.bitcast(builder.alloca(_WORD), _PLACE) for _ in range(2)]
    for position, parameter in enumerate(parameters):
        fields = [read(kind) for kind in kinds[len(args) :][: struct.calcsize(layout(parameter)) // 8]]
        if parameter == PART:
            fields = [start, stop, index]
        elif parameter == WORK:
            fields = [builder.gep(header["work"], [builder.mul(index, header["floats"])], source_etype=_KINDS["float"])]
        elif isinstance(parameter, Array):
            is_sliced = builder.icmp_signed("<", _WORD(position), header["sliced"])
            sliced = _rows(builder, fields, parameter.ndim, start, stop)
            fields = [builder.select(is_sliced, *pair) for pair in zip(sliced, fields)]
        args += fields
    status = builder.call(ir.Function(module, ir.FunctionType(_STATUS, kinds), compiled.name), args)
    builder.ret(builder.select(builder.icmp_signed("==", status, _STATUS(_RETURNED_NONE)), _STATUS(0), status))
    return binding.parse_assembly(str(module))


def _start(builder: Any, header: dict[str, Any], index: Any) -> Any:
    """As `Split.start`."""
    even = builder.sdiv(builder.mul(header["size"], index), header["parts"])
    start = builder.sub(even, builder.srem(even, header["multiple"]))
    return builder.select(builder.icmp_signed("==", index, header["parts"]), header["size"], start)


def _rows(builder: Any, fields: list[Any], ndim: int, start: Any, stop: Any) -> list[Any]:
    """The fields of array[start:stop]."""
    owner, (_, itemsize, first, _), others = fields[:2], fields[2:6], fields[6:]
    row, length = reduce(builder.mul, others[: ndim - 1], _WORD(1)), builder.sub(stop, start)
    first = builder.gep(first, [builder.mul(builder.mul(start, row), itemsize)], source_etype=_BYTE)
    return [*owner, builder.mul(length, row), itemsize, first, length, *others]
