"""The tensors within lists, tuples and dicts. These run while a model is traced, as the plain Python they are."""

from collections.abc import Mapping
from typing import Any

import paddle

from autostrategy.errors import ModelError


@paddle.jit.not_to_static
def leaves(nest: Any) -> list[Any]:
    """In the order in which they were written; Paddle's own flatten sorts a dict's keys."""
    if isinstance(nest, Mapping):
        return leaves(list(nest.values()))
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


@paddle.jit.not_to_static
def loss_arguments(result: Any) -> list[Any]:
    """What the loss gets before the labels: a model's dict as it is, or else its tensors one by one."""
    return [result] if isinstance(result, Mapping) else leaves(result)


@paddle.jit.not_to_static
def loss_in(result: Any) -> Any:
    """What is minimised: a dict's "loss", or else the first tensor."""
    if isinstance(result, Mapping) and len(result) > 1:
        if "loss" not in result:
            raise ModelError(f'the loss is a dict of {", ".join(map(str, result))}; name the one to minimise "loss"')
        return result["loss"]
    return leaves(result)[0]
