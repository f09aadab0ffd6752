"""Users' names as text that is safe to print: control characters escaped, and great lengths cut."""

import re
from collections.abc import Iterable

LONGEST_NAME = 120  # in a listing, a table or the progress line
LONGEST_WORD = 256  # in a message, where a name cannot be told from the words around it
LONGEST_LINE = 2000

# Control codes, what breaks or reorders a line, and the surrogates that stand for a file name's stray bytes.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile("[^ ]+")


class Lines(str):
    """Printable text whose line breaks are its layout, and not part of a name."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> "Lines":
        return cls("\n".join(map(printable, lines)))


def escaped(text: str) -> str:
    """Control characters as Python and YAML write them in double quotes."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show_name(name: object) -> str:
    return _cut(escaped(str(name)), LONGEST_NAME)


def printable(message: str) -> str:
    """A message that may hold names. It is one line, unless it is `Lines`."""
    if isinstance(message, Lines):
        return message
    return _cut(_WORD.sub(lambda word: _cut(word[0], LONGEST_WORD), escaped(message)), LONGEST_LINE)


def _cut(text: str, longest: int) -> str:
    """Both ends stay: a path ends in its file, and a message in its advice."""
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"
