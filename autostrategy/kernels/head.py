"""A linear layer and the cross entropy of its logits, for a few classes at a time, so that no array holds all logits.

The weight is [features, classes], or with `transposed` [classes, features].
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autostrategy.kernels.blas import gemm, is_native
from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In1, Labels, Out1, Out2, kernel
from autostrategy.kernels.jit.vector import LANES, at
from autostrategy.kernels.linear import column_sum
from autostrategy.kernels.loss import WIDEST_GAP, checked_labels
from autostrategy.kernels.row_steps import exponentiate, largest, rescale
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import rows, shaped

_MOST_LOGITS = 1 << 22
_FEWEST_CLASSES = 16 * LANES  # for products that are worth their packing


def head_loss(
    loss: np.ndarray,
    sums: np.ndarray,
    slopes: np.ndarray | None,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    labels: np.ndarray,
    transposed: bool,
    ignore_index: int,
) -> None:
    """Each row's loss, and in `slopes` its gradient by the row of `x`.

    `sums` gets each row's largest logit, and then its sum of exp(logit - largest). Like `slopes`, it is float32.
    """
    (x,), by_class = rows(x), w if transposed else w.T
    labels = checked_labels(labels, len(x), len(by_class), ignore_index)
    (top, total), own, live = shaped(sums, 2, len(x)), np.zeros(len(x), np.float32), labels != ignore_index
    means = np.zeros((len(x), 0), np.float32) if slopes is None else shaped(slopes, *x.shape)
    top[:], total[:], means[:] = np.finfo(np.float32).min, 0, 0
    for classes, logits in _logits(x, w, bias, transposed):
        by_rows(_exponentiate, [logits, top, total, own, means, labels], classes.start)
        if slopes is not None:
            gemm(means, _factor(logits, x, w), _part(w, classes, transposed), trans_b=not transposed, beta=1.0)
    with np.errstate(all="ignore"):
        shaped(loss, len(x))[:] = np.where(live, np.minimum(top - own, WIDEST_GAP) + np.log(total), 0)
        if slopes is not None:
            means /= total[:, None]
            means -= as_type(np.ascontiguousarray(by_class[np.where(live, labels, 0)]))
            means[~live] = 0


def head_weight_grad(
    dw: np.ndarray | None,
    dbias: np.ndarray | None,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    labels: np.ndarray,
    sums: np.ndarray,
    dloss: np.ndarray,
    transposed: bool,
    ignore_index: int,
    beta: float = 0.0,
) -> None:
    """The logits are computed again. `beta` times the old contents of `dw` and `dbias` is added."""
    (x,) = rows(x)
    labels = checked_labels(labels, len(x), w.shape[0 if transposed else 1], ignore_index)
    for classes, logits in _logits(x, w, bias, transposed):
        arrays = [logits, *shaped(sums, 2, len(x)), as_type(shaped(dloss, len(x))), labels]
        by_rows(_logits_grad, arrays, classes.start, ignore_index)
        if dw is not None:
            left, right = (_factor(logits, x, w), x)[:: 1 if transposed else -1]
            gemm(_part(dw, classes, transposed), left, right, trans_a=True, beta=beta)
        if dbias is not None:
            column_sum(dbias[classes], logits, beta)


def _factor(logits: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Rounded as the layer's own gradient would be, where that makes the next product faster."""
    return as_type(logits, x.dtype) if is_native(x.dtype, w.dtype) else logits


def _part(w: np.ndarray, classes: slice, transposed: bool) -> np.ndarray:
    return w[classes] if transposed else w[:, classes]


def _logits(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, transposed: bool
) -> Iterator[tuple[slice, np.ndarray]]:
    """Each chunk lies in the memory of the one before."""
    count, width = w.shape[0 if transposed else 1], max(_MOST_LOGITS // len(x) // LANES * LANES, _FEWEST_CLASSES)
    room = np.empty(len(x) * min(width, count), np.float32)
    for first in range(0, count, width):
        classes = slice(first, min(first + width, count))
        logits = room[: len(x) * (classes.stop - first)].reshape(len(x), -1)
        gemm(logits, x, _part(w, classes, transposed), trans_b=transposed, bias=None if bias is None else bias[classes])
        yield classes, logits


@kernel
def _exponentiate(logits: Out2, top: Out1, total: Out1, own: Out1, means: Out2, labels: Labels, first: int) -> None:
    """In place, less the largest logit so far. When that grows, what was summed before shrinks."""
    (count, n), features = logits.shape, means.shape[1]
    for i in range(count):
        row = at(logits, i * n)
        if 0 <= labels[i] - first < n:
            own[i] = row[labels[i] - first]
        highest = largest(row, n)
        if highest > top[i]:
            shrink, top[i] = np.exp(top[i] - highest), highest
            total[i] *= shrink
            rescale(at(means, i * features), at(means, i * features), features, shrink)
        total[i] += exponentiate(row, row, n, top[i])


@kernel
def _logits_grad(logits: Out2, top: In1, total: In1, dloss: In1, labels: Labels, first: int, ignore_index: int) -> None:
    count, n = logits.shape
    for i in range(count):
        row = at(logits, i * n)
        if labels[i] == ignore_index:
            for j in range(n):
                row[j] = 0
        else:
            exponentiate(row, row, n, top[i])
            rescale(row, row, n, dloss[i] / total[i])
            if 0 <= labels[i] - first < n:
                row[labels[i] - first] -= dloss[i]
