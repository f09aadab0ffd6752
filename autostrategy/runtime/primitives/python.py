"""Running the ops of `graph.primitives.python`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from autostrategy.backend import tensors
from autostrategy.backend.capture.ladder import Miss
from autostrategy.backend.capture.regions.collectives import as_replicas
from autostrategy.backend.capture.regions.running import MissError, Tape
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.mesh import DATA
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.trial import blank

_WHAT = "a collective that the model calls"


def _guard(ctx: ExecutionContext, op: Op, tensor: Tensor) -> tuple[()]:
    guard = op.attrs["_guard"]
    if (value := type(guard.value)(tensors.to_numpy(tensor).item())) != guard.value:
        kind = "batch" if guard.is_of_batch else "branch"
        raise MissError(Miss(kind, guard.stack.line, guard.stack.sites, guard.key, value))
    return ()


def _region(ctx: ExecutionContext, op: Op, inputs: Sequence[Tensor], tape: Tape | None, order: Any) -> list[Any]:
    part, trial, is_ordered = op.attrs["_part"], ctx.trial, op.outs[2] is not None
    assert trial is not None
    with _communicating(ctx, op):
        if trial.is_lost:
            return list(map(blank, op.results))
        if is_ordered and op.args[2] is None:
            trial.rewind_python()
        if tape is None:
            trial.tapes.append(tape := Tape(part.region))
        results = tape.forward(part, inputs, ctx.seed_of(op))
    if ctx.micro_batch.real:
        trial.with_gradient.update(tape.called_weights(part))
    if part.callee is None:
        trial.tapes.remove(tape)
    return [*results, tape, *[None] * is_ordered]


@contextmanager
def _communicating(ctx: ExecutionContext, op: Op) -> Iterator[None]:
    """Before each collective of the user's, and after the last, the dp ranks tell each other whether they go on."""
    if not op.attrs.get("axis"):
        with as_replicas() if op.attrs["_part"].communicates else nullcontext():
            yield
        return
    ranks, axes, is_over, word = ctx.group(DATA), ctx.axes, False, "lost"

    def gather(tensor: Tensor) -> list[Tensor]:
        nonlocal is_over
        if is_over := is_over or set(ranks.exchange("more", _WHAT)) != {"more"}:
            raise RuntimeError("the other ranks do not make this call")
        arrays = ranks.gather_arrays([tensors.to_numpy(tensor)], _WHAT)
        found = [tensors.cast(tensors.from_numpy(array), tensors.dtype_name(tensor.dtype)) for (array,) in arrays]
        return [found[axes.mesh.index(rank, DATA)] for rank in range(axes.mesh.size)]

    try:
        with as_replicas(gather=gather):
            yield
        word = "done"
    finally:
        if not is_over:
            ranks.exchange(word, _WHAT)


def _region_gradient(ctx: ExecutionContext, op: Op, tape: Tape, grads: Sequence[Tensor]) -> list[Tensor]:
    part, wanted = op.attrs["_part"], op.attrs["_wanted"]
    found = tape.backward(part, dict(zip(op.attrs["_given"], grads)), wanted)
    if ctx.trial and ctx.micro_batch.real:
        given = (index for index, grad in zip(wanted, found) if grad is not None)
        ctx.trial.with_gradient.update(part.inputs[index].key for index in given)
    return [tape.zeros_like(part, index) if grad is None else grad for index, grad in zip(wanted, found)]


INTRINSICS: dict[Intrinsic, Callable[..., Any]] = {
    Intrinsic.GUARD: _guard,
    Intrinsic.EAGER_REGION: _region,
    Intrinsic.EAGER_REGION_GRAD: _region_gradient,
}
