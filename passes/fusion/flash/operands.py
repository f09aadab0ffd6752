"""Bringing operands to the kernels' layout, [batch, positions, heads, features], and the result back from it."""

import math
from collections.abc import Sequence

import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.dtypes import LOW_PRECISION

from ..base import Facts
from ..patterns import either, kind_of, matches, number, op, region
from .matching import Attention, Oriented, UnfusableError

REPEATED = either(op("repeat_interleave", "x"), op("reshape", op("expand tile", op("unsqueeze reshape", "x"))))
_BY_POSITION = (0, 2, 1, 3)


def repeats_heads(x: Value, ops: Sequence[Op], axis: int) -> bool:
    """Whether a match of `REPEATED` puts the copies of each of the heads of `x` side by side."""
    shape = ops[0].result.shape
    if len(x.shape) != 4:
        return False
    before, heads, after = shape[:axis], x.shape[axis], shape[axis + 1 :]
    shapes = [x.shape, *(item.result.shape for item in ops[:0:-1])]
    steps = [(heads,), (heads, 1), (heads, shape[axis] // heads)]
    return all(seen == (*before, *step, *after) for seen, step in zip(shapes, steps))


def precision(found: Attention, graph: Graph) -> str:
    """The kernel sums in float32, so it may also take operands that the model has only widened."""
    types = set()
    for value, _ in (found.q, found.k, found.v):
        maker = graph.producers.get(value)
        is_widened = value.dtype == "float32" and maker and maker.kind == "cast"
        types.add(maker.args[0].dtype if maker and is_widened else value.dtype)
    if len(types) > 1 or types.isdisjoint(LOW_PRECISION):
        wide = ", ".join(sorted(types.difference(LOW_PRECISION) or types))
        raise UnfusableError(f"its products are in {wide}, and flash attention needs the float16 or bfloat16 of amp")
    return types.pop()


def sources(found: Attention, graph: Graph) -> tuple[list[Oriented], float]:
    """The queries, keys and values before casts, transposes and repeated heads, and the whole scale of the scores."""
    lead = found.shape[:-2]
    if any(math.prod(each.shape[:-2]) != math.prod(lead) for each in (found.q, found.out)) or any(
        each.shape[:-2] not in (other.shape[:-2], (*lead[:1], each.shape[1]) if len(lead) == 2 else None)
        for each, other in ((found.k, found.q), (found.v, found.out))
    ):
        raise UnfusableError("its queries, keys and values differ in their batch")
    for ungroups in (True, False):
        q, q_scale = _source(found.q, found.root, graph, scales=True, ungroups=False)
        k, k_scale = _source(found.k, found.root, graph, True, ungroups and found.k.shape[:-2] == lead)
        v, _ = _source(found.v, found.root, graph, False, ungroups and found.v.shape[:-2] == lead)
        if math.prod(k.shape[:-2]) == math.prod(v.shape[:-2]):
            return [q, k, v], found.scale * q_scale * k_scale
    raise UnfusableError("its keys and values differ in their heads")


def _source(operand: Oriented, root: Op, graph: Graph, scales: bool, ungroups: bool) -> tuple[Oriented, float]:
    (value, order), scale = operand, 1.0
    while (maker := graph.producers.get(value)) and region(maker) == region(root) and not maker.primitive:
        kind, source = kind_of(maker), maker.args[0] if maker.args else None
        if kind == "transpose":
            order = tuple(maker.attrs["perm"][axis] % len(order) for axis in order)
        elif kind == "scale" and scales and number()(maker.args[1]) and maker.attrs["bias"] == 0:
            scale *= maker.args[1].value
        elif kind != "cast" or source is None or source.dtype not in ("float32", *LOW_PRECISION):
            repeats = matches(REPEATED, maker, graph) if ungroups and len(order) == 4 else ()
            heads = (each.names["x"] for each in repeats if repeats_heads(each.names["x"], each.ops, order[1]))
            source = next(heads, None)
        if type(source) is not Value:
            break
        value = source
    return Oriented(value, order), scale


def _transposed(rewriter: Rewriter, value: Value, perm: Sequence[int]) -> Value:
    return value if list(perm) == sorted(perm) else rewriter.call(paddle.transpose, value, list(perm))


def as_type(rewriter: Rewriter, value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else rewriter.call(paddle.cast, value, dtype)


def by_position(rewriter: Rewriter, operand: Oriented, batch: int) -> Value:
    (value, order), (*lead, size, dim) = operand, operand.shape
    if len(order) == 4 and lead[0] == batch:
        return _transposed(rewriter, value, [order[axis] for axis in _BY_POSITION])
    value, heads = _transposed(rewriter, value, order), math.prod(lead) // batch
    if heads == 1:
        return rewriter.call(paddle.reshape, value, [batch, size, 1, dim])
    return _transposed(rewriter, rewriter.call(paddle.reshape, value, [batch, heads, size, dim]), _BY_POSITION)


def last_layout(found: Attention, facts: Facts) -> tuple[Op, Oriented]:
    """Models turn the result back to the kernel's layout. Returns the op that does, or else the root."""
    root, (value, order) = found.root, found.out
    reader, *others = facts.graph.users.get(value, [root])
    if others or value in facts.returned or reader.kind != "transpose" or region(reader) != region(root):
        return root, found.out
    perm = [axis % len(order) for axis in reader.attrs["perm"]]
    return reader, Oriented(reader.result, tuple(map(perm.index, order)))


def restored(rewriter: Rewriter, out: Value, like: Oriented) -> Value:
    inverse = sorted(range(len(like.order)), key=like.order.__getitem__)
    if len(inverse) == 4 and like.shape[0] == out.shape[0]:
        out = _transposed(rewriter, out, [_BY_POSITION[axis] for axis in inverse])
    else:
        out = out if out.shape[2] == 1 else _transposed(rewriter, out, _BY_POSITION)
        out = _transposed(rewriter, rewriter.call(paddle.reshape, out, list(like.shape)), inverse)
    return as_type(rewriter, out, like.value.dtype)
