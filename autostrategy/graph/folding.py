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
    """The lines from `start` on say `times` more what the `period` lines before them say."""

    start: int
    period: int
    times: int


class Fold(NamedTuple):
    """The lines from `start` up to `stop`, and the words that stand for them."""

    start: int
    stop: int
    label: str


def folds(lines: Sequence[str], kept: Collection[int] = ()) -> Iterator[Fold]:
    """In order. The lines at the indices `kept` stay in sight, even if they repeat others."""
    for start, period, times in repeats(lines):
        stop = start + period * times
        if not any(start - period <= index < stop for index in kept):
            above = "the line above" if period == 1 else f"the {period:,} lines above"
            yield Fold(start, stop, f"{above}, {times:,} more time{'s' * (times > 1)} with other numbering")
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
        best, nearest = Repeat(first + 1, 1, 0), ordinals[first] + 1
        for start in places[shapes[first]][nearest : nearest + _PERIODS_TRIED]:
            period, stop = start - first, start
            if end - start <= best.period * best.times:
                break
            while stop < end and shapes[stop] == shapes[stop - period]:
                stop += 1
            if (times := (stop - start) // period) * period > best.period * best.times:
                best = Repeat(start, period, times)
        return best

    def within(first: int, end: int) -> Iterator[Repeat]:
        while first < end:
            found = longest(first, end)
            if found.period * found.times < _FEWEST_FOLDED:
                first += 1
            else:
                yield from within(first, found.start)
                yield found
                first = found.start + found.period * found.times

    return list(within(0, len(lines)))
