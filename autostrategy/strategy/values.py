"""One field's value: how it is declared, which spellings it accepts, and what to say when it is wrong."""

from __future__ import annotations

import json
import os
import re
import reprlib
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from autostrategy.limits import INTEGER, NUMBER, Limit
from autostrategy.strategy.parsing import scalar
from autostrategy.strategy.tree import Node, Place, nearest

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES = {
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def setting(default: Any, help: str, limit: Limit | None = None, **bounds: Any) -> Any:
    """Declare a field. `bounds` are pydantic's: ge, gt, le, lt, min_length, max_length.

    Bounds say what the value can mean; `limit` says how large a size we take on.
    """
    field = Field(default=default, description=help, **bounds)
    if limit is not None:
        field.metadata.append(limit)
    return field


def inert(default: Any, why: str, source: str = "Paddle", **bounds: Any) -> Any:
    """Declare a field that Paddle or DeepSpeed has and that changes nothing here."""
    return setting(default, f"Accepted for {source}'s sake, with no effect: {why}.", **bounds)


def _compiles(pattern: str) -> str:
    try:
        if pattern != "*":
            re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{show(pattern)} is not a regular expression ({error}); write .* for any text, "
            "and a backslash before a literal bracket"
        ) from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]
Index = Annotated[int, Field(ge=0)]


def loosen(value: Any, hint: Any) -> Any:
    """Rewrite the ways people spell a `hint` into the type itself; leave anything else to be refused.

    Pydantic's own lax mode would not do: it reads true as the integer 1, and refuses "1e3" and "O2".
    """
    origin, args = get_origin(hint), get_args(hint)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    word = value.strip().lower() if isinstance(value, str) else None
    if origin is Annotated:
        return loosen(value, args[0])
    if origin in (Union, UnionType):  # always `X | None`
        return None if value is None or word in ("", "none", "null") else loosen(value, args[0])
    if origin is list:
        items = [] if value is None else [value] if isinstance(value, str) else value
        return [loosen(item, args[0]) for item in items] if isinstance(items, list) else value
    if origin is Literal:
        return next((choice for choice in args if choice.lower() == word), value)
    if hint is str:
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    number = value if word is None else scalar(word)
    if hint is bool:
        is_bit = type(number) in (int, float) and number in (0, 1)
        return bool(number) if is_bit else _SWITCH_WORDS.get(word or "", value)
    if type(number) not in (int, float):
        return value
    return int(number) if hint is int and isinstance(number, float) and number.is_integer() else number


class ValueType:
    """The type and limits of one field."""

    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.adapter: TypeAdapter[Any] = TypeAdapter(hint, config={"strict": True, "allow_inf_nan": False})
        self.limit = next((item for item in get_args(hint) if isinstance(item, Limit)), None)

    def read(self, node: Node) -> tuple[Any, list[tuple[Place, str]]]:
        """The normalized value, or what is wrong with it."""
        try:
            value = self.adapter.validate_python(loosen(node.plain(), self.hint))
        except ValidationError as error:
            return None, [self._explain(detail, node) for detail in error.errors()]
        for item in value if isinstance(value, list) else [value]:
            limit = self.limit or {int: INTEGER, float: NUMBER}.get(type(item))
            if limit and item and (problem := limit.problem(item)):
                return None, [(node.place, f"{problem}; lower it")]
        return value, []

    def schema(self) -> dict[str, Any]:
        """The JSON Schema, with the field's own limit as its maximum."""
        schema = self.adapter.json_schema()
        if self.limit:
            schema.get("anyOf", [schema])[0]["maximum"] = self.limit.most
        return schema

    def _explain(self, detail: Any, node: Node) -> tuple[Place, str]:
        for index in detail["loc"]:
            if isinstance(node.value, list):
                node = node.value[index]
        if detail["type"] == "value_error":
            return node.place, str(detail["ctx"]["error"])
        schema, given = self.adapter.json_schema(), node.plain()
        message = f"expected {describe(schema)}, got {show(given)}"
        if detail["loc"]:
            message += " in the list"
        if isinstance(given, str) and (near := nearest(given, schema.get("enum", []), cutoff=0.51)):
            message += f'; did you mean "{near[0]}"?'
        elif detail["type"] == "string_type" and isinstance(given, int | float):
            message += "; put it in quotes if it is meant as text"
        elif detail["type"] == "list_type" and isinstance(given, int | float):
            message += "; write a list in brackets"
        return node.place, message


def describe(schema: dict[str, Any]) -> str:
    """The values that a JSON Schema allows, in words."""
    if "anyOf" in schema:
        return " or ".join(describe(option) for option in schema["anyOf"])
    if "enum" in schema:
        return "one of " + ", ".join(schema["enum"])
    kind = schema.get("type", "object")
    if kind == "array":
        size = schema.get("maxItems")
        count = f"{size} " if size else "one or more " if schema.get("minItems") else ""
        plural = re.sub(r"^an? (\w+)", r"\1s", describe(schema["items"]))
        return f"a list of {count}{plural}"
    bounds = " and ".join(f"{sign} {_bound(schema[key])}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_TYPE_NAMES.get(kind, 'null' if kind == 'null' else 'a mapping')} {bounds}".strip()


def _bound(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number:g}"


def show(value: Any) -> str:
    """A value as a file would spell it, cut short."""
    if value is None:
        return "no value"
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError:
        text = reprlib.repr(value)
    except ValueError:
        text = "a number too long to print"
    return text if len(text) <= 60 else text[:57] + "..."
