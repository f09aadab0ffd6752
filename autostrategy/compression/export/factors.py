"""Which axes of an op's operands and results can be cut together.

A factor is a set of features that an op treats apart from each other, such as a matmul's output columns or an
attention's heads. An op without a rule has none, and is given whole tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autostrategy.graph import Const, Op, Value
from autostrategy.graph.ir import DETACH, LOAD

Mask = np.ndarray
Zeros = Callable[[Any], Mask]  # for an operand, the features of a factor at which it is zero


class Member(NamedTuple):
    slot: int  # in the op's inputs, or in its results
    axis: int
    table: np.ndarray  # the feature at each position; the factor's size where the position is another factor's


@dataclass(frozen=True)
class Factor:
    size: int
    inputs: list[Member]
    results: list[Member]  # none where the op sums over the factor
    zero: Callable[[Op, Zeros], Any]  # the features at which the results, or the terms of the sum, are zero


def _never(op: Op, zeros: Zeros) -> Any:
    return False


def _first(op: Op, zeros: Zeros) -> Any:
    return zeros(op.inputs[0])


def _either(op: Op, zeros: Zeros) -> Any:
    return zeros(op.args[0]) | zeros(op.args[1])


def _both(op: Op, zeros: Zeros) -> Any:
    return zeros(op.args[0]) & zeros(op.args[1])


def _only(value: Value) -> Callable[[Op, Zeros], Any]:
    return lambda op, zeros: zeros(value)


def _normalized(op: Op, zeros: Zeros) -> Any:
    x, mean, _, scale, bias = op.args
    return (bias is None or zeros(bias)) & (zeros(scale) | (zeros(x) & zeros(mean)))


def _aligned(op: Op, inputs: Sequence[int | None], results: Sequence[int | None], zero: Any) -> Iterator[Factor]:
    """A factor with an axis, or None, for each input and result. Axes that broadcast are left out."""

    def sizes(values: Sequence[Value], axes: Sequence[int | None]) -> list[tuple[int, int, int]]:
        found = [(slot, v.shape, axis) for slot, (v, axis) in enumerate(zip(values, axes)) if axis is not None]
        found = [(slot, shape, axis) for slot, shape, axis in found if -len(shape) <= axis < len(shape)]
        return [(slot, axis % len(shape), shape[axis]) for slot, shape, axis in found if shape[axis] != 1]

    sides = sizes(op.inputs, inputs), sizes(op.results, results)
    lengths = {size for side in sides for _, _, size in side}
    if len(lengths) == 1 and (size := lengths.pop()) > 1:
        reads, gives = ([Member(slot, axis, np.arange(size)) for slot, axis, _ in side] for side in sides)
        yield Factor(size, reads, gives, zero)


def _elementwise(op: Op, zero: Any, but: Sequence[int] = ()) -> Iterator[Factor]:
    rank = len(op.result.shape)
    for axis in set(range(-rank, 0)) - {axis % rank - rank for axis in but}:
        yield from _aligned(op, [axis] * len(op.inputs), [axis] * len(op.results), zero)


def _matmul(op: Op) -> Iterator[Factor]:
    if len(op.inputs) != 2 or min(len(value.shape) for value in op.inputs) < 2:
        return
    rows, depth = (-1, -2) if op.attrs.get("transpose_x") else (-2, -1)
    other_depth, columns = (-1, -2) if op.attrs.get("transpose_y") else (-2, -1)
    yield from _aligned(op, [rows, None], [-2], _either)
    yield from _aligned(op, [None, columns], [-1], _either)
    yield from _aligned(op, [depth, other_depth], [], _either)
    yield from _elementwise(op, _either, but=(-1, -2))


def _channels(op: Op) -> int:
    return 1 if op.attrs.get("data_format", "NC").startswith("NC") else -1


def is_depthwise(op: Op) -> bool:
    return op.kind.endswith("conv2d") and op.attrs["groups"] > 1 and op.args[1].shape[:2] == (op.attrs["groups"], 1)


def _convolution(op: Op) -> Iterator[Factor]:
    axis, (reads, gives) = _channels(op), (0, 1) if "transpose" in op.kind else (1, 0)
    if is_depthwise(op):
        yield from _aligned(op, [axis, 0], [axis], _either)
    elif op.attrs["groups"] == 1:
        yield from _aligned(op, [None, gives], [axis], _either)
        yield from _aligned(op, [axis, reads], [], _either)


def _per_channel(op: Op, zero: Any) -> Iterator[Factor]:
    """Every vector that it reads or gives has an element for each channel."""
    x, axis = op.inputs[0], _channels(op)
    inputs, results = (
        [axis if len(v.shape) == len(x.shape) else 0 if v.shape == (x.shape[axis],) else None for v in values]
        for values in (op.inputs, op.results)
    )
    return _aligned(op, inputs, results, zero)


def _reshape(op: Op) -> Iterator[Factor]:
    """Runs of axes that hold the same elements, from the right. Each axis that is split off or merged is a factor."""
    shapes = op.inputs[0].shape, op.result.shape
    left = [[axis for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    while all(left):
        runs: tuple[list[int], list[int]] = [], []
        counts = [1, 1]
        while not runs[1] or counts[0] != counts[1]:
            side = int(counts[1] < counts[0])
            if not left[side] or shapes[side][left[side][-1]] < 1:
                return
            runs[side].append(left[side].pop())
            counts[side] *= shapes[side][runs[side][-1]]
        if min(map(len, runs)) == 1:
            parts, stride = int(len(runs[1]) > 1), 1
            for axis in runs[parts]:
                size = shapes[parts][axis]
                members = [Member(0, runs[1 - parts][0], np.arange(counts[0]) // stride % size)] * 2
                members[parts] = Member(0, axis, np.arange(size))
                yield Factor(size, members[:1], members[1:], _first)
                stride *= size


def joint_axis(op: Op) -> int:
    """Of a split or a concat."""
    return int(op.args[-1].value) % len(op.result.shape)


def _sections(op: Op) -> Iterator[Factor]:
    if not isinstance(op.args[-1], Const) or any(len(v.shape) != len(op.result.shape) for v in op.inputs):
        return
    axis, joins = joint_axis(op), op.kind == "concat"
    parts = op.inputs if joins else op.results
    sizes = [part.shape[axis] for part in parts]
    if min(sizes) < 1 or len(parts) != len(op.args[0] if joins else op.outs[0]):
        return
    yield from _elementwise(op, _never if joins else _first, but=[axis])
    for slot, size in enumerate(sizes):
        table = np.full(sum(sizes), size)
        table[sum(sizes[:slot]) :][:size] = np.arange(size)
        part, whole = [Member(slot, axis, np.arange(size))], [Member(0, axis, table)]
        yield Factor(size, part, whole, _only(parts[slot])) if joins else Factor(size, whole, part, _first)


def _untouched(op: Op, touched: Sequence[int], dropped: Sequence[int]) -> Iterator[Factor]:
    """The other axes of an op that slices or reduces."""
    rank = len(op.inputs[0].shape)
    remaining = [axis for axis in range(rank) if axis not in {each % rank for each in dropped}]
    for place, axis in enumerate(remaining if len(remaining) == len(op.result.shape) else ()):
        if axis not in {each % rank for each in touched}:
            yield from _aligned(op, [axis], [place], _first)


def _reduction(op: Op) -> Iterator[Factor]:
    axes = op.attrs.get("axis", getattr(op.args[-1], "value", None))
    if isinstance(axes, list | tuple) and axes:
        yield from _untouched(op, axes, () if op.attrs.get("keepdim") else axes)


def _squeeze(op: Op) -> Iterator[Factor]:
    """Unless it names exactly the axes that go, it might drop one that is cut to a single feature."""
    axes = getattr(op.args[1], "value", None)
    if isinstance(axes, tuple) and 0 < len(axes) == len(op.args[0].shape) - len(op.result.shape):
        yield from _untouched(op, axes, axes)


def _unsqueeze(op: Op) -> Iterator[Factor]:
    sides = ([axis for axis, size in enumerate(value.shape) if size != 1] for value in (op.args[0], op.result))
    for axis, place in zip(*sides) if isinstance(op.args[1], Const) else ():
        yield from _aligned(op, [axis], [place], _first)


def _transpose(op: Op) -> Iterator[Factor]:
    for place, axis in enumerate(op.attrs["perm"]):
        yield from _aligned(op, [axis], [place], _first)


def _each(zero: Any) -> Callable[[Op], Iterator[Factor]]:
    return lambda op: _elementwise(op, zero)


_KEEP_ZERO = "relu relu6 leaky_relu elu selu celu gelu silu swish hardswish mish tanh sin abs square sqrt sign round"
_RULES: dict[str, Callable[[Op], Iterator[Factor]]] = {
    kind: rule
    for kinds, rule in {
        f"{_KEEP_ZERO} floor ceil cast assign dropout divide {DETACH.kind} {LOAD.kind}": _each(_first),
        "sigmoid hardsigmoid hardtanh softplus exp log cos erf rsqrt pow where": _each(_never),
        "add subtract maximum minimum": _each(_both),
        "multiply": _each(_either),
        "scale": lambda op: _elementwise(op, _never if op.attrs["bias"] else _first),
        "clip": lambda op: _elementwise(op, _first if _spans_zero(*op.args[1:]) else _never),
        "softmax log_softmax": lambda op: _elementwise(op, _never, but=[op.attrs["axis"]]),
        "matmul bmm": _matmul,
        "conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose": _convolution,
        "embedding": lambda op: _aligned(op, [None, -1], [-1], _only(op.args[1])),
        "batch_norm": lambda op: _per_channel(op, _normalized),
        "pool2d pool3d": lambda op: _aligned(op, [_channels(op)], [_channels(op)], _first),
        "prelu": lambda op: _per_channel(op, _first),
        "reshape flatten": _reshape,
        "squeeze": _squeeze,
        "unsqueeze": _unsqueeze,
        "split split_with_num concat": _sections,
        "slice": lambda op: _untouched(op, op.attrs["axes"], op.attrs["decrease_axis"]),
        "mean sum max": _reduction,
        "transpose": _transpose,
    }.items()
    for kind in kinds.split()
}


def _spans_zero(low: Any, high: Any) -> bool:
    return isinstance(low, Const) and isinstance(high, Const) and low.value <= 0 <= high.value  # type: ignore[operator]


def factors(op: Op) -> list[Factor]:
    rule = _RULES.get(op.kind.removesuffix("_"))
    return list(rule(op)) if rule and isinstance(op.args[0], Value | tuple) and op.inputs and op.result.shape else []
