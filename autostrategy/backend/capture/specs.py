"""What tracing needs to know of a batch."""

from collections.abc import Sequence
from typing import NamedTuple


class Spec(NamedTuple):
    """One array of a batch."""

    shape: tuple[int, ...]
    dtype: str
    is_label: bool = False
    has_rows: bool = True  # its first dimension counts samples


def feed_types(specs: Sequence[Spec]) -> list[tuple[tuple[int, ...], str]]:
    """The shape and the type of each array that a graph for `specs` is fed, in the order of the feeds' numbers."""
    return [(spec.shape, spec.dtype) for spec in specs]
