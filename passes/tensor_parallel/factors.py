"""Factors: the dimensions of an op's tensors that can be divided together, such as m, k and n of mk,kn->mn."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

from autostrategy.graph import Op, Shard, Value
from autostrategy.graph.ir import flatten
from autostrategy.graph.mesh import TENSOR


class Unsplit(Enum):
    """How the ranks hold a tensor of which each has the whole shape."""

    REPLICATE = "whole"  # equal everywhere, and so is its gradient
    SHARED = "shared"  # equal everywhere, but each rank computes only a term of its gradient
    PARTIAL = "partial"  # each rank holds a term of it


REPLICATE, SHARED, PARTIAL = Unsplit
# Padding must stay finite, and its gradient zero. These ops see to both, unless they sum over it.
_KEEP_PADDING = """
    add assign cast detach flatten matmul multiply reshape scale slice squeeze subtract tanh transpose unsqueeze
""".split()
_SKIP_PADDING = ("embedding", "cross_entropy_with_softmax")  # what they emit for a split vocabulary reads none
Layout: TypeAlias = Shard | Unsplit
Labels: TypeAlias = Sequence[Hashable]


class Dim(NamedTuple):
    """An axis of one tensor. Its index i lies at `start + i * unit` along the factor."""

    axis: int
    length: int
    unit: int = 1
    start: int = 0


class Factor(NamedTuple):
    """`dims` follows `ports(op)`. Places along the factor that are `period` apart go to the same rank.

    An operand without the factor is read whole by every rank. A result without it is a sum over the ranks.
    `emit(rewriter, local op, whole op)` builds one rank's ops and returns their results, where the op as it
    stands would be wrong.
    """

    dims: tuple[Dim | None, ...]
    period: int
    emit: Callable[..., Sequence[Value]] | None = None


class OpSharding(NamedTuple):
    """One way to run an op on all ranks: a layout for each of `ports(op)`."""

    factor: Factor | None
    layouts: tuple[Layout, ...]


def operands(op: Op) -> list[Any]:
    return list(flatten(op.args))


def ports(op: Op) -> list[Any]:
    """The operands, constant and absent ones too, and then the results."""
    return [*flatten(op.args), *op.results]


def cuts(split: Shard) -> list[int]:
    """Where the sections start."""
    return [0, *accumulate(split.sections[:-1])]


def cut_at(axis: int, length: int, places: set[int]) -> Shard:
    sections = tuple(stop - start for start, stop in pairwise(sorted({0, *places, length})))
    return Shard(axis, sections if len(sections) > 1 else ())


def local_type(value: Value, layout: Layout, parts: int) -> Value:
    """A new value for what one rank holds of `value`."""
    sharding = value.sharding
    if layout is PARTIAL:
        return value.like(sharding=replace(sharding, partial=(*sharding.partial, TENSOR)))
    if layout is SHARED:
        return value.like(sharding=replace(sharding, partial_grad=(*sharding.partial_grad, TENSOR)))
    if not isinstance(layout, Shard):
        return value.like()
    shape = tuple(-(-size // parts) if dim == layout.dim else size for dim, size in enumerate(value.shape))
    return value.like(shape=shape, sharding=sharding.with_shard(layout))


def solve(op: Op, factor: Factor, known: Mapping[int, Shard], parts: int) -> OpSharding | None:
    """The way with the fewest sections that has those of the `known` ports, if the sizes divide or pad."""
    count = len(operands(op))
    return _solve(factor, tuple(known.items()), count, parts) or _padded(op, factor, count, parts)


def can_pad(length: int, parts: int) -> bool:
    """Whether the last of equal parts has more than padding."""
    return (parts - 1) * -(-length // parts) < length


def _padded(op: Op, factor: Factor, operand_count: int, parts: int) -> OpSharding | None:
    keeps = op.kind in _KEEP_PADDING and factor.dims[operand_count] is not None
    skips = op.kind in _SKIP_PADDING and factor.emit is not None
    if not (keeps or skips) or not factor.period % parts or not can_pad(factor.period, parts):
        return None
    if any(dim != Dim(dim.axis, factor.period) for dim in factor.dims if dim):
        return None
    unsplit = (SHARED if port < operand_count else PARTIAL for port in range(len(factor.dims)))
    return OpSharding(factor, tuple(Shard(dim.axis) if dim else layout for dim, layout in zip(factor.dims, unsplit)))


@lru_cache(maxsize=4096)
def _solve(factor: Factor, known: tuple[tuple[int, Shard], ...], operand_count: int, parts: int) -> OpSharding | None:
    places = {0}
    for port, dim in enumerate(factor.dims):
        if dim is not None:
            own = [cut for index, split in known if index == port for cut in cuts(split)]
            places.update((dim.start + cut * dim.unit) % factor.period for cut in (0, *own, dim.length))
    layouts: list[Layout] = []
    for port, dim in enumerate(factor.dims):
        if dim is None:
            layouts.append(SHARED if port < operand_count else PARTIAL)
            continue
        extent = dim.length * dim.unit
        own = [cut for place in places for cut in range(place - dim.start, extent, factor.period) if cut > 0]
        if any(cut % (dim.unit * parts) for cut in (*own, extent)):
            return None
        layouts.append(cut_at(dim.axis, dim.length, {cut // dim.unit for cut in own}))
    return OpSharding(factor, tuple(layouts))


def labelled(op: Op, inputs: Sequence[Labels], results: Sequence[Labels], summed: Labels = ()) -> list[Factor]:
    """Factors from a label for each axis, as in einsum. An axis of length 1 broadcasts.

    A label that the first result lacks is a factor only if it is `summed`, and None never is one. Operands and
    results beyond those given have no factor.
    """
    tensors = ports(op)
    labels = [*inputs, *[()] * (len(operands(op)) - len(inputs)), *results, *[()] * len(op.results)]
    found: dict[Hashable, dict[int, Dim]] = {label: {} for label in (*results[0], *summed) if label is not None}
    for port, (tensor, own) in enumerate(zip(tensors, labels)):
        for axis, (label, length) in enumerate(zip(own, tensor.shape if tensor is not None else ())):
            if label in found and length > 1:
                found[label][port] = Dim(axis, length)
    return [
        Factor(tuple(map(dims.get, range(len(tensors)))), next(iter(dims.values())).length)
        for dims in found.values()
        if len({dim.length for dim in dims.values()}) == 1 and all(type(tensors[port]) is Value for port in dims)
    ]
