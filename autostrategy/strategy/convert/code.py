"""A config's values as pieces of Python.

Only numbers and quoted strings pass from a config into code. In place of any other value stands a variable.
"""

import ast
import builtins
from typing import Any

from autostrategy.strategy.convert.conversion import Conversion, is_auto
from autostrategy.strategy.parsing import scalar

Number = int | float | str  # as text, an expression over the script's variables

_LARGEST = 1e15
_IN_EVERY_SCRIPT = {"paddle", "model", *dir(builtins)}


def given(config: Conversion, key: str, default: Any = None) -> Any:
    """The value at `key`, unchecked as it is not applied."""
    node = config.peek(key)
    if node is None or is_auto(node):
        return default
    value = scalar(node.value.strip()) if isinstance(node.value, str) else node.plain()
    return default if value is None or (isinstance(value, str) and value.lower() == "none") else value


def is_amount(value: Any, below: float = _LARGEST) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < below


def real(config: Conversion, key: str, default: Any = None, name: str = "", below: float = _LARGEST) -> Any:
    """A float from zero up. The variable `name` stands for "auto" and for any value that Paddle would refuse."""
    value = given(config, key)
    if value is None:
        return name if name and is_auto(config.peek(key)) else default
    return float(value) if is_amount(value, below) else name or key.rpartition(".")[2]


def count(config: Conversion, key: str, default: Any = None, name: str = "") -> Any:
    """The same for a whole number."""
    value = real(config, key, default, name)
    return round(value) if isinstance(value, float) else value


def reals(config: Conversion, key: str) -> list[int | float] | None:
    """A list of numbers from zero up, if that is what `key` holds."""
    items = given(config, key)
    numbers = [scalar(item) if isinstance(item, str) else item for item in items] if isinstance(items, list) else []
    return numbers if numbers and all(map(is_amount, numbers)) else None


def flag(config: Conversion, key: str, default: bool = False) -> bool:
    value = given(config, key, default)
    return bool(value) and str(value).lower() not in ("no", "off")


def positive(steps: Number) -> Number:
    """At least one step: Paddle's schedules refuse fewer, and formulas divide by it."""
    return f"max(1, {steps})" if isinstance(steps, str) else max(1, steps)


def span(start: Number, end: Number) -> Number:
    """The steps from `start` to `end`, of which there is at least one."""
    if isinstance(start, str) or isinstance(end, str):
        return positive(f"{end} - {start}" if start else end)
    return positive(end - start)


def times(factor: Number, steps: Number) -> Number:
    """`factor` x `steps` as a whole number of steps."""
    if not isinstance(factor, str) and not isinstance(steps, str):
        return round(factor * steps)
    if not isinstance(factor, str) and factor == int(factor):
        return {0: 0, 1: steps}.get(int(factor), f"{int(factor)} * {steps}")
    return f"round({factor} * {steps})"


def preparation(line: str) -> str:
    """What a script must do before it can run `line`, in words that lead up to it."""
    nodes = list(ast.walk(ast.parse(line)))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - bound - _IN_EVERY_SCRIPT
    steps = ["import math"] * ("math" in free)
    if variables := sorted(free - {"math"}):
        steps.append(f"define {', '.join(variables)}")
    return f"{' and '.join(steps)}, then " if steps else ""
