"""Finding the lines of a printed graph, or of a diff of two, that only repeat earlier ones."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

# What tells one block's lines from the next one's: the numbers of values, layers, buckets, stages and chunks, the
# padding that follows from them, and the place of a hunk. Shapes and attributes stay.
_NUMBERING = re.compile(
    r"\b(?:v|g|bucket|stage |chunk )\d+|(?<=[^\d\s][._])\d+|(?<=[\s(=])\d+(?=\.[a-z]|  +<|  +stage|$)|^@@.*"
)
_FEWEST_FOLDED = 6  # lines
_PERIODS_TRIED = 24


class Repeat(NamedTuple):
    """Each line from `start` up to `stop` says what the line `period` before it says."""

    start: int
    stop: int
    period: int


class Fold(NamedTuple):
    """The lines from `start` up to `stop`, and the words that stand for them."""

    start: int
    stop: int
    label: str


def folds(lines: Sequence[str], kept: Collection[int] = ()) -> Iterator[Fold]:
    """In order. The lines at the indices `kept` stay in sight, even if they repeat others."""
    for start, stop, period in repeats(lines):
        if not any(start - period <= index < stop for index in kept):
            above = "the one above" if period == 1 else f"the {period:,} above"
            yield Fold(start, stop, f"{stop - start:,} lines that repeat {above} with other numbering")
            continue
        for end in (*sorted(index for index in kept if start <= index < stop), stop):
            if end - start >= _FEWEST_FOLDED:
                yield Fold(start, end, f"{end - start:,} lines that repeat earlier ones with other numbering")
            start = end + 1


def folded(lines: Sequence[str], kept: Collection[int] = ()) -> Iterator[str]:
    """With a comment in place of each fold."""
    shown = 0
    for start, stop, label in folds(lines, kept):
        yield from lines[shown:start]
        yield f"# ... {label}"
        shown = stop
    yield from lines[shown:]


def repeats(lines: Sequence[str]) -> list[Repeat]:
    """The stretches that differ only in numbering from the lines before them. None overlaps another."""
    shapes = [line[:1] + " ".join(_NUMBERING.sub("#", line).split()) for line in lines]
    places: defaultdict[str, list[int]] = defaultdict(list)
    ordinals = []
    for index, shape in enumerate(shapes):
        ordinals.append(len(places[shape]))
        places[shape].append(index)

    def longest(first: int, end: int) -> Repeat:
        best, nearest = Repeat(first, first, 1), ordinals[first] + 1
        for start in places[shapes[first]][nearest : nearest + _PERIODS_TRIED]:
            period, stop = start - first, start
            if end - start <= best.stop - best.start:
                break
            while stop < end and shapes[stop] == shapes[stop - period]:
                stop += 1
            if stop - start >= period and stop - start > best.stop - best.start:
                best = Repeat(start, stop, period)
        return best

    def within(first: int, end: int) -> Iterator[Repeat]:
        while first < end:
            found = longest(first, end)
            if found.stop - found.start < _FEWEST_FOLDED:
                first += 1
            else:
                yield from within(first, found.start)
                yield found
                first = found.stop

    return list(within(0, len(lines)))
