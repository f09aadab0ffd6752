"""Marking parts of a model for recompute and for mixed precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from autostrategy.backend.capture import marks
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import EXCLUDED, GUARDED, RECOMPUTE

_calls = count()


class _Region:
    """A class, because tracing rewrites the functions that a model calls, and breaks those that yield."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __enter__(self) -> None:
        self._marking = marks.marking(self._key, str(next(_calls)))
        self._marking.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._marking.__exit__(*error)


def recompute(op: Callable[..., Any]) -> Callable[..., Any]:
    """A layer or function, each call of which is one segment where the strategy enables recompute."""
    return _marked(op, RECOMPUTE)


def exclude_ops_in_recompute(run_function: Callable[..., Any]) -> Callable[..., Any]:
    """A layer or function whose results are kept for backward, even inside a segment."""
    return _marked(run_function, EXCLUDED)


def amp_guard() -> AbstractContextManager[None]:
    """With `amp.use_fp16_guard` or `use_bf16_guard`, only the ops built within may run in low precision."""
    return _Region(GUARDED)


def _marked(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    if not callable(function):
        raise ModelError(
            f"auto.{key} was given a {type(function).__name__}; pass a layer or a function and call the "
            f"result, as in auto.{key}(block)(x)"
        )

    # No functools.wraps: tracing follows __wrapped__, and would skip the marking.
    def call(*args: Any, **kwargs: Any) -> Any:
        with _Region(key):
            return marks.traceable(function)(*args, **kwargs)

    return call
