"""The ops between a micro-batch's rows and values of the whole batch.

Every micro-batch has the same whole values, and computes a term of their gradients. So the gradient of a sum over the
batch is again one, and weights that whole values read need no reduction of their own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Feed, Graph, Op, Primitive, Value
from autostrategy.graph.mesh import DATA, Mesh

WHOLE = "whole_batch"  # marks a forward op that every micro-batch runs alike


class Rows(NamedTuple):
    """Where the samples lie in a tensor: along `axis`, in sections that each have so many indices for every sample.

    A selection, whose length depends on the data, has no sections.
    """

    axis: int
    widths: tuple[int, ...] = ()


def _sent(rounds: int) -> Any:
    def sent(op: Op, graph: Graph, mesh: Mesh) -> float:
        nbytes = max(value.nbytes for value in (*op.inputs, *op.results))
        return rounds * nbytes * (mesh[DATA] - 1) / mesh[DATA] * bool(op.attrs["axis"])

    return sent


def _summed(rewriter: Any, op: Op, grad: Value, primitive: Primitive) -> Value:
    attrs = {key: op.attrs[key] for key in ("axis", "once", "_number")}
    return rewriter.emit(primitive, [grad], [grad.like()], **attrs).result


def _sum_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [_summed(rewriter, op, grads[0], op.impl)]


def _gather_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    total = _summed(rewriter, op, grads[0], BATCH_SUM)
    attrs = {key: op.attrs[key] for key in ("_rows", "_number")}
    return [rewriter.emit(OWN_ROWS, [total], [op.args[0].like()], **attrs).result]


def _own_rows_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [rewriter.emit(SPREAD_ROWS, grads, [op.args[0].like()], **op.attrs).result]


def times(x: Any, factor: Any) -> Any:
    return x * factor.astype(x.dtype)


def _complete_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [rewriter.emit(BATCH_SUM, grads, [grads[0].like()], **op.attrs["_sum"]).result]


def _share_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    return [rewriter.call(times, grads[0], rewriter.feed(Feed("share")))]


def _provisional(scale: Any, guess: float, shape: list[int], dtype: str) -> Any:
    scale = (scale * guess).astype(dtype)
    return scale.reshape(shape) if shape else scale


def _deferred_vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    guess, like = op.attrs["_guess"], op.result
    rewriter.emit(SCALE_GRADIENTS, [_summed(rewriter, op, grads[0], BATCH_SUM)], _guess=guess)
    return [rewriter.call(_provisional, rewriter.feed(Feed("loss_scale")), guess, like.shape, like.dtype)]


# These are effects so that each runs exactly once, in one place. With `once`, a round of its own settles the result.
BATCH_SUM = Primitive("batch_sum", Intrinsic.BATCH_SUM, _sum_vjp, effect=True, sent=_sent(2))
BATCH_GATHER = Primitive("batch_gather", Intrinsic.BATCH_GATHER, _gather_vjp, effect=True, sent=_sent(1))
# All gradients pass through this one number. Backward starts from a guess at its gradient, which the update corrects.
DEFERRED_SUM = replace(BATCH_SUM, vjp=_deferred_vjp)
SCALE_GRADIENTS = Primitive("scale_gradients", Intrinsic.SCALE_GRADIENTS, effect=True)
# Over the micro-batches that the dp ranks run at the same time.
RANK_SUM = replace(BATCH_SUM, kind="rank_sum")

# Around an op whose backward pass is not linear: it gets the complete gradient, and gives a share of its own.
COMPLETE_GRADIENT = Primitive("complete_gradient", lambda ctx, op, x: x, _complete_vjp, view=True)
SHARE_GRADIENT = Primitive("share_gradient", lambda ctx, op, x: x, _share_vjp, view=True)

OWN_ROWS = Primitive("own_rows", Intrinsic.OWN_ROWS, _own_rows_vjp)
SPREAD_ROWS = Primitive("spread_rows", Intrinsic.SPREAD_ROWS)

# The halves of a sum or a gather that lie in different rounds.
POST = Primitive("post", Intrinsic.POST, effect=True)
READ = Primitive("read", Intrinsic.READ)


def joins_batch(op: Op) -> bool:
    """Whether the op needs something from every micro-batch."""
    return op.impl is BATCH_SUM or op.impl is BATCH_GATHER or op.impl is DEFERRED_SUM
