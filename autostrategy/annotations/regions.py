"""Marking parts of a model for recompute and for mixed precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from autostrategy.backend.capture import marks
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import EXCLUDED, GUARDED, RECOMPUTE

_calls = count()


def _region(key: str) -> AbstractContextManager[None]:
    return marks.marking(key, str(next(_calls)))


def recompute(op: Callable[..., Any]) -> Callable[..., Any]:
    """A layer or function, each call of which is one segment where the strategy enables recompute."""
    return _marked(op, RECOMPUTE)


def exclude_ops_in_recompute(run_function: Callable[..., Any]) -> Callable[..., Any]:
    """A layer or function whose results are kept for backward, even inside a segment."""
    return _marked(run_function, EXCLUDED)


def amp_guard() -> AbstractContextManager[None]:
    """With `amp.use_fp16_guard` or `use_bf16_guard`, only the ops built within may run in low precision."""
    return _region(GUARDED)


def _marked(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    if not callable(function):
        raise ModelError(
            f"auto.{key} was given a {type(function).__name__}; pass a layer or a function and call the "
            f"result, as in auto.{key}(block)(x)"
        )

    def call(*args: Any, **kwargs: Any) -> Any:
        with _region(key):
            return function(*args, **kwargs)

    return call
