"""What a layer or a function can be called with."""

import dis
import inspect
from collections.abc import Collection
from functools import cached_property
from inspect import Parameter
from typing import Any

import paddle


class Parameters:
    def __init__(self, function: Any) -> None:
        self._function = function.forward if isinstance(function, paddle.nn.Layer) else function
        try:
            self._signature = inspect.signature(self._function)
        except (TypeError, ValueError):  # a builtin
            self._signature = inspect.signature(lambda *args: None)
        found = self._signature.parameters.values()
        self.positional = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.keywords = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.required = [p.name for p in found if p.default is p.empty and p.name in self.positional + self.keywords]
        self.takes_any_keyword = any(p.kind is Parameter.VAR_KEYWORD for p in found)
        self.takes_any_count = any(p.kind is Parameter.VAR_POSITIONAL for p in found)

    @cached_property
    def ignores_other_keywords(self) -> bool:
        """Whether it has `**kwargs`, and its code never mentions them."""
        code = getattr(self._function, "__code__", None)
        if code is None or hasattr(self._function, "__wrapped__") or not self.takes_any_keyword:
            return False
        name = list(self._signature.parameters)[-1]
        mentioned = (each.argval if isinstance(each.argval, tuple) else [each.argval] for each in dis.Bytecode(code))
        return not {"locals", "vars"} & {*code.co_names} and not any(name in names for names in mentioned)

    def accept(self, count: int, keywords: Collection[str] = ()) -> bool:
        """Whether a call with so many arguments by position, and these by keyword, binds."""
        try:
            self._signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True
