"""The factors of each kind of op. An op that is not in the table runs replicated."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Op, Shard, Value
from autostrategy.graph.ir import DETACH
from autostrategy.graph.mesh import TENSOR

from .factors import Dim, Factor, OpSharding, labelled, operands, ports, solve
from .vocabulary import look_up

Rule = Callable[[Op], list[Factor]]


class _Computed(Exception):
    """An axis or a bound is known only when the graph runs."""


def _integers(op: Op, where: int | str) -> list[int]:
    """The attribute of that name, or the constant operand at that position."""
    given = op.attrs[where] if isinstance(where, str) else op.args[where]
    if isinstance(where, int) and not all(isinstance(item, Const) for item in _listed(given)):
        raise _Computed
    return [int(number) for item in _listed(given) for number in _listed(getattr(item, "value", item))]


def _listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _axes(op: Op, where: int | str) -> list[int]:
    """Axes of the first operand. None given, or a flag that flattens it, means all."""
    rank, given = len(operands(op)[0].shape), _integers(op, where)
    everything = not given or op.attrs.get("flatten") or op.attrs.get("reduce_all")
    return list(range(rank)) if everything else [axis % max(rank, 1) for axis in given]


def _last(tensor: Any) -> range:
    """Labels that count from the last axis, as broadcasting does."""
    return range(-len(getattr(tensor, "shape", ())), 0)


def _but(tensor: Any, axes: Iterable[int]) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(len(tensor.shape))]


def _dims(op: Op, dims: dict[int, Dim], period: int) -> Factor:
    return Factor(tuple(map(dims.get, range(len(ports(op))))), period)


def _emitting(emit: Callable[..., Sequence[Value]], factors: Iterable[Factor]) -> list[Factor]:
    return [factor._replace(emit=emit) for factor in factors]


def _with(rewriter: Rewriter, op: Op, *numbers: Sequence[int]) -> Sequence[Value]:
    """Emit `op` with these lists of integers after its first operand."""
    given = (Const(tuple(items), shape=(len(items),)) for items in numbers)
    return rewriter.keep(op, args=(op.args[0], *given, *op.args[1 + len(numbers) :])).results


def _elementwise(op: Op) -> list[Factor]:
    return labelled(op, [_last(arg) for arg in operands(op)], [_last(result) for result in op.results])


def _along(op: Op, axes: Sequence[int], count: int = 1) -> list[Factor]:
    """For an op that needs `axes` of its first `count` operands whole, and keeps the rank."""
    labels = _but(operands(op)[0], axes)
    return labelled(op, [labels] * count, [labels] * len(op.results))


def _working_along(where: int | str) -> Rule:
    return lambda op: _along(op, _axes(op, where))


def _reducing(where: int | str, sums: bool = False) -> Rule:
    def rule(op: Op) -> list[Factor]:
        rank, axes = len(op.args[0].shape), _axes(op, where)
        kept = [label for label in _but(op.args[0], axes) if label is not None or len(op.result.shape) == rank]
        return labelled(op, [range(rank)], [kept] * len(op.results), axes if sums and op.result.is_float else ())

    return rule


def _matmul(op: Op) -> list[Factor]:
    (x, y), flipped = op.args[:2], (op.attrs.get("transpose_x"), op.attrs.get("transpose_y"))
    left = [*_last(x)[:-2], *("km" if flipped[0] else "mk")] if len(x.shape) > 1 else ["k"]
    right = [*_last(y)[:-2], *("nk" if flipped[1] else "kn")] if len(y.shape) > 1 else ["k"]
    batch = max(_last(x)[:-2], _last(y)[:-2], key=len)
    return labelled(op, [left, right], [[*batch, *(c for c in "mn" if c in (*left, *right))]], "k")


def _einsum(op: Op) -> list[Factor]:
    inputs, arrow, result = op.attrs["equation"].partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
        return []
    # After the result come a cache and a stand-in for each operand.
    return labelled(op, terms, [result, *[""] * len(terms), *terms], sorted(set("".join(terms)) - set(result)))


def _convolution(op: Op) -> list[Factor]:
    if op.attrs["groups"] != 1:
        return []
    step = 1 if op.attrs["data_format"] == "NCHW" else -1
    images = [["b", *[channel, None, None][::step]] for channel in "kn"]
    return labelled(op, [images[0], "nk"], images[1:], "k")


def _embedding(op: Op) -> list[Factor]:
    ids = range(len(op.args[0].shape))
    factors = labelled(op, [ids, "vw"], [[*ids, "w"]], "v")
    return [factor if factor.dims[-1] else factor._replace(emit=look_up) for factor in factors]


def _layer_norm(op: Op) -> list[Factor]:
    leading = range(op.attrs["begin_norm_axis"])
    return labelled(op, [leading], [leading] * len(op.results))


def _transpose(op: Op) -> list[Factor]:
    return labelled(op, [range(len(op.result.shape))], [_axes(op, "perm")])


def _reshape(op: Op) -> list[Factor]:
    """Both shapes lie along the flat index. An axis of one pairs with each of the other's that it overlaps."""

    def dims(shape: Sequence[int]) -> list[Dim]:
        return [Dim(axis, length, math.prod(shape[axis + 1 :])) for axis, length in enumerate(shape)]

    pairs = ((old, new) for old in dims(op.args[0].shape) for new in dims(op.result.shape))
    return [
        _dims(op, {0: old, len(operands(op)): new}, period)._replace(emit=_reshaped)
        for old, new in pairs
        if (period := math.gcd(old.length * old.unit, new.length * new.unit)) > max(old.unit, new.unit)
    ]


def _reshaped(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    snippet = op_builder.call(paddle.reshape, (op.args[0], op.result.shape), {})
    return rewriter.splice(snippet, op.args[:1], like=op.results)


def _expand(op: Op) -> list[Factor]:
    return _emitting(_expanded, labelled(op, [_last(op.args[0])], [_last(op.result)]))


def _expanded(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    return _with(rewriter, op, op.result.shape)


def _tile(op: Op) -> list[Factor]:
    old, new = op.args[0].shape, op.result.shape
    return [
        _dims(op, {0: Dim(len(old) + axis, old[axis]), len(operands(op)): Dim(len(new) + axis, new[axis])}, old[axis])
        for axis in _last(op.args[0])
    ]


def _repeat_interleave(op: Op) -> list[Factor]:
    (axis,), length = _axes(op, "axis"), op.result.shape
    dims = {0: Dim(axis, op.args[0].shape[axis], op.attrs["repeats"]), 1: Dim(axis, length[axis])}
    return _along(op, [axis]) + [_dims(op, dims, length[axis])] * (op.attrs.get("output_size", -1) < 0)


def _swiglu(op: Op) -> list[Factor]:
    if op.args[1] is not None:
        return _elementwise(op)
    axis, half = len(op.result.shape) - 1, op.result.shape[-1]
    return [*_along(op, [axis]), _dims(op, {0: Dim(axis, 2 * half), 2: Dim(axis, half)}, half)]


def _end_to_end(op: Op, axis: int, whole: int, pieces: range) -> list[Factor]:
    """The port `whole` is the ports `pieces`, joined along `axis`."""
    lengths = [ports(op)[port].shape[axis] for port in pieces]
    starts = accumulate(lengths, initial=0)
    dims = {port: Dim(axis, length, start=start) for port, length, start in zip(pieces, lengths, starts)}
    return [_dims(op, {whole: Dim(axis, sum(lengths)), **dims}, sum(lengths))]


def _concat(op: Op) -> list[Factor]:
    (axis,), count = _axes(op, 1), len(op.args[0])
    return _along(op, [axis], count) + _end_to_end(op, axis, len(operands(op)), range(count))


def _split(op: Op) -> list[Factor]:
    (axis,) = _axes(op, len(op.args) - 1)
    if len(op.results) != len(op.outs[0]):
        return _along(op, [axis])
    joined = _end_to_end(op, axis, 0, range(len(operands(op)), len(ports(op))))
    return _along(op, [axis]) + (joined if "num" in op.attrs else _emitting(_sections, joined))


def _sections(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    return _with(rewriter, op, [result.shape[op.args[0].sharding.over(TENSOR).dim] for result in op.results])


def _slice(op: Op) -> list[Factor]:
    x, axes, dropped = op.args[0], _axes(op, "axes"), op.attrs["decrease_axis"]
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    factors = labelled(op, [range(len(x.shape))], [[None if axis in axes else axis for axis in kept]])
    for axis, bounds in _bounds(op).items():
        if axis in kept:
            length = x.shape[axis]
            dims = {0: Dim(axis, length), len(operands(op)): Dim(kept.index(axis), len(bounds), start=bounds.start)}
            factors.append(_dims(op, dims, length)._replace(emit=_sliced))
    return factors


def _bounds(op: Op) -> dict[int, range]:
    bounds = zip(_axes(op, "axes"), _integers(op, 1), _integers(op, 2))
    return {axis: range(op.args[0].shape[axis])[start:stop] for axis, start, stop in bounds}


def _sliced(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    bounds, old, new = _bounds(whole).items(), whole.args[0].shape, op.args[0].shape
    starts = [span.start * new[axis] // old[axis] for axis, span in bounds]
    return _with(rewriter, op, starts, [span.stop * new[axis] // old[axis] for axis, span in bounds])


def _stack(op: Op) -> list[Factor]:
    labels = _but(op.result, [op.attrs["axis"] % len(op.result.shape)])
    return labelled(op, [[label for label in labels if label is not None]] * len(op.args[0]), [labels])


def _unstack(op: Op) -> list[Factor]:
    labels = _but(op.args[0], _axes(op, "axis"))
    return labelled(op, [labels], [[label for label in labels if label is not None]] * len(op.results))


def _triangle(op: Op) -> list[Factor]:
    return _along(op, range(len(op.result.shape))[-2:])


_ELEMENTWISE = """
    abs add add_n assign cast celu clip cos detach divide dropout elementwise_pow elu equal erf exp expm1 floor
    full_like gelu greater_equal greater_than hardsigmoid hardswish hardtanh leaky_relu less_equal less_than log
    log1p logical_and logical_not logical_or logsigmoid masked_fill maximum minimum mish multiply not_equal pow
    reciprocal relu relu6 round rsqrt scale selu sigmoid sign silu sin softplus softsign sqrt square subtract
    swish tanh where bitwise_and bitwise_not bitwise_or
""".split()

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("matmul", "bmm"), _matmul),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("softmax", "log_softmax", "flip", "roll", "index_select"), _working_along("axis")),
    **dict.fromkeys(("mean", "max", "min", "argmax"), _reducing(1)),
    **dict.fromkeys(("split", "split_with_num"), _split),
    **dict.fromkeys(("unbind", "unstack"), _unstack),
    **dict.fromkeys(("tril", "triu"), _triangle),
    "concat": _concat,
    "conv2d": _convolution,
    "cross_entropy_with_softmax": lambda op: _along(op, _axes(op, "axis"), 2),
    "cumsum": _working_along(1),
    "einsum": _einsum,
    "embedding": _embedding,
    "expand": _expand,
    "layer_norm": _layer_norm,
    "logsumexp": _reducing("axis"),
    "pool2d": lambda op: _along(op, (2, 3) if op.attrs["data_format"] == "NCHW" else (1, 2)),
    "repeat_interleave": _repeat_interleave,
    "slice": _slice,
    "stack": _stack,
    "strided_slice": _working_along("axes"),
    "sum": _reducing(1, sums=True),
    "swiglu": _swiglu,
    "tile": _tile,
    "transpose": _transpose,
}


def factors_of(op: Op) -> list[Factor] | None:
    """None for an op without a rule."""
    rule = RULES.get(op.kind.removesuffix("_"))
    if rule is None or (op.primitive and op.impl is not DETACH):
        return None
    if not op.result.numel or not all(value.is_static for value in (*op.inputs, *op.results)):
        return []
    try:
        factors, tensors = rule(op), ports(op)
    except _Computed:
        return []
    return [f for f in factors if all(type(t) is Value for t, dim in zip(tensors, f.dims) if dim is not None)]


def shardings_through(op: Op, port: int, split: Shard, parts: int) -> list[OpSharding | None]:
    """For each factor along the port's split axis, its way, or None where the sections do not fit it.

    A way may cut the port at the ends of the op's other tensors, but not at every turn of a period, which would
    divide the features of a head when the heads do not divide.
    """
    shardings = []
    for factor in factors_of(op) or ():
        dim = factor.dims[port]
        if dim is not None and dim.axis == split.dim:
            sharding = solve(op, factor, {port: split}, parts)
            repeats = dim.length * dim.unit > factor.period
            shardings.append(None if sharding and repeats and sharding.layouts[port] != split else sharding)
    return shardings
