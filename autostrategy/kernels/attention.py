"""Softmax, and attention that holds the scores of only a few queries at a time.

Attention's arrays are [batch, heads, seq, dim] at any strides that leave the last axis contiguous, so a
transpose or the split of a fused projection can be passed as a view. Outputs must not overlap inputs.
Keys and values may have fewer heads than the queries; each then serves a run of them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from autostrategy.kernels.jit.declare import In2, Out1, Out2, Strided4, helper, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, at, if_less, lane_sum, load, load_or, pointer, splat, store
from autostrategy.kernels.softmax import dot, largest, normalize, pull_back
from autostrategy.kernels.threads import by_rows, scratch, spread
from autostrategy.kernels.tiles import multiply, pack, pack_transposed, padded
from autostrategy.kernels.views import rows, shaped, strided, writable

# Queries taken at once. Fewer would skip more of a causal mask, but make the key gradients' products shallow.
_QUERIES = 32

# One head's [seq, dim] matrix: its first element and its row stride.
Matrix = tuple[Pointer, int]


def softmax(out: np.ndarray, x: np.ndarray) -> None:
    """Over the last axis. -inf gives exactly 0, and a row of nothing else gives NaN."""
    by_rows(_softmax, rows(out, x))


def softmax_grad(dx: np.ndarray, y: np.ndarray, dy: np.ndarray) -> None:
    """`y` is the softmax's output."""
    by_rows(_softmax_grad, rows(dx, y, dy))


def attention(
    out: np.ndarray,
    lse: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None,
    scale: float,
) -> None:
    """out = softmax(q @ k.T * scale + mask) @ v, and lse [batch, heads, queries] each row's log-sum-exp."""
    writable(out)
    _run(_attention, [q], [k], [v], [out], lse, mask, scale)


def attention_grad(
    dq: np.ndarray,
    dk: np.ndarray,
    dv: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None,
    out: np.ndarray | None,
    lse: np.ndarray,
    dout: np.ndarray,
    scale: float,
) -> None:
    """The gradients of `attention`, given its results. The mask gets none.

    Whole rows of probabilities are rebuilt from `lse`, so `out` is not read and need not be kept.
    """
    writable(dq, dk, dv)
    _run(_attention_grad, [q, dq], [k, dk], [v, dv], [dout], lse, mask, scale)


def _run(
    function: Callable[..., None],
    like_q: list[np.ndarray],
    like_k: list[np.ndarray],
    like_v: list[np.ndarray],
    like_out: list[np.ndarray],
    lse: np.ndarray,
    mask: np.ndarray | None,
    scale: float,
) -> None:
    """Check the shapes, and spread the heads of the whole batch over the threads."""
    batch, heads, queries, dim = like_q[0].shape
    kv_heads, keys, v_dim = like_v[0].shape[1:]
    group = heads // kv_heads if kv_heads else 1
    if group * kv_heads != heads:
        raise ValueError(f"{kv_heads} heads of keys cannot serve {heads} heads of queries")
    if keys == 0:
        raise ValueError("attention needs at least one key")
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, v_dim), (heads, queries, v_dim)]
    kinds = zip((like_q, like_k, like_v, like_out), shapes)
    arrays = [strided(array, batch, *shape) for kind, shape in kinds for array in kind]
    scores = (batch, heads, queries, keys)
    added = np.broadcast_to(np.zeros(keys, np.float32) if mask is None else mask, scores)
    arrays.append(strided(added, *scores))
    lse = shaped(lse, batch * heads, queries)
    size = (max(dim, v_dim) + LANES) * (3 * (keys + LANES) + _QUERIES) + 2 * _QUERIES * (keys + 2 * LANES)

    def task(start: int, stop: int) -> None:
        function(*arrays, lse[start:stop], scratch(size), start, heads, group, keys, dim, v_dim, scale)

    spread(task, batch * heads, lse.size * keys * dim // 16, max(group, 1))


@kernel
def _softmax(out: Out2, x: In2) -> None:
    count, n = x.shape
    for i in range(count):
        row = at(x, i * n)
        normalize(at(out, i * n), row, n, largest(row, n))


@kernel
def _softmax_grad(dx: Out2, y: In2, dy: In2) -> None:
    count, n = y.shape
    for i in range(count):
        pull_back(at(dx, i * n), at(y, i * n), at(dy, i * n), n, np.float32(1))


@inline
def _head(array: Strided4, index: int, heads: int) -> Matrix:
    return at(pointer(array[0]), index // heads * array[1] + index % heads * array[2]), array[3]


@inline
def _row(matrix: Matrix, i: int) -> Pointer:
    return at(matrix[0], i * matrix[1])


@inline
def _product(
    out: Matrix, left: Matrix, transposed: bool, right: Matrix, sizes: tuple[int, int, int], beta: float
) -> None:
    strides = (left[0], 1, left[1]) if transposed else (left[0], left[1], 1)
    multiply(out, strides, right, sizes, np.float32(beta), out[0], np.bool_(False))


@helper
def _squared_norm(matrix: Matrix, count: int, n: int) -> np.float32:
    total = splat(0)
    for i in range(count):
        row = splat(0)
        for j in range(0, n, LANES):
            value = load(_row(matrix, i), j, n)
            row += value * value
        total += row
    return lane_sum(total)


@helper
def _visible(mask: Matrix, count: int, keys: int) -> int:
    """A number of keys after which all `count` rows of the mask hold only -inf."""
    stop = 1
    for i in range(count - 1, -1, -1):
        for j in range(padded(keys) - LANES, stop - 1 - LANES, -LANES):
            lanes = load_or(_row(mask, i), j, keys, -np.inf)
            if lane_sum(if_less(lanes, np.finfo(np.float32).min, 0, 1)) > 0:
                stop = max(stop, min(j + LANES, keys))
                break
    return stop


@helper
def _scores(out: Matrix, q: Matrix, k_turned: Matrix, mask: Matrix, count: int, seen: int, scale: float) -> None:
    _product(out, q, False, k_turned, (count, padded(seen), k_turned[1]), 0)
    for i in range(count):
        row = _row(out, i)
        for j in range(0, seen, LANES):
            store(row, j, seen, load(row, j, seen) * scale + load(_row(mask, i), j, seen))


@kernel
def _attention(
    qs: Strided4,
    ks: Strided4,
    vs: Strided4,
    outs: Strided4,
    masks: Strided4,
    lse: Out2,
    work: Out1,
    first: int,
    heads: int,
    group: int,
    keys: int,
    dim: int,
    v_dim: int,
    scale: float,
) -> None:
    queries, slot = lse.shape[1], padded(max(dim, v_dim)) * padded(keys)
    k_turned, v_packed = (at(work, 0), dim), (at(work, slot), keys)
    p = (at(work, 2 * slot), padded(keys) + LANES)
    for h in range(first, first + len(lse)):
        kv, kv_heads = h // group, heads // group
        q, k, v = _head(qs, h, heads), _head(ks, kv, kv_heads), _head(vs, kv, kv_heads)
        out, mask = _head(outs, h, heads), _head(masks, h, heads)
        if h % group == 0:
            pack_transposed(k_turned[0], k[0], k[1], dim, keys)
            pack(v_packed[0], v[0], v[1], keys, v_dim)
        # Skipping masked keys is exact unless a product with them is inf or NaN, which no mask hides.
        bound = _squared_norm(q, queries, dim) + _squared_norm(k, keys, dim) + _squared_norm(v, keys, v_dim)
        may_skip = np.isfinite(bound * scale)
        for i in range(0, queries, _QUERIES):
            count, block_mask = min(_QUERIES, queries - i), (_row(mask, i), mask[1])
            seen = _visible(block_mask, count, keys) if may_skip else keys
            _scores(p, (_row(q, i), q[1]), k_turned, block_mask, count, seen, scale)
            for r in range(count):
                top = largest(_row(p, r), seen)
                lse[h - first, i + r] = top + np.log(normalize(_row(p, r), _row(p, r), seen, top))
            _product((_row(out, i), out[1]), p, False, v_packed, (count, v_dim, seen), 0)


@helper
def _clear(matrix: Matrix, count: int, n: int) -> None:
    for i in range(count):
        for j in range(0, n, LANES):
            store(_row(matrix, i), j, n, splat(0))


@kernel
def _attention_grad(
    qs: Strided4,
    dqs: Strided4,
    ks: Strided4,
    dks: Strided4,
    vs: Strided4,
    dvs: Strided4,
    douts: Strided4,
    masks: Strided4,
    lse: In2,
    work: Out1,
    first: int,
    heads: int,
    group: int,
    keys: int,
    dim: int,
    v_dim: int,
    scale: float,
) -> None:
    queries, slot = lse.shape[1], padded(max(dim, v_dim)) * padded(keys)
    k_turned, v_turned, k_packed = (at(work, 0), dim), (at(work, slot), v_dim), (at(work, 2 * slot), keys)
    p = (at(work, 3 * slot), padded(keys) + LANES)
    ds = (_row(p, _QUERIES), p[1])
    panels = _row(ds, _QUERIES)
    for h in range(first, first + len(lse)):
        kv, kv_heads = h // group, heads // group
        q, k, v = _head(qs, h, heads), _head(ks, kv, kv_heads), _head(vs, kv, kv_heads)
        dq, dk, dv = _head(dqs, h, heads), _head(dks, kv, kv_heads), _head(dvs, kv, kv_heads)
        dout, mask, shifts = _head(douts, h, heads), _head(masks, h, heads), at(lse, (h - first) * queries)
        if h % group == 0:
            pack_transposed(k_turned[0], k[0], k[1], dim, keys)
            pack_transposed(v_turned[0], v[0], v[1], v_dim, keys)
            pack(k_packed[0], k[0], k[1], keys, dim)
            _clear(dk, keys, dim)
            _clear(dv, keys, v_dim)
        bound = _squared_norm(q, queries, dim) + _squared_norm(k, keys, dim) + _squared_norm(v, keys, v_dim)
        bound += _squared_norm(dout, queries, v_dim) + dot(shifts, shifts, queries)
        may_skip = np.isfinite(bound * scale)
        for i in range(0, queries, _QUERIES):
            count, block_mask = min(_QUERIES, queries - i), (_row(mask, i), mask[1])
            seen = _visible(block_mask, count, keys) if may_skip else keys
            _scores(p, (_row(q, i), q[1]), k_turned, block_mask, count, seen, scale)
            _product(ds, (_row(dout, i), dout[1]), False, v_turned, (count, padded(seen), v_dim), 0)
            for r in range(count):
                # Normalized afresh: under a mask such as -1e9, lse has lost the logarithm to rounding.
                normalize(_row(p, r), _row(p, r), seen, shifts[i + r])
                pull_back(_row(ds, r), _row(p, r), _row(ds, r), seen, scale)
            _product((_row(dq, i), dq[1]), ds, False, k_packed, (count, dim, seen), 0)
            pack(panels, _row(dout, i), dout[1], count, v_dim)
            _product(dv, p, True, (panels, count), (seen, v_dim, count), 1)
            pack(panels, _row(q, i), q[1], count, dim)
            _product(dk, ds, True, (panels, count), (seen, dim, count), 1)
