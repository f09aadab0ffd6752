"""Replacing attributes and functions for a while."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any

_ABSENT = object()
_HOOK = "the hook"

Replacement = tuple[Any, str, Any]  # a class or a module, a name, and what it is to hold


@contextmanager
def replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    originals = []
    try:
        for owner, name, replacement in replacements:
            originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original in reversed(originals):
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


@cache
def _trampoline(cells: int) -> CodeType:
    """A function's code can be replaced only by code with as many free variables."""
    names = "".join(f"cell{index}, " for index in range(cells))
    body = f"lambda *args, **kwargs: {_HOOK!r}.call(args, kwargs) if args is not None else ({names})"
    return eval(compile(f"lambda {names}: {body}", __file__, "eval"))(*[None] * cells).__code__


class _Hook:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


@contextmanager
def intercepted(function: FunctionType, hook: Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """Calls of `function` go to `hook(original, args, kwargs)`, under whatever name the caller knows it."""
    code = function.__code__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    target, trampoline = _Hook(lambda args, kwargs: hook(original, args, kwargs)), _trampoline(len(code.co_freevars))
    function.__code__ = trampoline.replace(co_consts=tuple(target if c == _HOOK else c for c in trampoline.co_consts))
    try:
        yield
    finally:
        function.__code__ = code
