"""The collectives that a model's own code calls, as a detector's loss does to average its count of positives.

Where the code sees the whole batch, every rank is a replica of this one. A sum over the ranks that is then divided by
their number is as on one device, and one that is not is as under DataParallel.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
import paddle.distributed as dist

from autostrategy.backend import tensors
from autostrategy.backend.capture.patching import intercepted
from autostrategy.backend.tensors import Tensor

Gather = Callable[[Tensor], list[Tensor]]  # gives every rank's tensor

_FUNCTIONS = [
    inspect.unwrap(getattr(module, name))
    for module in (dist, dist.stream)
    for name in ("all_reduce", "all_gather", "broadcast")
]
_REDUCTIONS = {
    dist.ReduceOp.SUM: paddle.sum,
    dist.ReduceOp.AVG: paddle.mean,
    dist.ReduceOp.MAX: paddle.max,
    dist.ReduceOp.MIN: paddle.min,
    dist.ReduceOp.PROD: paddle.prod,
}
_DONE = SimpleNamespace(wait=lambda: True, is_completed=lambda: True)


def overwrite(target: Tensor, new: Tensor) -> None:
    """As a collective does, unseen by autograd."""
    tensors.assign(tensors.alias(target), new)


@contextmanager
def as_replicas(
    notice: Callable[[str], None] = lambda name: None,
    write: Callable[[Any, Any], None] = overwrite,
    gather: Gather | None = None,
) -> Iterator[None]:
    """`notice` is told the name of each call among several ranks. With `gather`, the ranks are the real ones."""
    with ExitStack() as stack:
        for function in _FUNCTIONS:
            stack.enter_context(intercepted(function, partial(_call, notice, write, gather)))
        yield


def _call(notice: Any, write: Any, gather: Gather | None, function: Any, args: Any, kwargs: Any) -> Any:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    name, tensor, group = function.__name__, given["tensor"], given.get("group")
    ranks = list(group.ranks) if group is not None else list(range(dist.get_world_size()))
    if len(ranks) > 1:
        notice(name)
    everyones = gather(tensor.detach()) if gather and len(ranks) > 1 else None
    parts = [everyones[rank] if everyones else tensor.detach() for rank in ranks]
    if name == "all_gather":
        target = next(iter(given.values()))
        if isinstance(target, list):
            target[:] = [part.clone() for part in parts]
        else:
            write(target, paddle.concat(parts).reshape(target.shape))
    elif name == "broadcast":
        write(tensor, everyones[given["src"]]) if everyones else None
    elif len(ranks) > 1:
        write(tensor, _REDUCTIONS[given.get("op", dist.ReduceOp.SUM)](paddle.stack(parts), 0).astype(tensor.dtype))
    return _DONE
