"""Running the ops of `graph.primitives.optimizer`. Each is one stage of an `Update`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op, Primitive
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.optim import averages
from autostrategy.runtime.optim.arithmetic import Arithmetic

_PADDLES = Arithmetic()


def _record_rows(ctx: ExecutionContext, op: Op, ids: Tensor) -> None:
    if ctx.micro_batch.real:
        ctx.training.sparse.record(op.attrs["table"], ids)


def _gather_rows(ctx: ExecutionContext, op: Op) -> None:
    ctx.training.sparse.gather(op.attrs["tables"])


def _hooks(ctx: ExecutionContext, op: Op) -> None:
    ctx.training.run_hooks(op.attrs["weight"])


def _norms(ctx: ExecutionContext, op: Op, arithmetic: Arithmetic = _PADDLES) -> None:
    ctx.training.measure(arithmetic)


def _trust(ctx: ExecutionContext, op: Op, arithmetic: Arithmetic = _PADDLES) -> None:
    ctx.training.lamb_trust(arithmetic)


def _update(ctx: ExecutionContext, op: Op, arithmetic: Arithmetic = _PADDLES) -> None:
    ctx.training.apply(ctx.bucket_state(op), arithmetic)


def _step(ctx: ExecutionContext, op: Op) -> None:
    ctx.training.apply_opaque()


def _average(ctx: ExecutionContext, op: Op) -> None:
    averages.update(ctx.state)


INTRINSICS: dict[Intrinsic, Callable[..., None]] = {
    Intrinsic.RECORD_ROWS: _record_rows,
    Intrinsic.GATHER_ROWS: _gather_rows,
    Intrinsic.GRADIENT_HOOKS: _hooks,
    Intrinsic.GRADIENT_NORMS: _norms,
    Intrinsic.LAMB_TRUST: _trust,
    Intrinsic.UPDATE: _update,
    Intrinsic.OPTIMIZER_STEP: _step,
    Intrinsic.AVERAGE_WEIGHTS: _average,
}


def with_arithmetic(primitive: Primitive, arithmetic: Arithmetic, variant: str) -> Primitive:
    """The norms, Lamb's trust ratios or the update, computed by other kernels."""
    assert isinstance(primitive.run, Intrinsic)
    return replace(primitive, run=partial(INTRINSICS[primitive.run], arithmetic=arithmetic), variant=variant)
