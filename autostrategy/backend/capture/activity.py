"""Which of a model's functions run, and which names they mention."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from autostrategy.backend.capture.breaks import is_paddles_model, is_users, site_of
from autostrategy.backend.capture.python_state import TABLES, Change

_BY_COMPUTED_NAME = frozenset(("getattr", "vars", "__dict__"))


@lru_cache(maxsize=8192)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes, globals and free variables that it may read or write."""
    texts, arguments = list(code.co_consts), code.co_varnames[: code.co_argcount]
    if is_users(code.co_filename):  # in Paddle's code, tuples only name the keywords of calls
        texts += [*arguments, *(text for item in code.co_consts if isinstance(item, tuple) for text in item)]
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in names_in(item))
    words = (text for text in texts if isinstance(text, str) and text.isidentifier())
    return frozenset((*code.co_names, *code.co_freevars, *words, *inner))


def _has(owner: Any, name: str) -> bool:
    own = getattr(owner, "__dict__", {})
    return name in own or any(name in own.get(table, ()) for table in TABLES) or hasattr(type(owner), name)


class Activity:
    """The code that ran in a graph, or in one eager region, with the objects whose method it was."""

    def __init__(self) -> None:
        self.selves: dict[CodeType, dict[int, Any]] = {}
        self._by_name: dict[str, list[CodeType]] = {}
        self._computing: dict[int, list[CodeType]] = {}

    def add(self, frame: FrameType) -> bool:
        """Returns whether its code is new."""
        code = frame.f_code
        if is_new := code not in self.selves:
            self.selves[code] = {}
            for name in names_in(code):
                self._by_name.setdefault(name, []).append(code)
        if code.co_argcount and code.co_varnames[0] == "self":
            owner = frame.f_locals.get("self")
            if id(owner) not in self.selves[code] and not _BY_COMPUTED_NAME.isdisjoint(code.co_names):
                self._computing.setdefault(id(owner), []).append(code)
            self.selves[code][id(owner)] = owner
        return is_new

    def mentioning(self, change: Change) -> list[CodeType]:
        """The code that may read or write what has changed."""
        owner, name = change.place.owner, change.name
        named = self._by_name.get(name, [])
        if owner is None:
            return named
        # A method that names an attribute of its own object is taken not to mean another's.
        selves = self.selves
        meant = [
            c for c in named if id(owner) in selves[c] or not all(_has(o, name) for o in selves[c].values() or [0])
        ]
        return meant or [c for c in self._computing.get(id(owner), ()) if c.co_name != "__getattribute__"]

    def sites_mentioning(self, change: Change) -> tuple[str, ...]:
        return tuple(map(site_of, self.mentioning(change)))


@contextmanager
def watching(on_call: Callable[[FrameType], Any]) -> Iterator[None]:
    """`on_call` is told of each call of the model's code. What it returns is told of that call's lines."""
    outer = sys.gettrace()  # a debugger's, or a coverage tool's

    def trace(frame: FrameType, event: Any, arg: Any) -> Any:
        file = frame.f_code.co_filename
        own = on_call(frame) if is_users(file) or is_paddles_model(file) else None
        if outer is None:
            return own
        theirs = outer(frame, event, arg)
        sys.settrace(trace)  # a coverage tool puts itself back
        return own or theirs

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(outer)
