"""The text that the language models learn."""

from __future__ import annotations

from pathlib import Path

from autostrategy import limits
from autostrategy.errors import ModelError
from autostrategy.utils import host

_LESS = "give --data a smaller file"
_OR_DEFAULT = "or leave out --data to learn Python's language reference"


def read_text(data: Path | None, seq_len: int) -> bytes:
    """The bytes of `data`, or of Python's language reference, with room for one sequence and its label."""
    text = _language_reference() if data is None else _read(Path(data))
    place = "Python's language reference" if data is None else data
    if not text:
        raise ModelError(f"{place}: the file is empty; give --data a file with text in it, {_OR_DEFAULT}")
    if len(text) <= seq_len:
        raise ModelError(
            f"{place}: too short: a sequence of {seq_len} needs {seq_len + 1} bytes and it has {len(text)}; "
            "give --data a longer file, or lower --seq-len"
        )
    return text


def _read(path: Path) -> bytes:
    try:
        if path.is_file():
            limits.Limit(host.memory(), "bytes of memory").check(path.stat().st_size, str(path), _LESS, ModelError)
            return path.read_bytes()
        with path.open("rb") as stream:
            text = stream.read(int(limits.STREAM.most) + 1)
        limits.STREAM.check(len(text), str(path), _LESS, ModelError)
        return text
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise ModelError(f"{path}: {cause}; give --data a readable text file, {_OR_DEFAULT}") from None


def _language_reference() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ModelError(
            "pydoc_data.topics: the default text is missing from this Python; give --data a text file"
        ) from None
    return "\n".join(topics[name] for name in sorted(topics)).encode()
