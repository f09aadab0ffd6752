"""The tensors within lists, tuples and dicts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import paddle

from autostrategy.errors import ModelError


def leaves(nest: Any) -> list[Any]:
    """In the order in which they were written; Paddle's own flatten sorts a dict's keys."""
    if isinstance(nest, Mapping):
        return leaves(list(nest.values()))
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


def _is_tensor(item: Any) -> bool:
    return isinstance(item, paddle.pir.Value | paddle.Tensor)


def _fields(result: Any) -> Any:
    """A dataclass as a dict."""
    is_record = dataclasses.is_dataclass(result) and not isinstance(result, Mapping | type)
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)} if is_record else result


def tensors_in(result: Any) -> list[Any]:
    return [leaf for leaf in leaves(_fields(result)) if _is_tensor(leaf)]


def terms_in(result: Any) -> dict[str, Any]:
    """What may be single numbers in a dict of losses, beside "loss". Only the whole batch tells that of a vector."""
    result = _fields(result)
    items = result.items() if isinstance(result, Mapping) and "loss" in result else ()
    found = {str(name): item for name, item in items if name != "loss"}
    # A term that has nothing to count is often a plain 0.
    found |= {name: paddle.full([], item, "float32") for name, item in found.items() if isinstance(item, int | float)}
    return {name: item for name, item in found.items() if _is_tensor(item) and item.ndim <= 1 and -1 not in item.shape}


def loss_arguments(result: Any) -> list[Any]:
    """What the loss gets before the labels: a model's dict as it is, or else its tensors one by one."""
    return [result] if isinstance(_fields(result), Mapping) else leaves(result)


def loss_in(result: Any) -> Any:
    """What is minimised: a dict's "loss", or else the first tensor."""
    result = _fields(result)
    if isinstance(result, Mapping) and len(result) > 1:
        if "loss" not in result:
            raise ModelError(f'the loss is a dict of {", ".join(map(str, result))}; name the one to minimise "loss"')
        result = result["loss"]
    if not (found := tensors_in(result)):
        raise ModelError(
            f"the loss is a {type(result).__name__} and holds no tensor; return one, and give a model that computes "
            "its own loss the labels that it needs"
        )
    return found[0]


def own_loss(result: Any, is_trained: bool) -> list[Any]:
    """The loss that a model in eval mode has computed, or nothing, since many return only predictions there."""
    result = _fields(result)
    is_named = isinstance(result, Mapping) and "loss" in result
    if isinstance(result, Mapping) and len(result) > 1 and not is_named:
        return []
    found = leaves(result["loss"] if is_named else result)[:1]
    # One number for each sample has the shape [1] too, in a batch of one.
    shapes = ([], [1]) if is_named or is_trained else ([],)
    return [each for each in found if _is_tensor(each) and each.shape in shapes and each.is_floating_point()]
