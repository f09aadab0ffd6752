"""What an optimizer asks for low-precision weights."""

from typing import Any


def asks_for_masters(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_multi_precision", False))
