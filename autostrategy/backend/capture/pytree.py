"""The tensors within lists, tuples and dicts."""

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


def loss_arguments(result: Any) -> list[Any]:
    """What the loss gets before the labels: a model's dict as it is, or else its tensors one by one."""
    return [result] if isinstance(result, Mapping) else leaves(result)


def loss_in(result: Any) -> Any:
    """What is minimised: a dict's "loss", or else the first tensor."""
    if isinstance(result, Mapping) and len(result) > 1:
        if "loss" not in result:
            raise ModelError(f'the loss is a dict of {", ".join(map(str, result))}; name the one to minimise "loss"')
        return result["loss"]
    return leaves(result)[0]


def own_loss(result: Any, is_trained: bool) -> list[Any]:
    """The loss that a model in eval mode has computed, or nothing, since many return only predictions there."""
    is_named = isinstance(result, Mapping) and "loss" in result
    if isinstance(result, Mapping) and len(result) > 1 and not is_named:
        return []
    found = leaves(result["loss"] if is_named else result)[:1]
    # One number for each sample has the shape [1] too, in a batch of one.
    shapes = ([], [1]) if is_named or is_trained else ([],)
    return [
        each
        for each in found
        if isinstance(each, paddle.pir.Value | paddle.Tensor) and each.shape in shapes and each.is_floating_point()
    ]
