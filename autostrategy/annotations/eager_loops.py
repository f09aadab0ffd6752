"""Annotated tensors are whole, so an eager loop over them would train a lone copy on each rank. It is stopped."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary

import paddle

from autostrategy.errors import ModelError

_EAGER_LOOP = """backward() was called in an eager loop over annotated tensors, which only a compiled model divides \
over the ranks; write `dist_model = dist.to_static(model, loader, loss_fn, optimizer)` before the loop, and \
`loss = dist_model(inputs, labels)` in place of its forward, backward(), step() and clear_grad()"""

_parameters: WeakValueDictionary[int, Any] = WeakValueDictionary()
_has_data = False  # an input or an activation was annotated eagerly, and no engine has run a batch since


def is_engine_running() -> bool:
    """Eager regions and the reference of `verify` run the user's model eagerly too."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith(("autostrategy.backend.", "autostrategy.runtime.")) for name in names)


def watch_parameters(parameters: Iterable[Any]) -> None:
    if paddle.in_dynamic_mode() and not is_engine_running():
        _watch_backward()
        for parameter in (each for each in parameters if id(each) not in _parameters):
            parameter.clear_gradient(False)  # so that a gradient shows a later backward pass
            _parameters[id(parameter)] = parameter


def watch_data() -> None:
    global _has_data
    if not is_engine_running():
        _watch_backward()
        _has_data = True


def forget_data() -> None:
    global _has_data
    _has_data = False


@cache
def _watch_backward() -> None:
    """A gradient hook would do for weights, but Paddle turns a hook's error into one of its own."""
    backward = paddle.Tensor.backward

    @wraps(backward)
    def watched(tensor: Any, *args: Any, **kwargs: Any) -> None:
        if is_engine_running():
            return backward(tensor, *args, **kwargs)
        waiting = [parameter for parameter in _parameters.values() if parameter.grad is None]
        backward(tensor, *args, **kwargs)
        reached = [parameter for parameter in waiting if parameter.grad is not None]
        if reached or _has_data:
            forget_data()
            for parameter in reached:
                parameter.clear_gradient(False)
            raise ModelError(_EAGER_LOOP)

    paddle.Tensor.backward = watched
