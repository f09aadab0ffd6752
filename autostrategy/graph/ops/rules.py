"""The rules that give the factors of an op. A `where` is an attribute's name, or an operand's position."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from autostrategy.graph.ir import Op, Value
from autostrategy.graph.ops.factors import Dim, Factor, FactorKind, factor, labelled, operands, ports, rewriting, whole
from autostrategy.graph.symbols import Span, as_int, gcd

Rule: TypeAlias = Callable[[Op], list[Factor]]


def integers(op: Op, where: int | str) -> list[Any]:
    """None stands for those that are known only when the graph runs."""
    given = op.attrs[where] if isinstance(where, str) else op.args[where]
    numbers = (number for item in _listed(given) for number in _listed(getattr(item, "value", item)))
    return [None if isinstance(number, Value) else as_int(number) for number in numbers]


def _listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def axes_of(op: Op, where: int | str) -> list[int]:
    """Axes of the first operand. All, if none are given, if they are computed, or if a flag flattens it."""
    rank, given = len(operands(op)[0].shape), integers(op, where)
    everything = not given or None in given or op.attrs.get("flatten") or op.attrs.get("reduce_all")
    return list(range(rank)) if everything else [axis % max(rank, 1) for axis in given]


def channel_axis(op: Op) -> int:
    return 1 if op.attrs.get("data_format", "NC").startswith("NC") else len(op.args[0].shape) - 1


def _last(tensor: Any) -> range:
    """Labels that count from the last axis, as broadcasting does."""
    return range(-len(getattr(tensor, "shape", ())), 0)


def _but(tensor: Any, axes: Iterable[int]) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(len(tensor.shape))]


def _without(tensor: Any, axes: Iterable[int]) -> list[int]:
    return [axis for axis in range(len(tensor.shape)) if axis not in axes]


def _apart_from(op: Op, axes: Sequence[int], count: int = 1) -> list[Factor]:
    """The other axes of the first `count` operands, for an op that keeps the rank."""
    labels = _but(operands(op)[0], axes)
    return labelled(op, [labels] * count, [labels] * len(op.results))


def _first_to_result(op: Op, old: Dim, new: Dim, period: int) -> Factor:
    return factor(op, {0: old, len(operands(op)): new}, period)


def elementwise(op: Op) -> list[Factor]:
    return labelled(op, [_last(arg) for arg in operands(op)], [_last(result) for result in op.results])


def along(where: int | str, count: int = 1) -> Rule:
    return lambda op: _apart_from(op, axes_of(op, where), count) + whole(op, axes_of(op, where))


def by_row(op: Op) -> list[Factor]:
    return _apart_from(op, [len(op.result.shape) - 1])


def picking(where: int | str) -> Rule:
    return lambda op: whole(op, axes_of(op, where))


def gather_nd(op: Op) -> list[Factor]:
    return whole(op, range(op.args[1].shape[-1]))


def triangle(op: Op) -> list[Factor]:
    axes = range(len(op.result.shape))[-2:]
    return _apart_from(op, axes) + whole(op, axes)


def reducing(where: int | str, sums: bool = False) -> Rule:
    def rule(op: Op) -> list[Factor]:
        x, axes = op.args[0], axes_of(op, where)
        kept = _but(x, axes) if len(op.result.shape) == len(x.shape) else _without(x, axes)
        summed = axes if sums and op.result.is_float and None not in integers(op, where) else ()
        return labelled(op, [range(len(x.shape))], [kept] * len(op.results), summed)

    return rule


def matmul(op: Op) -> list[Factor]:
    (x, y), flipped = op.args[:2], (op.attrs.get("transpose_x"), op.attrs.get("transpose_y"))
    left = [*_last(x)[:-2], *("km" if flipped[0] else "mk")] if len(x.shape) > 1 else ["k"]
    right = [*_last(y)[:-2], *("nk" if flipped[1] else "kn")] if len(y.shape) > 1 else ["k"]
    batch = max(_last(x)[:-2], _last(y)[:-2], key=len)
    return labelled(op, [left, right], [[*batch, *(c for c in "mn" if c in (*left, *right))]], "k")


def einsum(op: Op) -> list[Factor]:
    inputs, arrow, result = op.attrs["equation"].partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
        return []
    # After the result come a cache and a stand-in for each operand.
    return labelled(op, terms, [result, *[""] * len(terms), *terms], sorted(set("".join(terms)) - set(result)))


def is_depthwise(op: Op) -> bool:
    return op.kind.endswith("conv2d") and op.attrs["groups"] > 1 and op.args[1].shape[:2] == (op.attrs["groups"], 1)


def _image(op: Op, samples: str | None, channels: str) -> list[str | None]:
    return [samples, *(channels if axis == channel_axis(op) else None for axis in range(1, len(op.result.shape)))]


def convolution(weight: str) -> Rule:
    """`weight` labels the first two axes of the filter: k for the channels that it reads, and n for those it gives."""

    def rule(op: Op) -> list[Factor]:
        if is_depthwise(op):
            return rewriting(labelled(op, [_image(op, None, "n"), "n"], [_image(op, None, "n")]))
        return labelled(op, [_image(op, "b", "k"), weight], [_image(op, "b", "n")], "k") * (op.attrs["groups"] == 1)

    return rule


def pool(op: Op) -> list[Factor]:
    return labelled(op, [_image(op, "b", "c")], [_image(op, "b", "c")])


def per_channel(op: Op) -> list[Factor]:
    """Every vector that it reads or gives has an element for each channel."""
    image = _image(op, None, "c")

    def labels(tensor: Any) -> Sequence[str | None]:
        shape = getattr(tensor, "shape", ())
        return image if len(shape) == len(image) else "c" if shape == (op.args[0].shape[channel_axis(op)],) else ""

    return labelled(op, [*map(labels, operands(op))], [*map(labels, op.results)]) if len(image) > 1 else []


def embedding(op: Op) -> list[Factor]:
    ids = range(len(op.args[0].shape))
    factors = labelled(op, [ids, "vw"], [[*ids, "w"]], "v")
    return [each._replace(rewrites=each.kind is FactorKind.SUMMED) for each in factors]


def layer_norm(op: Op) -> list[Factor]:
    leading = range(op.attrs["begin_norm_axis"])
    return labelled(op, [leading], [leading] * len(op.results)) + whole(op, _without(op.result, leading))


def rms_norm(op: Op) -> list[Factor]:
    leading = range(len(op.result.shape) - len(op.attrs["normalized_shape"]))
    return labelled(op, [leading], [leading] * len(op.results)) + whole(op, _without(op.result, leading))


def rotary(op: Op) -> list[Factor]:
    """All heads turn alike. A table is shared by the samples, or has a row for each, as the positions have."""
    x, sin, time = op.args[0], op.args[3], 0 if op.attrs["time_major"] else 1
    if any(op.args[1:3]):
        return []
    labels, table = [*("sb" if time == 0 else "bs"), "h", None], "b" if sin and len(sin.shape) == 4 else ""
    found = labelled(op, [labels, "", "", table, table, "b"], [[None if c == "s" else c for c in labels]])
    return found + whole(op, [time, len(x.shape) - 1])


def attention(mask: int) -> Rule:
    """Over [batch, seq, heads, dim], or [tokens, heads, dim]. `mask` is an operand over [batch, heads, ...].

    A head of the keys goes with a run of the queries' heads, and one that all of them share is not divided.
    """

    def rule(op: Op) -> list[Factor]:
        tensors, first, rank = ports(op), len(operands(op)), len(op.result.shape)
        is_packed, heads = "qkvpacked" in op.kind, op.result.shape[-2]
        parts = [0, first] if is_packed else [0, 1, 2, first]
        # The scores, if it returns them, and the logs of their sums, have their heads before their positions.
        by_head = [port for port in range(first + 1, len(tensors)) if len(tensors[port].shape) > 1]
        batch = dict.fromkeys(parts + by_head, 0)
        head = {port: len(tensors[port].shape) - 2 for port in parts} | dict.fromkeys(by_head, rank - 3)
        if tensors[mask] is not None:
            batch[mask], head[mask] = len(tensors[mask].shape) - 4, len(tensors[mask].shape) - 3

        def spanning(axes: dict[int, int], period: int) -> list[Factor]:
            lengths = {port: tensors[port].shape[axis] for port, axis in axes.items() if axis >= 0}
            dims = {port: Dim(axes[port], n, period // n) for port, n in lengths.items() if n not in (0, 1)}
            return [factor(op, dims, period)] if dims else []

        found = spanning(batch, op.result.shape[0]) if rank == 4 else []
        found += [] if is_packed and op.args[0].shape[-3] > 3 else spanning(head, heads)
        return found + whole(op, [rank - 3] if rank == 3 or op.attrs["causal"] else [])

    return rule


def dealing(op: Op) -> list[Factor]:
    """Heads are dealt in turn, so a run of them gives a run on each rank."""
    heads = op.attrs.get("heads")
    found = _apart_from(op, [axis for axis in (op.attrs.get("dim"), heads) if axis is not None])
    if heads is None:
        return found
    period = max(lengths := (op.args[0].shape[heads], op.result.shape[heads]))
    old, new = (Dim(heads, length, period // length) for length in lengths)
    return [*found, _first_to_result(op, old, new, period)]


def transpose(op: Op) -> list[Factor]:
    return labelled(op, [range(len(op.result.shape))], [axes_of(op, "perm")])


def flatten(op: Op) -> list[Factor]:
    """Both shapes lie along the flat index. An axis of one pairs with each of the other's that it overlaps."""

    def dims(shape: Sequence[int]) -> list[Dim]:
        fixed = (axis for axis in range(len(shape)) if all(size > 0 for size in shape[axis:]))
        return [Dim(axis, shape[axis], math.prod(shape[axis + 1 :])) for axis in fixed]

    return [
        _first_to_result(op, old, new, period)
        for old in dims(op.args[0].shape)
        for new in dims(op.result.shape)
        if (period := gcd(old.length * old.unit, new.length * new.unit)) > max(old.unit, new.unit)
    ]


def reshape(op: Op) -> list[Factor]:
    return rewriting(flatten(op))


def unsqueeze(op: Op) -> list[Factor]:
    """The axes of other lengths than 1 keep their order."""
    if op.result.is_static:
        return flatten(op)
    old, new = ([Dim(*each) for each in enumerate(value.shape) if each[1] != 1] for value in (op.args[0], op.result))
    is_known = [dim.length for dim in old] == [dim.length for dim in new]
    return [_first_to_result(op, *pair, pair[0].length) for pair in zip(old, new) if is_known]


def squeeze(op: Op) -> list[Factor]:
    """Unless it names exactly the axes that go, it might drop one of which a slice has length 1."""
    axes = integers(op, 1)
    is_exact = None not in axes and 0 < len(axes) == len(op.args[0].shape) - len(op.result.shape)
    return unsqueeze(op) if is_exact else rewriting(unsqueeze(op))


def expand(op: Op) -> list[Factor]:
    return rewriting(labelled(op, [_last(op.args[0])], [_last(op.result)]))


def _repeating(op: Op, old: Dim, new: Dim, period: int) -> Factor:
    """The copies of an axis of length 1 are all alike, so any number of them can be made from the whole operand."""
    if old.length == 1 and new.length > 1:
        return factor(op, {len(operands(op)): new}, new.length)._replace(rewrites=True)
    return _first_to_result(op, old, new, period)


def tile(op: Op) -> list[Factor]:
    old, new = op.args[0].shape, op.result.shape
    return [
        _repeating(op, Dim(len(old) + axis, old[axis]), Dim(len(new) + axis, new[axis]), old[axis])
        for axis in _last(op.args[0])
    ]


def repeat_interleave(op: Op) -> list[Factor]:
    (axis,) = axes_of(op, "axis")
    old, new = Dim(axis, op.args[0].shape[axis], op.attrs["repeats"]), Dim(axis, op.result.shape[axis])
    return _apart_from(op, [axis]) + [_repeating(op, old, new, new.length)] * (op.attrs.get("output_size", -1) < 0)


def swiglu(op: Op) -> list[Factor]:
    if op.args[1] is not None:
        return elementwise(op)
    axis, half = len(op.result.shape) - 1, op.result.shape[-1]
    return [*_apart_from(op, [axis]), _first_to_result(op, Dim(axis, 2 * half), Dim(axis, half), half)]


def _end_to_end(op: Op, axis: int, joined: int, pieces: range) -> list[Factor]:
    """The port `joined` is the ports `pieces`, one after another along `axis`."""
    tensors = ports(op)
    lengths = [tensors[port].shape[axis] for port in pieces]
    starts = accumulate(lengths, initial=0)
    dims = {port: Dim(axis, length, start=start) for port, length, start in zip(pieces, lengths, starts)}
    return [factor(op, {joined: Dim(axis, sum(lengths)), **dims}, sum(lengths))]


def concat(op: Op) -> list[Factor]:
    if None in integers(op, 1) or any(len(piece.shape) != len(op.result.shape) for piece in op.args[0]):
        return []
    (axis,), count = axes_of(op, 1), len(op.args[0])
    return _apart_from(op, [axis], count) + _end_to_end(op, axis, len(operands(op)), range(count))


def split(op: Op) -> list[Factor]:
    if None in integers(op, -1):
        return []
    (axis,), pieces = axes_of(op, -1), range(len(operands(op)), len(ports(op)))
    return _apart_from(op, [axis]) + rewriting(_end_to_end(op, axis, 0, pieces)) * (len(pieces) == len(op.outs[0]))


def slice_bounds(op: Op) -> dict[int, Span]:
    """Empty unless all are known."""
    starts, stops, shape = integers(op, 1), integers(op, 2), op.args[0].shape
    bounds = () if None in (*starts, *stops) else zip(axes_of(op, "axes"), starts, stops)
    return {axis: Span.within(shape[axis], start, stop) for axis, start, stop in bounds}


def slicing(op: Op) -> list[Factor]:
    x, axes = op.args[0], axes_of(op, "axes")
    kept = _without(x, [axis % len(x.shape) for axis in op.attrs["decrease_axis"]])
    windows = (
        _first_to_result(op, Dim(axis, x.shape[axis]), Dim(kept.index(axis), span.length, 1, span.start), x.shape[axis])
        for axis, span in slice_bounds(op).items()
        if axis in kept
    )
    return labelled(op, [_but(x, axes)], [[None if axis in axes else axis for axis in kept]]) + rewriting(windows)


def strided_slice(op: Op) -> list[Factor]:
    axes = axes_of(op, "axes")
    return _apart_from(op, axes) + whole(op, (axis for axis, step in zip(axes, integers(op, 3)) if (step or 0) < 0))


def stack(op: Op) -> list[Factor]:
    axes = [op.attrs["axis"] % len(op.result.shape)]
    return labelled(op, [_without(op.result, axes)] * len(op.args[0]), [_but(op.result, axes)])


def unstack(op: Op) -> list[Factor]:
    axes = axes_of(op, "axis")
    return labelled(op, [_but(op.args[0], axes)], [_without(op.args[0], axes)] * len(op.results))
