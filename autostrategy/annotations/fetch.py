"""Asking for a tensor from inside a model."""

from typing import Any

import paddle

from autostrategy.backend.capture import fetches
from autostrategy.errors import ModelError


def fetch(tensor: Any, name: str | None = None, logging: bool = False) -> None:
    """Have `tensor`, for the whole batch, in the logs under "fetches". With `logging`, show it as well."""
    if not isinstance(tensor, paddle.Tensor | paddle.pir.Value):
        raise ModelError(f"auto.fetch was given a {type(tensor).__name__}; pass a tensor, inside forward or the loss")
    fetches.request(fetches.Fetch(tensor, name or "", logging))
