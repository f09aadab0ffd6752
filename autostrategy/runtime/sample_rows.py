"""Any tensor that has rows for samples, seen as a matrix with one row for each."""

import math
from collections.abc import Sequence
from itertools import groupby

import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.graph.primitives.batch import Rows


def _runs(shape: Sequence[int], rows: Rows) -> tuple[int, list[tuple[int, int]]]:
    """The length of all axes before the rows, and for each run of equal sections, their number and their elements."""
    after = math.prod(shape[rows.axis + 1 :])
    runs = [(len(list(run)), width * after) for width, run in groupby(rows.widths or (1,))]
    return math.prod(shape[: rows.axis]), runs


def by_sample(tensor: Tensor, rows: Rows) -> Tensor:
    """A selection has a row for each of its indices."""
    before, runs = _runs(tensor.shape, rows)
    samples, total = tensor.shape[rows.axis] // sum(rows.widths or (1,)), sum(n * width for n, width in runs)
    if 0 in tensor.shape:
        return tensors.empty([samples, before * total], tensors.dtype_name(tensor.dtype))
    parts = _columns(tensor.reshape([before, -1]), [count * samples * width for count, width in runs])
    turned = (
        part.reshape([before * count, samples, width]).transpose([1, 0, 2]).contiguous().reshape([samples, -1])
        for part, (count, width) in zip(parts, runs)
    )
    return _joined(list(turned))


def from_samples(matrix: Tensor, like: Sequence[int], rows: Rows) -> Tensor:
    """The inverse. `like` is the tensor's shape for any number of samples."""
    (before, runs), samples = _runs(like, rows), matrix.shape[0]
    shape = [*like[: rows.axis], samples * sum(rows.widths or (1,)), *like[rows.axis + 1 :]]
    if 0 in shape:
        return tensors.empty(shape, tensors.dtype_name(matrix.dtype))
    parts = _columns(matrix, [before * count * width for count, width in runs])
    turned = (
        part.reshape([samples, before * count, width]).transpose([1, 0, 2]).contiguous().reshape([before, -1])
        for part, (count, width) in zip(parts, runs)
    )
    return _joined(list(turned)).reshape(shape)


def _columns(matrix: Tensor, widths: list[int]) -> list[Tensor]:
    return [part.contiguous() for part in paddle.split(matrix, widths, 1)] if len(widths) > 1 else [matrix]


def _joined(parts: list[Tensor]) -> Tensor:
    return paddle.concat(parts, 1) if len(parts) > 1 else parts[0]


def taken(whole: Tensor, rows: Rows, start: int, count: int) -> Tensor:
    matrix = by_sample(whole, rows)
    part = paddle.slice(matrix, [0], [start], [start + count]).clone() if count else matrix[:0]
    return from_samples(part, whole.shape, rows)


def spread(part: Tensor, rows: Rows, start: int, samples: int) -> Tensor:
    """Among zeros for the other samples."""
    matrix = by_sample(part, rows)
    ahead = tensors.full([start, matrix.shape[1]], 0, tensors.dtype_name(part.dtype))
    return from_samples(tensors.resized(paddle.concat([ahead, matrix]), 0, samples), part.shape, rows)
