"""Settings before validation: a tree whose nodes remember where they were written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autostrategy.errors import StrategyError
from autostrategy.utils.terminal import Lines

# Far beyond any real strategy, and small enough that a runaway one is refused at once.
MAX_DEPTH = 32
MAX_NODES = 20_000
MAX_LISTED_PROBLEMS = 50


class Place(NamedTuple):
    """A line of a file, or with no line a whole file or a command-line flag. Empty for Python code."""

    source: str = ""
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes. The place of a dict's entry is that of its key."""

    value: Any
    place: Place
    tag: str = ""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


def from_python(value: Any, place: Place) -> Node:
    """Wrap Python data, or sections, as a tree that shares no container with it."""
    count = 0

    def wrap(item: Any, depth: int) -> Node:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_NODES:
            raise StrategyError("the settings are too large or too deeply nested, or contain themselves")
        if hasattr(type(item), "_explicit"):
            item = item._explicit()
        if isinstance(item, Mapping):
            return Node({str(key): wrap(child, depth + 1) for key, child in item.items()}, place)
        if isinstance(item, set | frozenset):
            item = sorted(item, key=str)  # every rank must see one order
        if isinstance(item, list | tuple | range):
            return Node([wrap(child, depth + 1) for child in item], place)
        return Node(item, place)

    return wrap(value, 0)


def nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted names to dicts within dicts."""
    tree: dict[str, Any] = {}
    for field, value in fields.items():
        *sections, name = field.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


class Problems:
    """Collects what is wrong, so that one error can report all of it."""

    def __init__(self) -> None:
        self.found: list[tuple[Place, str, str]] = []
        self._duplicates: list[tuple[Place, str, str]] = []
        self._tags: set[tuple[Place, str, str]] = set()

    def add(self, place: Place, field: str, message: str) -> None:
        self.found.append((place, field, message))

    def add_duplicate(self, place: Place, field: str, first: Place) -> None:
        self.add(place, field, f"duplicate key, first set on line {first.line}; keep only one")
        self._duplicates.append(self.found[-1])

    def excuse_duplicates(self, source: str) -> list[tuple[Place, str]]:
        """Withdraw and return the duplicate keys of a file whose own tool allows them."""
        excused = {found for found in self._duplicates if found[0].source == source}
        withdrawn = [found[:2] for found in self.found if found in excused]
        self.found = [found for found in self.found if found not in excused]
        return withdrawn

    def add_tag(self, place: Place, tag: str) -> None:
        self.add(place, "", f"the tag {tag} is not allowed; write a plain value")
        self._tags.add(self.found[-1])

    def excuse_tags(self, source: str) -> None:
        """Withdraw the tags of a file whose own tool names classes with them."""
        self.found = [found for found in self.found if found not in self._tags or found[0].source != source]

    def raise_any(self) -> None:
        if not self.found:
            return
        sources = list(dict.fromkeys(place.source for place, _, _ in self.found))
        ordered = sorted(self.found, key=lambda found: (sources.index(found[0].source), found[0].line or 0))
        lines = list(dict.fromkeys(located(*found) for found in ordered))
        if len(lines) > MAX_LISTED_PROBLEMS:
            lines[MAX_LISTED_PROBLEMS:] = [f"and {len(lines) - MAX_LISTED_PROBLEMS} more problems"]
        raise StrategyError(Lines.of(lines)) from None


def located(place: Place, *parts: str) -> str:
    return ": ".join(part for part in (str(place), *parts) if part)


def nearest(word: str, choices: Iterable[str], count: int = 1, cutoff: float = 0.6) -> list[str]:
    """The choices that `word` most resembles, ignoring case."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    return [by_lower[match] for match in difflib.get_close_matches(word[:200].lower(), by_lower, count, cutoff)]
