"""The tensors that a model asks to see in the logs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle

from autostrategy.backend.capture import marks


class Fetch(NamedTuple):
    tensor: Any
    name: str
    is_logged: bool


_collecting: list[list[Fetch]] = []


def request(fetch: Fetch) -> None:
    """Mark a symbolic tensor. An eager one leaves its region as one more result, and is marked then."""
    if not paddle.in_dynamic_mode():
        copy = marks.marked_copy(fetch.tensor, "fetch", fetch.name)
        if fetch.is_logged:
            marks.mark(copy.get_defining_op(), "logged", "")
    elif _collecting:
        _collecting[-1].append(fetch._replace(tensor=fetch.tensor.detach().clone()))


@contextmanager
def collected() -> Iterator[list[Fetch]]:
    _collecting.append([])
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()
