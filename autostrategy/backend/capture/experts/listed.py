"""The layers that may be experts: those of a numbered list that are all alike."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle


class ExpertList(NamedTuple):
    path: str
    holder: Any
    members: tuple[Any, ...]

    def index_of(self, layer: Any) -> int | None:
        return next((index for index, member in enumerate(self.members) if member is layer), None)


def members_of(holder: Any) -> tuple[Any, ...]:
    """Empty unless its numbered sublayers have one class and weights of the same shapes."""
    if isinstance(holder, paddle.nn.Sequential):
        return ()
    numbered = tuple(
        layer for name, layer in holder._sub_layers.items() if re.search(r"\d$", name) and layer is not None
    )
    kinds = {(type(layer), *(tuple(param.shape) for param in layer.parameters())) for layer in numbered}
    is_alike = len(kinds) == 1 and len(kinds.pop()) > 1 and len(set(map(id, numbered))) == len(numbered) > 1
    return numbered if is_alike else ()


def expert_lists(layers: Mapping[int, tuple[str, Any]]) -> dict[int, ExpertList]:
    """By the identities of their members."""
    lists = (ExpertList(path, holder, members_of(holder)) for path, holder in layers.values())
    return {id(member): each for each in lists for member in each.members}


def rows_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """What an expert is called with, if that is rows of features and nothing else."""
    rows = args[0] if len(args) == 1 and not kwargs else None
    return rows if isinstance(rows, paddle.Tensor) and rows.ndim and rows.is_floating_point() else None
