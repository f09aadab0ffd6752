"""Saying which layers or weights are experts, and which of them each token goes to."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from autostrategy.backend.capture.experts import annotated
from autostrategy.errors import ModelError


def experts(experts: Sequence[Any] | Callable[..., Any], x: Any, indices: Any, *stacks: Any) -> Any:
    """Each token of `x` [..., features] through the experts that `indices` [..., k] name. Gives [..., k, features].

    `experts` is a list of like layers. Or it is a function, which gets a matrix of rows and one expert's part of each
    of the `stacks`: parameters whose first axis counts the experts. An index that names no expert gives zeros.
    """
    size = _counted(experts, stacks)
    leads = zip(x.shape[:-1], indices.shape[:-1])
    differ = len(indices.shape) != len(x.shape) or any(a != b for a, b in leads if type(a) is type(b) is int)
    if differ or indices.dtype not in (paddle.int32, paddle.int64):
        raise ModelError(
            f"auto.experts: for tokens of shape {list(x.shape)}, the indices have shape {list(indices.shape)} and type "
            f"{indices.dtype}; pass integers with an axis for the choices in place of the features, as topk gives them"
        )
    width, choices = x.shape[-1], indices.shape[-1]
    rows, chosen = x.unsqueeze(-2).expand([*x.shape[:-1], choices, width]).reshape([-1, width]), indices.reshape([-1])
    if stacks and annotated.is_spreading():
        results = annotated.traced(experts, rows, chosen.unsqueeze(-1), stacks)  # type: ignore[arg-type]
        return results.reshape([*indices.shape, results.shape[-1]])
    # The gradient of a slice would be as large as its whole stack.
    parts, total = list(zip(*(stack.unbind(0) for stack in stacks))), None
    for number in range(size):
        places = paddle.nonzero(chosen == number).flatten()
        own = paddle.gather(rows, places)
        own = experts(own, *parts[number]) if stacks else experts[number](own)  # type: ignore[operator,index]
        if total is None:  # the number of rows may be open
            total = paddle.zeros_like(rows[:, :1], own.dtype).tile([1, own.shape[-1]])
        total = paddle.index_add(total, places, 0, own)
    assert total is not None
    return total.reshape([*indices.shape, total.shape[-1]])


def _counted(experts: Any, stacks: Sequence[Any]) -> int:
    if stacks and callable(experts):
        sizes = {stack.shape[0] if getattr(stack, "shape", None) else None for stack in stacks}
        if len(sizes) == 1 and (size := sizes.pop()):
            return int(size)
    elif not stacks and hasattr(experts, "__len__") and len(experts):
        return len(experts)
    raise ModelError(
        "auto.experts takes a list of layers, or a function and after the indices its stacked weights, which must all "
        "have the number of experts as their first dimension"
    )
