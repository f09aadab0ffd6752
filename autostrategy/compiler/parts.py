"""Emitting, for one rank's part of its tensors, an op that states their sizes. The op has its new types already."""

from collections.abc import Callable, Sequence

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Op, Value

RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze")


def with_numbers(rewriter: Rewriter, op: Op, *numbers: Sequence[int]) -> Sequence[Value]:
    """Emit `op` with these lists of integers after its first operand."""
    given = (Const(tuple(items), shape=(len(items),)) for items in numbers)
    return rewriter.keep(op, args=(op.args[0], *given, *op.args[1 + len(numbers) :])).results


def _reshaped(rewriter: Rewriter, op: Op) -> Sequence[Value]:
    snippet = op_builder.call(paddle.reshape, (op.args[0], op.result.shape), {})
    return rewriter.splice(snippet, op.args[:1], like=op.results)


def _expanded(rewriter: Rewriter, op: Op) -> Sequence[Value]:
    return with_numbers(rewriter, op, op.result.shape)


def _tiled(rewriter: Rewriter, op: Op) -> Sequence[Value]:
    old, new = op.args[0].shape, op.result.shape
    return with_numbers(rewriter, op, [size // own for size, own in zip(new, (1,) * (len(new) - len(old)) + old)])


def _repeated(rewriter: Rewriter, op: Op) -> Sequence[Value]:
    axis = op.attrs["axis"]
    snippet = op_builder.call(paddle.repeat_interleave, (op.args[0], op.result.shape[axis], axis), {})
    return rewriter.splice(snippet, op.args[:1], like=op.results)


# For a factor that `rewrites`, and for any factor of the reshapes.
RESIZERS: dict[str, Callable[[Rewriter, Op], Sequence[Value]]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    "expand": _expanded,
    "repeat_interleave": _repeated,
    "tile": _tiled,
}
