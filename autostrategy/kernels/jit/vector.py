"""Instructions on 16 floats at once, which LLVM maps to whatever registers the CPU has.

Kernels spell out their vectors because LLVM's own vectoriser falls back to scalars when an output is also an
input, and cannot take a maximum unless it is promised that there is no NaN. The only liberty taken here is to
fuse a multiply with an add. `+ - * /` work on vectors, and a number stands for 16 copies of itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from autostrategy.kernels.jit.definitions import instruction

LANES = 16

Vector: TypeAlias = Any
# The address of a float32. Wherever one is read, a contiguous array stands for that of its first element.
Pointer: TypeAlias = Any

_INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(order)), order))


def repeat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args)


@instruction("v", "v")
def splat(builder: Any, value: Any) -> Any:
    return value


@instruction("v", "v")
def absolute(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@instruction("v", "v")
def sqrt(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


@instruction("vvvv", "v")
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b; `otherwise` in the rest, those with a NaN included."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction("v", "v")
def as_exponent(builder: Any, x: Any) -> Any:
    """The float whose exponent field is the low bits of x's mantissa."""
    return builder.bitcast(builder.shl(builder.bitcast(x, _INTS), _INTS([23] * LANES)), FLOATS)


def _fold(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := x.type.count // 2) > 0:
        x = combine(*(_shuffle(builder, x, x, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(x, _INT(0))


@instruction("v", "f")
def lane_sum(builder: Any, x: Any) -> Any:
    return _fold(builder, x, builder.fadd)


@instruction("v", "f")
def lane_max(builder: Any, x: Any) -> Any:
    """The largest lane, where none is NaN."""
    return _fold(builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@instruction("i", "p")
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@instruction("pi", "p")
def at(builder: Any, base: Any, index: Any) -> Any:
    """The address `index` floats after `base`."""
    return builder.gep(base, [index])


def _place(builder: Any, base: Any, index: Any, kind: Any = FLOATS) -> Any:
    return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())


def _is_whole(builder: Any, index: Any, stop: Any) -> Any:
    return builder.icmp_signed(">=", builder.sub(stop, index), index.type(LANES))


def _lanes_before(builder: Any, index: Any, stop: Any) -> Any:
    count = repeat(builder, builder.trunc(builder.sub(stop, index), _INT))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), count)


def _load(builder: Any, base: Any, index: Any, stop: Any, fill: Any) -> Any:
    place = _place(builder, base, index)
    with builder.if_else(_is_whole(builder, index, stop), likely=True) as (whole, part):
        with whole:
            at_once = builder.load(place, align=4), builder.block
        with part:
            lanes, name = _lanes_before(builder, index, stop), f"llvm.masked.load.v{LANES}f32.p0"
            masked = _call(builder, name, FLOATS, place, _INT(4), lanes, fill), builder.block
    loaded = builder.phi(FLOATS)
    loaded.add_incoming(*at_once)
    loaded.add_incoming(*masked)
    return loaded


@instruction("pii", "v")
def load(builder: Any, base: Any, index: Any, stop: Any) -> Any:
    """The floats from `index` on. Those from `stop` on are not touched, and read as zero."""
    return _load(builder, base, index, stop, FLOATS(None))


@instruction("piiv", "v")
def load_or(builder: Any, base: Any, index: Any, stop: Any, fill: Any) -> Any:
    """Like `load`, with `fill` in place of zero."""
    return _load(builder, base, index, stop, fill)


@instruction("piiv", "")
def store(builder: Any, base: Any, index: Any, stop: Any, value: Any) -> None:
    """Write the lanes that fall before `stop`."""
    place = _place(builder, base, index)
    with builder.if_else(_is_whole(builder, index, stop), likely=True) as (whole, part):
        with whole:
            builder.store(value, place, align=4)
        with part:
            lanes, name = _lanes_before(builder, index, stop), f"llvm.masked.store.v{LANES}f32.p0"
            _call(builder, name, ir.VoidType(), value, place, _INT(4), lanes)


@instruction("pi", "")
def prefetch(builder: Any, base: Any, index: Any) -> None:
    """Start fetching a cache line. Any address will do: a prefetch never faults."""
    place = _place(builder, base, index, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))


@instruction("pipi", "")
def transpose8(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
    """Copy an 8 x 8 block, turning its rows into columns."""
    eight = ir.VectorType(ir.FloatType(), 8)

    def row(base: Any, stride: Any, index: int) -> Any:
        return _place(builder, base, builder.mul(stride, stride.type(index)), eight)

    rows = [builder.load(row(source, source_stride, index), align=4) for index in range(8)]
    # Swap the off-diagonal quarters of each 8 x 8, then 4 x 4, then 2 x 2 square.
    for size in (4, 2, 1):
        upper = [8 + lane - size if lane & size else lane for lane in range(8)]
        lower = [8 + lane if lane & size else lane + size for lane in range(8)]
        rows = [
            _shuffle(builder, rows[index & ~size], rows[index | size], lower if index & size else upper)
            for index in range(8)
        ]
    for index, value in enumerate(rows):
        builder.store(value, row(target, target_stride, index), align=4)
