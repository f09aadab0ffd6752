"""Cutting a large model's memory curves down to what one can look at."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

Point = tuple[float, Sequence[int]]  # a time, and the parts that are stacked at it


def thinned(points: Iterable[Point], length: float, slices: int) -> Iterator[Point]:
    """The lowest, the highest and the last point in each slice of the time, so that no peak is lost."""
    for _, group in groupby(points, lambda point: int(point[0] * slices / (length or 1))):
        inside = list(group)
        heights = [sum(parts) for _, parts in inside]
        kept = {heights.index(min(heights)), heights.index(max(heights)), len(inside) - 1}
        yield from (inside[index] for index in sorted(kept))
