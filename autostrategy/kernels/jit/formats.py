"""How floats are stored: as float32, float16 or bfloat16. In registers they are always float32."""

from typing import Any

from llvmlite import ir

FLOAT, _INT = ir.FloatType(), ir.IntType(32)
# LLVM's own bfloat would call a library to round, so bfloat16 is handled as its bits.
ELEMENTS = {"float32": FLOAT, "float16": ir.HalfType(), "bfloat16": ir.IntType(16)}


def _like(x: Any, element: Any) -> Any:
    return ir.VectorType(element, x.type.count) if isinstance(x.type, ir.VectorType) else element


def _filled(x: Any, number: int) -> Any:
    return x.type([number] * x.type.count if isinstance(x.type, ir.VectorType) else number)


def widened(builder: Any, x: Any) -> Any:
    """A stored number or vector as float32."""
    element = getattr(x.type, "element", x.type)
    if element == FLOAT:
        return x
    if element == ELEMENTS["float16"]:
        return builder.fpext(x, _like(x, FLOAT))
    bits = builder.zext(x, _like(x, _INT))
    return builder.bitcast(builder.shl(bits, _filled(bits, 16)), _like(x, FLOAT))


def rounded(builder: Any, x: Any, element: Any) -> Any:
    """To the nearest stored number, and on a tie to the even one."""
    if element == FLOAT:
        return x
    if element == ELEMENTS["float16"]:
        return builder.fptrunc(x, _like(x, element))
    bits = builder.bitcast(x, _like(x, _INT))
    odd = builder.and_(builder.lshr(bits, _filled(bits, 16)), _filled(bits, 1))
    nearest = builder.add(builder.add(bits, _filled(bits, 0x7FFF)), odd)
    # The carry could turn a NaN into an infinity or a zero.
    bits = builder.select(builder.fcmp_unordered("uno", x, x), _filled(bits, 0x7FC00000), nearest)
    return builder.trunc(builder.lshr(bits, _filled(bits, 16)), _like(x, element))
