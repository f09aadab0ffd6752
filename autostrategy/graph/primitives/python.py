"""The ops through which the model's own Python takes part in a run."""

from collections.abc import Sequence
from typing import Any

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Graph, Op, Primitive, Value


def token(dtype: str) -> Value:
    """Stands for Python objects. Having no fixed shape, it ties the ops that share it to one stage."""
    return Value((-1,), dtype, on_host=True)


def _region_vjp(rewriter: Any, op: Op, grads: Sequence[Value | None], wanted: Sequence[bool]) -> list[Any]:
    found = [value.like() if want else None for value, want in zip(op.inputs, wanted)]
    rewriter.emit(
        EAGER_REGION_GRAD,
        [op.outs[1], tuple(grad for grad in grads if grad is not None)],
        [tuple(grad for grad in found if grad is not None)],
        _part=op.attrs["_part"],
        _given=[index for index, grad in enumerate(grads) if grad is not None],
        _wanted=[index for index, grad in enumerate(found) if grad is not None],
    )
    return found


def _flops(op: Op) -> float:
    return float(op.attrs["_part"].flops)


# guard(tensor): the update is made again, under another plan, unless the tensor's value is `expects`.
GUARD = Primitive("guard", Intrinsic.GUARD, effect=True)
# results, tape, order = eager_region(inputs, tape, order): runs a call of the user's under Paddle's autograd.
# A call that calls compiled layers has an op for each part between them, and `tape` leads from one part to the next.
# `order` leads through all regions that share Python state.
EAGER_REGION = Primitive("eager_region", Intrinsic.EAGER_REGION, _region_vjp, effect=True, flops=_flops)
EAGER_REGION_GRAD = Primitive("eager_region_grad", Intrinsic.EAGER_REGION_GRAD, flops=lambda op: 2 * _flops(op))
# unused(weight): the model no longer reads a weight that has had a gradient, so its gradient is zero.
UNUSED = Primitive("unused", lambda ctx, op, weight: (), effect=True)
# Marks a weight that gets a gradient only if an eager region gives it one, or tokens come to its expert.
CONDITIONAL = "conditional"


def region_of(op: Op) -> Any:
    """The call of which an op runs or differentiates a part, if it does."""
    return op.attrs["_part"].region if op.impl is EAGER_REGION or op.impl is EAGER_REGION_GRAD else None


def described(op: Op) -> dict[str, str]:
    """What a reader needs to know of a guard or of a region's part. Nothing for other ops."""
    if op.impl is GUARD:
        return {"line": op.source}
    if (region := region_of(op)) is None:
        return {}
    callee = op.attrs["_part"].callee
    return {
        "line": region.cause.line,
        "cause": region.cause.text if op.impl is EAGER_REGION else "",
        "stops_at": "" if callee is None else region.model.layers[id(callee)][0],
    }


def regions_of(graph: Graph) -> dict[Any, list[Op]]:
    """Each call that runs eagerly, with its forward ops."""
    found: dict[Any, list[Op]] = {}
    for op in graph.ops:
        if op.impl is EAGER_REGION:
            found.setdefault(op.attrs["_part"].region, []).append(op)
    return found


def lines_with_products(graph: Graph) -> list[str]:
    """Those of the regions that run linear, convolution or recurrent layers, which no pass can rewrite."""
    heavy = (region for region in regions_of(graph) if any(part.flops for part in region.parts))
    return list(dict.fromkeys(region.cause.line or "the model" for region in heavy))


def may_miss(graph: Graph) -> bool:
    """Whether a run can show that the graph does not fit the batch, or that a weight got no gradient."""
    is_watched = any(CONDITIONAL in variable.marks for variable in graph.variables.values())
    return is_watched or any(op.impl is GUARD or op.impl is EAGER_REGION for op in graph.ops)
