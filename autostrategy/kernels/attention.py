"""Softmax, and attention that holds the scores of only a few queries at a time.

Attention's arrays are [batch, heads, seq, dim] at any strides that leave the last axis contiguous, so a
transpose or the split of a fused projection can be passed as a view. Outputs must not overlap inputs.
Keys and values may have fewer heads than the queries; each then serves a run of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autostrategy.kernels.dropout import hash_keys, is_kept
from autostrategy.kernels.jit.declare import Draws, In2, Out2, Part, Strided4, Work, helper, inline, kernel
from autostrategy.kernels.jit.parts import Split
from autostrategy.kernels.jit.vector import LANES, Pointer, at, if_less, lane_sum, load, load_or, store
from autostrategy.kernels.row_steps import copy_row, dot, largest, normalize, pull_back
from autostrategy.kernels.threads import by_rows, split
from autostrategy.kernels.tiles import pack, pack_transposed, padded, product
from autostrategy.kernels.views import FLOAT32, rows, shaped, strided, writable
from autostrategy.kernels.windows import fill

# Queries taken at once. Fewer would skip more of a causal mask, but make the key gradients' products shallow.
_QUERIES = 32
_VANISHES = 104  # a score that far below its row's largest has a weight of exactly 0 in float32
_ABSENT = (0, 0, 0, 0, 0, FLOAT32)

# One head's [seq, dim] matrix: its first element and its row stride.
Matrix = tuple[Pointer, int]


def softmax(out: np.ndarray, x: np.ndarray) -> None:
    """Over the last axis. -inf gives exactly 0, and a row of nothing else gives NaN."""
    by_rows(_softmax, rows(out, x))


def softmax_grad(dx: np.ndarray, y: np.ndarray, dy: np.ndarray) -> None:
    """`y` is the softmax's output."""
    by_rows(_softmax_grad, rows(dx, y, dy))


class Scoring(NamedTuple):
    """The scores are where(shown, q @ k.T * scale, 0) + mask. Their softmax is dropped out as `dropout` would do it."""

    scale: float
    mask: np.ndarray | None = None
    shown: np.ndarray | None = None  # of ones and zeros
    rate: float = 0.0
    seed: int = 0


def attention(out: np.ndarray, lse: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring) -> None:
    """out = softmax(scores) @ v, and lse [batch, heads, queries] each row's log-sum-exp."""
    writable(out)
    _run(_attention, [q], [k], [v], [out], lse, scoring, _heads(q, k))


def attention_grad(
    dq: np.ndarray,
    dk: np.ndarray,
    dv: np.ndarray,
    dmask: np.ndarray | None,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    lse: np.ndarray,
    dout: np.ndarray,
    scoring: Scoring,
) -> None:
    """The gradients of `attention`. Whole rows of probabilities are rebuilt from `lse`, so its result is not needed."""
    writable(dq, dk, dv)
    parts, scores = _heads(q, k), (*q.shape[:3], k.shape[2])
    # Heads share the mask, so each thread sums its gradient apart.
    sums = np.zeros((parts.parts, *(() if dmask is None else dmask.shape)), FLOAT32)
    trained = _like_scores(None if dmask is None else sums[0], scores), sums[0].size
    _run(_attention_grad, [q, dq], [k, dk], [v, dv], [dout], lse, scoring, parts, *trained)
    if dmask is not None:
        with np.errstate(all="ignore"):
            dmask[...] = sums.sum(0)


def _heads(q: np.ndarray, k: np.ndarray) -> Split:
    """Those of the whole batch. One thread has all that share their keys."""
    return split(q.shape[0] * q.shape[1], q.size * k.shape[2] // 16, max(q.shape[1] // max(k.shape[1], 1), 1))


def _like_scores(array: np.ndarray | None, scores: tuple[int, ...]) -> Strided4:
    return _ABSENT if array is None else strided(np.broadcast_to(array, scores), *scores)


def _run(
    function: Callable[..., None],
    like_q: list[np.ndarray],
    like_k: list[np.ndarray],
    like_v: list[np.ndarray],
    like_out: list[np.ndarray],
    lse: np.ndarray,
    scoring: Scoring,
    *more: Any,
) -> None:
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
    masks = np.zeros(keys, np.float32) if scoring.mask is None else scoring.mask, scoring.shown
    arrays += (_like_scores(mask, (batch, heads, queries, keys)) for mask in masks)
    lse = shaped(lse, batch * heads, queries)
    size = (max(dim, v_dim) + LANES) * (5 * (keys + LANES) + 4 * _QUERIES) + (2 * _QUERIES + 1) * (keys + 2 * LANES)
    draws = hash_keys(scoring.seed, scoring.rate) if scoring.rate else (0, 0, 0)
    numbers = heads, group, keys, dim, v_dim, scoring.scale, draws, 1 / (1 - scoring.rate)
    function(*arrays, lse, size, *numbers, *more)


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
        pull_back(at(dx, i * n), at(y, i * n), at(dy, i * n), n)


@inline
def _head(array: Strided4, index: int, heads: int) -> Matrix:
    return at(array[0], index // heads * array[1] + index % heads * array[2]), array[3]


@inline
def _row(matrix: Matrix, i: int) -> Pointer:
    return at(matrix[0], i * matrix[1])


@inline
def _product(
    out: Matrix, left: Matrix, transposed: bool, right: Matrix, sizes: tuple[int, int, int], beta: float
) -> None:
    product(out, (left[0], 1, left[1]) if transposed else (left[0], left[1], 1), right, sizes, beta)


@inline
def _from(matrix: Matrix, i: int, j: int) -> Matrix:
    return at(_row(matrix, i), j), matrix[1]


@helper
def _copy(target: Matrix, source: Matrix, count: int, n: int) -> None:
    """Products read their left operand, and keep their sums, in float32."""
    for i in range(count):
        copy_row(_row(target, i), _row(source, i), n)


@helper
def _longest(matrix: Matrix, count: int, n: int) -> np.float32:
    """The largest norm of a row, or NaN if one is not finite."""
    top = check = np.float32(0)
    for i in range(count):
        square = dot(_row(matrix, i), _row(matrix, i), n)
        top, check = max(top, square), check + (square - square)
    return np.sqrt(top) + check


@inline
def _has_any(row: Pointer, j: int, keys: int, least: float) -> bool:
    return lane_sum(if_less(load_or(row, j, keys, -np.inf), least, 0, 1)) > 0


@helper
def _visible(mask: Matrix, count: int, keys: int, bound: float) -> tuple[int, int]:
    """The first key, at a whole vector, and the number of those outside which all these queries' weights are exactly 0.

    No product exceeds `bound`. Unless that is finite no key is skipped, as a mask does not hide an overflow.
    """
    if not np.isfinite(bound):
        return 0, keys
    first, stop = keys, 0
    for i in range(count if mask[1] else 1):
        row = _row(mask, i)
        least = largest(row, keys) - np.float32(2) * bound - np.float32(_VANISHES)
        for j in range(0, first, LANES):
            if _has_any(row, j, keys, least):
                first = j
                break
        for j in range(padded(keys) - LANES, stop - 1, -LANES):
            if _has_any(row, j, keys, least):
                stop = min(j + LANES, keys)
                break
    return first, stop - first


@helper
def _scores(
    out: Matrix,
    q: Matrix,
    k_turned: Matrix,
    mask: Matrix,
    shown: Matrix,
    is_cut: bool,
    count: int,
    seen: int,
    scale: float,
) -> None:
    _product(out, q, False, k_turned, (count, padded(seen), k_turned[1]), 0)
    for i in range(count):
        row = _row(out, i)
        for j in range(0, seen, LANES):
            score = load(row, j, seen)
            if is_cut:
                score = if_less(0, load(_row(shown, i), j, seen), score, 0)
            store(row, j, padded(seen), score * scale + load(_row(mask, i), j, seen))


@helper
def _draw(factors: Pointer, n: int, position: int, draws: Draws, factor: float) -> None:
    for j in range(n):
        factors[j] = factor if is_kept(draws[0] + position + j, draws[1], draws[2]) else np.float32(0)


@inline
def _times(row: Pointer, factors: Pointer, n: int) -> None:
    for j in range(0, n, LANES):
        store(row, j, padded(n), load(row, j, n) * load(factors, j, n))


@kernel
def _attention(
    qs: Strided4,
    ks: Strided4,
    vs: Strided4,
    outs: Strided4,
    masks: Strided4,
    showns: Strided4,
    lse: Out2,
    work: Work,
    heads: int,
    group: int,
    keys: int,
    dim: int,
    v_dim: int,
    scale: float,
    draws: Draws,
    factor: float,
    part: Part,
) -> None:
    queries, slot = lse.shape[1], padded(max(dim, v_dim)) * padded(keys)
    k_turned, v_packed = at(work, 0), at(work, slot)
    p = (at(work, 2 * slot), padded(keys) + LANES)
    factors, reach = _row(p, _QUERIES), np.float32(0)
    own = (_row(p, _QUERIES + 1), padded(max(dim, v_dim)))  # the queries, and then their results
    for h in range(part[0], part[1]):
        kv, kv_heads = h // group, heads // group
        q, k, v = _head(qs, h, heads), _head(ks, kv, kv_heads), _head(vs, kv, kv_heads)
        out, mask, shown = _head(outs, h, heads), _head(masks, h, heads), _head(showns, h, heads)
        if h % group == 0:
            pack_transposed(k_turned, k[0], k[1], dim, keys)
            pack(v_packed, v[0], v[1], keys, v_dim)
            reach = _longest(k, keys, dim) * abs(scale) + np.float32(0) * _longest(v, keys, v_dim)
        bound = _longest(q, queries, dim) * reach
        for i in range(0, queries, _QUERIES):
            count = min(_QUERIES, queries - i)
            low, seen = _visible(_from(mask, i, 0), count, keys, bound)
            own_keys = (at(k_turned, low * dim), dim)
            _copy(own, _from(q, i, 0), count, dim)
            _scores(p, own, own_keys, _from(mask, i, low), _from(shown, i, low), showns[4] != 0, count, seen, scale)
            for r in range(count):
                top = largest(_row(p, r), seen)
                lse[h, i + r] = top + np.log(normalize(_row(p, r), _row(p, r), seen, top))
                if draws[2]:
                    _draw(factors, seen, (h * queries + i + r) * keys + low, draws, factor)
                    _times(_row(p, r), factors, seen)
            _product(own, p, False, (at(v_packed, low * LANES), keys), (count, v_dim, seen), 0)
            _copy(_from(out, i, 0), own, count, v_dim)


@helper
def _to_products(
    ds: Pointer, dmask: Pointer, is_trained: bool, shown: Pointer, is_cut: bool, n: int, scale: float
) -> None:
    """From a row of the scores' gradient to the products', adding to the mask's on the way."""
    for j in range(0, n, LANES):
        grad = load(ds, j, n)
        if is_trained:
            store(dmask, j, n, load(dmask, j, n) + grad)
        if is_cut:
            grad = if_less(0, load(shown, j, n), grad, 0)
        store(ds, j, padded(n), grad * scale)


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
    showns: Strided4,
    lse: In2,
    work: Work,
    heads: int,
    group: int,
    keys: int,
    dim: int,
    v_dim: int,
    scale: float,
    draws: Draws,
    factor: float,
    part: Part,
    dmasks: Strided4,
    dmask_size: int,
) -> None:
    dmasks = (at(dmasks[0], part[2] * dmask_size), dmasks[1], dmasks[2], dmasks[3], dmasks[4])
    queries, slot = lse.shape[1], padded(max(dim, v_dim)) * padded(keys)
    k_turned, v_turned, k_packed = at(work, 0), at(work, slot), at(work, 2 * slot)
    dk, dv = (at(work, 3 * slot), padded(dim)), (at(work, 4 * slot), padded(v_dim))
    p = (at(work, 5 * slot), padded(keys) + LANES)
    ds = _from(p, _QUERIES, 0)
    factors, panels, reach = _row(ds, _QUERIES), _row(ds, _QUERIES + 1), np.float32(0)
    width = padded(max(dim, v_dim))
    q_rows, dq_rows = (at(panels, _QUERIES * width), width), (at(panels, 2 * _QUERIES * width), width)
    dout_rows = (at(panels, 3 * _QUERIES * width), width)
    is_cut, is_trained = showns[4] != 0, dmasks[4] != 0
    for h in range(part[0], part[1]):
        kv, kv_heads = h // group, heads // group
        q, k, v = _head(qs, h, heads), _head(ks, kv, kv_heads), _head(vs, kv, kv_heads)
        mask, shown, dmask = _head(masks, h, heads), _head(showns, h, heads), _head(dmasks, h, heads)
        dq, dout, shifts = _head(dqs, h, heads), _head(douts, h, heads), at(lse, h * queries)
        if h % group == 0:
            pack_transposed(k_turned, k[0], k[1], dim, keys)
            pack_transposed(v_turned, v[0], v[1], v_dim, keys)
            pack(k_packed, k[0], k[1], keys, dim)
            fill(dk[0], keys * dk[1], 0)
            fill(dv[0], keys * dv[1], 0)
            reach = _longest(k, keys, dim) * abs(scale) + np.float32(0) * _longest(v, keys, v_dim)
        bound = _longest(q, queries, dim) * reach + np.float32(0) * _longest(dout, queries, v_dim)
        for i in range(queries):
            bound += shifts[i] - shifts[i]
        for i in range(0, queries, _QUERIES):
            count = min(_QUERIES, queries - i)
            low, seen = _visible(_from(mask, i, 0), count, keys, bound)
            own_keys, own_values = (at(k_turned, low * dim), dim), (at(v_turned, low * v_dim), v_dim)
            own_shown, own_dmask = _from(shown, i, low), _from(dmask, i, low)
            _copy(q_rows, _from(q, i, 0), count, dim)
            _copy(dout_rows, _from(dout, i, 0), count, v_dim)
            _scores(p, q_rows, own_keys, _from(mask, i, low), own_shown, is_cut, count, seen, scale)
            _product(ds, dout_rows, False, own_values, (count, padded(seen), v_dim), 0)
            for r in range(count):
                weights, grads = _row(p, r), _row(ds, r)
                # Normalized afresh: under a mask such as -1e9, lse has lost the logarithm to rounding.
                normalize(weights, weights, seen, shifts[i + r])
                if draws[2]:
                    _draw(factors, seen, (h * queries + i + r) * keys + low, draws, factor)
                    _times(grads, factors, seen)
                pull_back(grads, weights, grads, seen)
                _to_products(grads, _row(own_dmask, r), is_trained, _row(own_shown, r), is_cut, seen, scale)
                if draws[2]:
                    _times(weights, factors, seen)
            _product(dq_rows, ds, False, (at(k_packed, low * LANES), keys), (count, dim, seen), 0)
            _copy(_from(dq, i, 0), dq_rows, count, dim)
            pack(panels, dout_rows[0], width, count, v_dim)
            _product(_from(dv, low, 0), p, True, (panels, count), (seen, v_dim, count), 1)
            pack(panels, q_rows[0], width, count, dim)
            _product(_from(dk, low, 0), ds, True, (panels, count), (seen, dim, count), 1)
        if h % group == group - 1:
            _copy(_head(dks, kv, kv_heads), dk, keys, dim)
            _copy(_head(dvs, kv, kv_heads), dv, keys, v_dim)
