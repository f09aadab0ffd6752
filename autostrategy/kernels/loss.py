"""Softmax cross entropy over the last axis, with one int64 label per row."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.jit.declare import In1, In2, Labels, Out1, Out2, kernel
from autostrategy.kernels.jit.vector import at, element
from autostrategy.kernels.row_steps import largest, normalize, rescale
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import rows, shaped

# Paddle's CPU op counts a label's logit as at most this far below the largest, so we do too.
WIDEST_GAP = 64


def cross_entropy(
    loss: np.ndarray, softmax: np.ndarray, logits: np.ndarray, labels: np.ndarray, ignore_index: int = -100
) -> None:
    """Each row's loss, 0 where its label is `ignore_index`, and the softmax that the gradient needs."""
    logits, softmax = rows(logits, softmax)
    labels = checked_labels(labels, len(logits), logits.shape[1], ignore_index)
    by_rows(_cross_entropy, [shaped(loss, len(labels)), softmax, logits, labels], ignore_index)


def cross_entropy_grad(
    dlogits: np.ndarray, softmax: np.ndarray, labels: np.ndarray, dloss: np.ndarray, ignore_index: int = -100
) -> None:
    softmax, dlogits = rows(softmax, dlogits)
    labels = checked_labels(labels, len(softmax), softmax.shape[1], ignore_index)
    by_rows(_cross_entropy_grad, [dlogits, softmax, labels, shaped(dloss, len(labels))], ignore_index)


def checked_labels(labels: np.ndarray, count: int, classes: int, ignore_index: int) -> np.ndarray:
    labels = shaped(labels, count)
    wrong = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if wrong.any():
        raise ValueError(
            f"cross entropy: label {labels[wrong.argmax()]} is out of range for {classes} classes; "
            f"labels must lie in 0..{classes - 1} or equal ignore_index ({ignore_index})"
        )
    return labels


@kernel
def _cross_entropy(loss: Out1, softmax: Out2, logits: In2, labels: Labels, ignore_index: int) -> None:
    count, n = logits.shape
    for i in range(count):
        row, live = at(logits, i * n), labels[i] != ignore_index
        top = largest(row, n)
        gap = top - element(row, labels[i]) if live else np.float32(0)
        total = normalize(at(softmax, i * n), row, n, top)
        loss[i] = (WIDEST_GAP if gap > WIDEST_GAP else gap) + np.log(total) if live else 0


@kernel
def _cross_entropy_grad(dlogits: Out2, softmax: In2, labels: Labels, dloss: In1, ignore_index: int) -> None:
    count, n = softmax.shape
    for i in range(count):
        if labels[i] == ignore_index:
            for j in range(n):
                dlogits[i, j] = 0
        else:
            rescale(at(dlogits, i * n), at(softmax, i * n), n, element(dloss, i))
            dlogits[i, labels[i]] = element(softmax, i * n + labels[i]) * element(dloss, i) - element(dloss, i)
