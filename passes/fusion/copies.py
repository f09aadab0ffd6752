"""Transposes, concatenations and splits of large tensors, and their gradients, on all threads."""

from itertools import accumulate
from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.graph import Op, Value
from autostrategy.graph.ir import flatten

from .base import KernelFusion, Match, is_dense, is_large
from .kernel import kernel
from .patterns import number, op


def _parts(op: Op, whole: np.ndarray, parts: Any) -> list[np.ndarray]:
    axis = op.attrs["axis"]
    return np.split(whole, list(accumulate(part.shape[axis] for part in parts[:-1])), axis)


def _concat(op: Op, out: np.ndarray, *given: np.ndarray) -> None:
    for pair in zip(_parts(op, out, given), given):
        kernels.broadcasting.copy(*pair)


def _split(op: Op, *given: np.ndarray) -> None:
    for pair in zip(given, _parts(op, given[-1], given[:-1])):
        kernels.broadcasting.copy(*pair)


_TRANSPOSE = kernel("fused_transpose", lambda op, out, x: kernels.broadcasting.copy(out, x.transpose(op.attrs["perm"])))
_CONCAT, _SPLIT = kernel("fused_concat", _concat), kernel("fused_split", _split)


def _to_transpose(match: Match) -> Op | None:
    x, root = match["x"], match.root
    if not is_dense(x) or not is_large(x):
        return None
    perm = [axis % len(x.shape) for axis in root.attrs["perm"]]
    return match.fused(_TRANSPOSE, [x], perm=tuple(perm if root.kind == "transpose" else np.argsort(perm).tolist()))


def _has_large_parts(whole: Value, count: int) -> bool:
    """Each takes a call of its own."""
    return is_large(whole, count // 2)


def _to_concat(match: Match) -> Op | None:
    (parts, axis), whole = match.root.args, match.root.result
    if not is_dense(*parts) or not _has_large_parts(whole, len(parts)) or not number()(axis):
        return None
    return match.fused(_CONCAT, parts, axis=int(axis.value))


def _to_split(match: Match) -> Op | None:
    whole, axis, parts = match["x"], match.root.args[-1], list(flatten(match.root.outs))
    if not is_dense(whole, *parts) or not _has_large_parts(whole, len(parts)) or not number()(axis):
        return None
    return match.fused(_SPLIT, [whole], parts, axis=int(axis.value))


@register_pass("fuse_copies")
class FuseCopies(KernelFusion):
    phase = "fuse"
    after = ("fused_residuals",)
    rules = (
        (op("transpose transpose_grad", "x"), _to_transpose),
        (op("concat"), _to_concat),
        (op("split split_with_num", "x"), _to_split),
        (op("concat_grad", "parts", "x"), _to_split),
    )
