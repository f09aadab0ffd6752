"""The forms in which the kernels take a mask, as functions of Paddle's tensors."""

from collections.abc import Sequence
from typing import Any

import paddle

from .structure import ABSORBS

_LOWEST = paddle.finfo(paddle.float32).min
_HIDDEN = -3e4  # fits float16, and stays finite when the kernel divides it by the scale


def all_rows(batch: int, size: int, ahead: int | None, behind: int | None) -> tuple[Any, Any]:
    """For each key, the first query that sees it and the first after those, if `behind < j - i <= ahead`."""
    places = paddle.arange(size, dtype="int64").unsqueeze(0).expand([batch, size])
    first = paddle.zeros_like(places) if ahead is None else places - ahead
    return first, paddle.full_like(places, size) if behind is None else places - behind


def within_document(first: Any, end: Any, numbers: Any) -> tuple[Any, Any]:
    start, stop = (paddle.searchsorted(numbers, numbers, right=right) for right in (False, True))
    return paddle.maximum(first, start), paddle.minimum(end, stop)


def from_row(first: Any, end: Any, rows: Any, offset: int, outcome: bool) -> tuple[Any, Any]:
    rows = rows.cast("int64") + offset
    return (paddle.maximum(first, rows), end) if outcome else (first, paddle.minimum(end, rows))


def if_key(first: Any, end: Any, flags: Any, outcome: bool) -> tuple[Any, Any]:
    return first, end * (flags if outcome else paddle.logical_not(flags)).cast("int64")


def clipped(first: Any, end: Any) -> tuple[Any, Any]:
    """A key that no query sees gets an empty run at the diagonal, where the kernel's two triangles meet."""
    size = first.shape[1]
    places = paddle.arange(size, dtype="int64").unsqueeze(0)
    first, end = paddle.maximum(first, places * 0), paddle.minimum(end, paddle.full_like(end, size))
    is_seen = (first < end).cast("int64")
    return places + (first - places) * is_seen, places + (end - places) * is_seen


def own_rows(first: Any, end: Any, rank: Any, ranks: int) -> tuple[Any, Any]:
    """Counted among the queries of a cp rank, which has every so many."""
    return (first - rank + (ranks - 1)) // ranks, (end - rank + (ranks - 1)) // ranks


def row_indices(first: Any, end: Any, causal: bool) -> Any:
    """As `flashmask_attention` takes them: the row from which a key is hidden, and the one up to which it is."""
    return paddle.stack([end] if causal else [end, first], 2).unsqueeze(1).cast("int32")


def unseeing(first: Any, end: Any, dtype: str) -> Any:
    """1 for each query that is in no key's run, over [batch, queries, 1, 1]."""
    (batch, size), ones = first.shape, paddle.ones_like(first)
    changes = paddle.zeros([batch, size + 1], "int64")
    for places, change in ((first, ones), (end, -ones)):
        changes = paddle.put_along_axis(changes, places, change, 1, "add", broadcast=False)
    return (changes.cumsum(1)[:, :size] == 0).cast(dtype).reshape([batch, size, 1, 1])


def with_means(out: Any, v: Any, is_unseeing: Any) -> Any:
    """The kernel leaves zeros where a softmax over equal scores gives the mean of the values."""
    means, groups = v.mean(1, keepdim=True), out.shape[2] // v.shape[2]
    if groups > 1:
        batch, _, heads, dim = means.shape
        means = means.unsqueeze(3).expand([batch, 1, heads, groups, dim]).reshape([batch, 1, heads * groups, dim])
    return out + is_unseeing * means


def magnified(mask: Any) -> Any:
    return mask.cast("float32") * ABSORBS


def dense(mask: Any, shape: Sequence[int], dtype: str, more_keys: int) -> tuple[Any, Any]:
    """A mask of four axes for the kernel, and over [batch, queries, heads, 1] the rows whose scores it rounds away.

    Each row's largest entry becomes 0. That leaves the softmax as it is, and keeps what counts exact in low precision.
    """
    mask = mask.cast("float32")
    top = mask.max(-1, keepdim=True).clip(min=_LOWEST)
    shifted = (mask - top).clip(min=_HIDDEN).cast(dtype)
    shifted = shifted if shifted.shape == shape else shifted.expand(shape)
    shifted = paddle.nn.functional.pad(shifted, [0] * 7 + [more_keys], value=_HIDDEN) if more_keys else shifted
    return shifted, (top.abs() >= ABSORBS).transpose([0, 2, 1, 3])


def without_rows(q: Any, rows: Any) -> Any:
    return q.masked_fill(rows, 0.0)
