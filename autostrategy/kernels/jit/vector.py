"""Instructions on 16 floats at once, which LLVM maps to whatever registers the CPU has.

Kernels spell out their vectors because LLVM's own vectoriser falls back to scalars when an output is also an
input, and cannot take a maximum unless it is promised that there is no NaN. The only liberty taken here is to
fuse a multiply with an add. `+ - * /` work on vectors, and a number stands for 16 copies of itself.

Loads widen float16 and bfloat16, and stores round to them, so one kernel serves every type of storage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from autostrategy.kernels.jit.definitions import instruction
from autostrategy.kernels.jit.formats import FLOAT, rounded, widened

LANES = 16

Vector: TypeAlias = Any
# The address of a float. Wherever one is read, a contiguous array stands for that of its first element.
Pointer: TypeAlias = Any

_INT = ir.IntType(32)
FLOATS = ir.VectorType(FLOAT, LANES)
_INTS = ir.VectorType(_INT, LANES)
_PAIRS = ir.VectorType(_INT, LANES // 2)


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


@instruction("p", "b")
def is_narrow(builder: Any, base: Any) -> Any:
    """Whether it points at float16 or bfloat16. The compiler knows, and drops the other branch."""
    return ir.IntType(1)(base.type.pointee != FLOAT)


@instruction("p", "w")
def as_wide(builder: Any, base: Any) -> Any:
    """For a branch in which it is not narrow, and must have one type with a pointer to float32."""
    return builder.bitcast(base, FLOAT.as_pointer())


@instruction("pi", "p")
def at(builder: Any, base: Any, index: Any) -> Any:
    """The address `index` floats after `base`."""
    return builder.gep(base, [index])


@instruction("pi", "f")
def element(builder: Any, base: Any, index: Any) -> Any:
    """base[index], with which a kernel could not compute if it were narrow."""
    return widened(builder, builder.load(builder.gep(base, [index])))


def _place(builder: Any, base: Any, index: Any, count: int = LANES) -> Any:
    return builder.bitcast(builder.gep(base, [index]), ir.VectorType(base.type.pointee, count).as_pointer())


def _is_whole(builder: Any, index: Any, stop: Any) -> Any:
    return builder.icmp_signed(">=", builder.sub(stop, index), index.type(LANES))


def _lanes_before(builder: Any, count: Any, lanes: int = LANES) -> Any:
    limit = repeat(builder, count)
    limit = _shuffle(builder, limit, limit, [0] * lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


def _masked_load(builder: Any, place: Any, count: Any, fill: Any) -> Any:
    kind = fill.type
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    place = builder.bitcast(place, kind.as_pointer())
    return _call(builder, name, kind, place, _INT(2), _lanes_before(builder, count, kind.count), fill)


def _masked_store(builder: Any, place: Any, count: Any, value: Any) -> None:
    kind = value.type
    name = f"llvm.masked.store.v{kind.count}{kind.element.intrinsic_name}.p0"
    place = builder.bitcast(place, kind.as_pointer())
    _call(builder, name, ir.VoidType(), value, place, _INT(2), _lanes_before(builder, count, kind.count))


def _load_part(builder: Any, first: Any, count: Any, fill: Any) -> Any:
    if first.type.pointee == FLOAT:
        return _masked_load(builder, first, count, fill)
    # AVX2 masks nothing shorter than 32 bits, so narrow floats go in pairs, and an odd one by itself.
    pairs = _masked_load(builder, first, builder.ashr(count, _INT(1)), _PAIRS(None))
    even, before = builder.bitcast(pairs, ir.VectorType(first.type.pointee, LANES)), builder.block
    with builder.if_then(_has_odd_one(builder, count)):
        last = builder.sub(count, _INT(1))
        odd = builder.insert_element(even, builder.load(builder.gep(first, [last])), last), builder.block
    found = builder.phi(even.type)
    found.add_incoming(even, before)
    found.add_incoming(*odd)
    return builder.select(_lanes_before(builder, count), widened(builder, found), fill)


def _store_part(builder: Any, first: Any, count: Any, value: Any) -> None:
    if first.type.pointee == FLOAT:
        return _masked_store(builder, first, count, value)
    _masked_store(builder, first, builder.ashr(count, _INT(1)), builder.bitcast(value, _PAIRS))
    with builder.if_then(_has_odd_one(builder, count)):
        last = builder.sub(count, _INT(1))
        builder.store(builder.extract_element(value, last), builder.gep(first, [last]))


def _has_odd_one(builder: Any, count: Any) -> Any:
    return builder.and_(builder.icmp_signed(">", count, _INT(0)), builder.trunc(count, ir.IntType(1)))


def _load(builder: Any, base: Any, index: Any, stop: Any, fill: Any) -> Any:
    with builder.if_else(_is_whole(builder, index, stop), likely=True) as (whole, part):
        with whole:
            at_once = widened(builder, builder.load(_place(builder, base, index), align=2)), builder.block
        with part:
            count = builder.trunc(builder.sub(stop, index), _INT)
            masked = _load_part(builder, builder.gep(base, [index]), count, fill), builder.block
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
    value = rounded(builder, value, base.type.pointee)
    with builder.if_else(_is_whole(builder, index, stop), likely=True) as (whole, part):
        with whole:
            builder.store(value, _place(builder, base, index), align=2)
        with part:
            _store_part(builder, builder.gep(base, [index]), builder.trunc(builder.sub(stop, index), _INT), value)


@instruction("pi", "")
def prefetch(builder: Any, base: Any, index: Any) -> None:
    """Start fetching a cache line. Any address will do: a prefetch never faults."""
    place = builder.bitcast(builder.gep(base, [index]), ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))


@instruction("pipi", "")
def transpose8(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
    """Copy an 8 x 8 block, turning its rows into columns."""

    def row(base: Any, stride: Any, index: int) -> Any:
        return _place(builder, base, builder.mul(stride, stride.type(index)), 8)

    rows = [widened(builder, builder.load(row(source, source_stride, index), align=2)) for index in range(8)]
    # Swap the off-diagonal quarters of each 8 x 8, then 4 x 4, then 2 x 2 square.
    for size in (4, 2, 1):
        upper = [8 + lane - size if lane & size else lane for lane in range(8)]
        lower = [8 + lane if lane & size else lane + size for lane in range(8)]
        rows = [
            _shuffle(builder, rows[index & ~size], rows[index | size], lower if index & size else upper)
            for index in range(8)
        ]
    for index, value in enumerate(rows):
        builder.store(rounded(builder, value, target.type.pointee), row(target, target_stride, index), align=2)
