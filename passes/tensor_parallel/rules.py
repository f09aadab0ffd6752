"""The factors along which an op can run on one rank's parts, and the ops that it then becomes."""

from collections.abc import Callable, Sequence

from autostrategy.compiler.parts import RESHAPES, RESIZERS, with_numbers
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Op, Shard, Value
from autostrategy.graph.annotation import EXPERT_OP
from autostrategy.graph.mesh import TENSOR
from autostrategy.graph.ops import Factor, FactorKind, Trait, factors_of, has, row_of
from autostrategy.graph.ops.rules import slice_bounds

from .layouts import OpSharding, solve
from .vocabulary import cross_entropy, look_up


def _kept(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    return rewriter.keep(op).results


def _sections(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    return with_numbers(rewriter, op, [result.shape[op.args[0].sharding.over(TENSOR).dim] for result in op.results])


def _sliced(rewriter: Rewriter, op: Op, whole: Op) -> Sequence[Value]:
    bounds, old, new = slice_bounds(whole).items(), whole.args[0].shape, op.args[0].shape
    starts = [span.start * new[axis] // old[axis] for axis, span in bounds]
    return with_numbers(rewriter, op, starts, [span.stop * new[axis] // old[axis] for axis, span in bounds])


# For a factor that `rewrites`. Each is given the op on this rank's parts and the whole op, and returns the results.
_EMITTERS: dict[str, Callable[[Rewriter, Op, Op], Sequence[Value]]] = {
    "cross_entropy_with_softmax": cross_entropy,
    "embedding": look_up,
    "slice": _sliced,
    "split": _sections,
    "split_with_num": _kept,  # every section is divided alike, so they stay equal
}


def emit_local(rewriter: Rewriter, op: Op, whole: Op, factor: Factor | None) -> Sequence[Value]:
    kind = op.kind.removesuffix("_")
    if not factor or not (factor.rewrites or kind in RESHAPES):
        return _kept(rewriter, op, whole)
    return RESIZERS[kind](rewriter, op) if kind in RESIZERS else _EMITTERS[kind](rewriter, op, whole)


def has_rule(op: Op) -> bool:
    return row_of(op).factors is not None and not has(op, Trait.REPLICATED)


def divisible_factors(op: Op) -> list[Factor]:
    if not has_rule(op) or not (EXPERT_OP in op.marks or all(value.is_static for value in (*op.inputs, *op.results))):
        return []
    kind = op.kind.removesuffix("_")
    if not op.result.numel:  # such as the features that a rotary embedding leaves unturned, when it turns them all
        passed = (f for f in factors_of(op) if f.kind is FactorKind.PASSED and not f.rewrites)
        return [f for f in passed if kind not in RESHAPES and all(dim.length for dim in f.dims if dim)]
    has_emitter = kind in _EMITTERS or kind in RESIZERS
    return [f for f in factors_of(op) if f.kind is not FactorKind.WHOLE and (has_emitter or not f.rewrites)]


def shardings_through(op: Op, port: int, split: Shard, parts: int) -> list[OpSharding | None]:
    """For each factor along the port's split axis, its way, or None where the sections do not fit it.

    A way may cut the port at the ends of the op's other tensors, but not at every turn of a period, which would
    divide the features of a head when the heads do not divide.
    """
    shardings = []
    for factor in divisible_factors(op):
        dim = factor.dims[port]
        if dim is not None and dim.axis == split.dim:
            sharding = solve(op, factor, {port: split}, parts)
            repeats = dim.length * dim.unit > factor.period
            shardings.append(None if sharding and repeats and sharding.layouts[port] != split else sharding)
    return shardings
