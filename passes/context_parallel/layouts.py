"""Where a tensor has the positions or the heads that are dealt to the ranks, and how an op hands them on."""

from collections.abc import Callable
from typing import NamedTuple

from autostrategy.compiler.parts import RESIZERS
from autostrategy.graph import Op, Value
from autostrategy.graph.ops import Factor, FactorKind, factors_of, operands, ports
from autostrategy.graph.ops.factors import labelled
from autostrategy.graph.ops.rules import axes_of
from autostrategy.graph.primitives.context import Places


class Dealt(NamedTuple):
    """Along `axis`, each position is a run of `inner` elements. They may all repeat, as in flattened samples."""

    axis: int
    places: Places
    inner: int = 1
    is_heads: bool = False

    def slots(self, ranks: int) -> int:
        return -(-self.places.total // ranks)


def along(value: Value, axis: int) -> Dealt:
    return Dealt(axis, Places(value.shape[axis], value.shape[axis]))


def local_type(value: Value, layout: Dealt | None, ranks: int) -> Value:
    if layout is None:
        return value.like()
    shape = list(value.shape)
    shape[layout.axis] = shape[layout.axis] // layout.places.length * layout.slots(ranks)
    return value.like(shape=tuple(shape))


class Way(NamedTuple):
    """To run an op on each rank's part: a layout for each of `ports(op)`, or None for a whole tensor."""

    factor: Factor
    layouts: tuple[Dealt | None, ...]

    @property
    def is_summed(self) -> bool:
        return self.factor.kind is FactorKind.SUMMED


def way_through(op: Op, port: int, layout: Dealt) -> Way | None:
    """The one in which that port has this layout."""
    for factor in factors(op):
        if (dim := factor.dims[port]) is None or dim.axis != layout.axis:
            continue
        block = layout.inner * dim.unit
        span, dims = block * layout.places.length, [each for each in factor.dims if each]
        if not factor.period % span and not any(
            block % d.unit or d.start % span or d.length * d.unit % span for d in dims
        ):
            return Way(factor, tuple(d and layout._replace(axis=d.axis, inner=block // d.unit) for d in factor.dims))
    return None


def factors(op: Op) -> list[Factor]:
    kind = op.kind.removesuffix("_")
    if not op.results or not all(value.is_static for value in (*op.inputs, op.result)):
        return []
    found = _MORE[kind](op) if kind in _MORE and not op.primitive else factors_of(op)
    found = [each for each in found if each.kind is not FactorKind.WHOLE and (kind in RESIZERS or not each.rewrites)]
    if kind in RESIZERS and not op.result.numel:
        return []
    return [
        each for each in found if all(type(t) is Value and dim.length for t, dim in zip(ports(op), each.dims) if dim)
    ]


def _beside_axis(op: Op) -> list[Factor]:
    (axis,), rank = axes_of(op, "axis"), len(op.result.shape)
    labels = [None if each == axis else each for each in range(rank)]
    return labelled(op, [labels] * len(operands(op)), [labels])


def _rotary(op: Op) -> list[Factor]:
    """Where the op is told the angles, or the positions, and does not count them itself."""
    sin, _, positions = op.args[3:6]
    if sin is None or op.attrs["time_major"]:
        return []
    table = "" if positions else "bs" if len(sin.shape) == 4 else "s"
    turned = ["bs" * (tensor is not None) for tensor in op.args[:3]]
    return labelled(op, [*turned, table, table, "bs"], ["bs"] * len(op.results))


# Ops that no other pass divides, but that lie between a model's tokens and its loss.
_MORE: dict[str, Callable[[Op], list[Factor]]] = {
    "take_along_axis": _beside_axis,
    "put_along_axis": _beside_axis,
    "index_sample": lambda op: labelled(op, ["n", "n"], ["n"]),
    "nll_loss": lambda op: labelled(op, ["n", "n"], ["n"]) * (op.attrs["reduction"] == "none"),
    "one_hot": lambda op: labelled(op, [range(len(op.args[0].shape))], [range(len(op.args[0].shape))]),
    "fused_rotary_position_embedding": _rotary,
}
