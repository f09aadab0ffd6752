"""How a model's keys and matrices appear in a file. Loading and exporting take the same description."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from autostrategy.errors import CheckpointError

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Transpose = str | Iterable[str] | None


class InFile(NamedTuple):
    key: str
    is_transposed: bool


def key_map(shapes: Mapping[str, Sequence[int]], rename: Rename, transpose: Transpose) -> dict[str, InFile]:
    """For each of the model's keys, other than those that `rename` leaves out."""
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise CheckpointError(f"rename is {rename!r}; pass a dict from patterns to replacements, or a function")
    transposed = _matching([key for key, shape in shapes.items() if len(shape) == 2], transpose)
    found: dict[str, InFile] = {}
    owners: dict[str, str] = {}
    for key in shapes:
        new = rename(key) if callable(rename) else _substituted(key, rename or {})
        if new is None:
            continue
        if not isinstance(new, str) or new in ("", "__metadata__"):
            raise CheckpointError(f"rename turns {key} into {new!r}; it must give a key, or None to leave it out")
        if owners.setdefault(new, key) != key:
            raise CheckpointError(f"rename turns both {owners[new]} and {key} into {new}; give each a key of its own")
        found[key] = InFile(new, key in transposed)
    return found


def _compiled(pattern: object, argument: str) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise CheckpointError(f"{argument} has {pattern!r}; pass regular expressions for the model's keys")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(f"{argument}: {pattern!r} is not a regular expression ({error}); correct it") from None


def _substituted(key: str, rules: Mapping[str, str | None]) -> str | None:
    for pattern, replacement in rules.items():
        compiled = _compiled(pattern, "rename")
        if replacement is None and compiled.search(key):
            return None
        try:
            key = key if replacement is None else compiled.sub(replacement, key)
        except (re.error, IndexError, TypeError) as error:
            raise CheckpointError(f"rename: {replacement!r} cannot replace {pattern!r} ({error}); correct it") from None
    return key


def _matching(matrices: Sequence[str], transpose: Transpose) -> set[str]:
    is_several = isinstance(transpose, Iterable) and not isinstance(transpose, str)
    found: set[str] = set()
    for pattern in () if transpose is None else transpose if is_several else [transpose]:
        if not (keys := set(filter(_compiled(pattern, "transpose").search, matrices))):
            example = f", such as {matrices[-1]}" if matrices else ""
            raise CheckpointError(f"transpose: {pattern!r} matches no matrix; write it for the model's keys{example}")
        found |= keys
    return found
