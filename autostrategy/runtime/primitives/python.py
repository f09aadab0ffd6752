"""Running the ops of `graph.primitives.python`."""

from collections.abc import Callable, Sequence
from typing import Any

from autostrategy.backend import tensors
from autostrategy.backend.capture.ladder import Miss
from autostrategy.backend.capture.regions.running import MissError, Tape
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.runtime.context import ExecutionContext


def _guard(ctx: ExecutionContext, op: Op, tensor: Tensor) -> tuple[()]:
    guard = op.attrs["_guard"]
    if (value := bool(tensors.to_numpy(tensor).item())) != guard.value:
        raise MissError(Miss("branch", guard.stack.line, guard.stack.sites, guard.key, value))
    return ()


def _region(ctx: ExecutionContext, op: Op, inputs: Sequence[Tensor], tape: Tape | None, order: Any) -> list[Any]:
    part, trial, is_ordered = op.attrs["_part"], ctx.trial, op.outs[2] is not None
    assert trial is not None
    if is_ordered and op.args[2] is None and ctx.micro > 0:
        trial.rewind_python()
    if tape is None:
        trial.tapes.append(tape := Tape(part.region))
    results = tape.forward(part, inputs, ctx.seed_of(part))
    if part.callee is None:
        trial.tapes.remove(tape)
    return [*results, tape, *[None] * is_ordered]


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
