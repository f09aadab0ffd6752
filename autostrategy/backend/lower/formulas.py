"""Paddle's fused GPU ops as plain ones, for a device that has no kernel for them.

A formula takes the op's operands and attributes. It gives the op's first results, with None for one that only the
kernel's gradient reads. As in the kernels, low-precision operands are widened, and only the result is rounded.
"""

import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn import functional

from autostrategy.backend import tensors
from autostrategy.graph import Op
from autostrategy.graph.dtypes import LOW_PRECISION

_BY_HEAD = [0, 2, 1, 3]
_EAGER_CAUSAL = -1e4  # what eager Paddle adds to the scores of later keys on a CPU
_HIDDEN = -1e30


def formula_for(op: Op) -> Callable[..., Any] | None:
    """None where this process's device runs the op itself, or where the op is used in a way that has no formula."""
    if op.primitive or op.kind not in KINDS or op.attrs.get("return_softmax"):
        return None
    if tensors.has_kernel(op.kind, "float16") or tensors.has_kernel(op.kind, op.args[0].dtype):
        return None
    return None if op.kind == "memory_efficient_attention" and any(op.args[4:8]) else _FORMULAS[op.kind]


def _wide(x: Any) -> Any:
    return x.cast("float32") if tensors.dtype_name(x.dtype) in LOW_PRECISION else x


def _as(x: Any, like: Any) -> Any:
    return x if x.dtype == like.dtype else x.cast(like.dtype)


def _places(x: Any, axis: int) -> Any:
    return paddle.arange(x.shape[axis] if x.shape[axis] >= 0 else paddle.shape(x)[axis], dtype="int32")


def rms_norm(x: Any, scale: Any, normalized_shape: list[int], epsilon: float) -> Any:
    wide, axes = _wide(x), list(range(-len(normalized_shape), 0))
    inverse = paddle.rsqrt(wide.pow(2).mean(axes, keepdim=True) + epsilon)
    out = wide * inverse
    return _as(out if scale is None else out * _as(scale, out), x), inverse.squeeze(axes)


def _rotary(
    q: Any,
    k: Any,
    v: Any,
    sin: Any,
    cos: Any,
    position_ids: Any,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> Any:
    """What Paddle calls the NeoX style turns neighbouring features. The other turns feature i with i + half."""
    dim, places = q.shape[3], _places(q, 0 if time_major else 1)
    if sin is None or cos is None:
        rates = paddle.exp(paddle.arange(0, dim, 2, dtype="float32") * (-math.log(rotary_emb_base) / dim))
        angles = (places.cast("float32").unsqueeze(1) * rates).repeat_interleave(2, 1)
        sin, cos = angles.sin(), angles.cos()

    def at_positions(table: Any) -> Any:
        if position_ids is not None:
            table = functional.embedding(position_ids, _wide(table).reshape([-1, dim]))
        else:
            table = _wide(table).unsqueeze(0) if table.ndim == 2 else _wide(table).flatten(2)
            table = paddle.index_select(table, places, 1)
        return (table.transpose([1, 0, 2]) if time_major else table).unsqueeze(2)

    sin, cos = at_positions(sin), at_positions(cos)

    def turned(x: Any) -> Any:
        wide = _wide(x)
        if use_neox_rotary_style:
            first, second = paddle.unbind(wide.reshape([0, 0, 0, dim // 2, 2]), 4)
            partner = paddle.stack([-second, first], 4).flatten(3)
        else:
            first, second = paddle.split(wide, 2, 3)
            partner = paddle.concat([-second, first], 3)
        return _as(wide * _as(cos, wide) + partner * _as(sin, wide), x)

    return [turned(x) for x in (q, k, v) if x is not None]


def _attend(
    q: Any, k: Any, v: Any, dropout: float, scale: float = 0, causal: bool = False, bias: Any = None, hidden: Any = None
) -> Any:
    """Over [batch, seq, heads, dim]. A query from which all keys are `hidden` gives zeros."""
    like, dim = q, q.shape[3]
    q, k, v = (_wide(x).transpose(_BY_HEAD) for x in (q, _per_query(k, 2, q), _per_query(v, 2, q)))
    scores = paddle.matmul(q * (scale or dim**-0.5), k, transpose_y=True)
    if bias is not None:
        scores = scores + _as(bias, scores)
    if causal:
        scores = scores + paddle.triu(paddle.full_like(scores, _EAGER_CAUSAL), 1)
    if hidden is not None:
        scores = scores + _as(hidden, scores) * _HIDDEN
    weights = functional.softmax(scores)
    out = paddle.matmul(functional.dropout(weights, dropout) if dropout else weights, v)
    if hidden is not None:
        out = out * (1 - _as(hidden, out).min(-1, keepdim=True))
    # The kernel pads the log of each row's sum to whole tiles.
    log_sums = functional.pad(paddle.logsumexp(scores, -1).cast("float32"), [0, 0, 0, 0, 0, -q.shape[2] % 128])
    return _as(out.transpose(_BY_HEAD), like), None, log_sums


def _per_query(x: Any, axis: int, q: Any) -> Any:
    """Repeat what a group of query heads shares."""
    heads = q.shape[2]
    if min(heads, x.shape[axis]) < 0:  # as in an export for any batch size
        return paddle.index_select(x, _places(q, 2) * (_places(x, axis).max() + 1) // (_places(q, 2).max() + 1), axis)
    if x.shape[axis] in (1, heads):
        return x
    copies = [-1] * (axis + 1) + [heads // x.shape[axis]] + [-1] * (x.ndim - axis - 1)
    return x.unsqueeze(axis + 1).expand(copies).flatten(axis, axis + 1)


def _future(q: Any, k: Any) -> Any:
    """In flash attention the last query sees the last key, also where there are more keys than queries."""
    rows, columns = _places(q, 1), _places(k, 1)
    return columns - columns.max() > (rows - rows.max()).unsqueeze(1)


def _flash(
    q: Any, k: Any, v: Any, _: Any, mask: Any, dropout: float, causal: bool, is_test: bool, **unused: Any
) -> Any:
    rate = 0.0 if is_test else dropout
    if causal and q.shape[1] != k.shape[1]:
        return _attend(q, k, v, rate, bias=mask, hidden=_future(q, k))
    return _attend(q, k, v, rate, causal=causal, bias=mask)


def _efficient(
    q: Any, k: Any, v: Any, bias: Any, *unused: Any, causal: bool, dropout_p: float, scale: float, is_test: bool
) -> Any:
    return _attend(q, k, v, 0.0 if is_test else dropout_p, max(scale, 0), causal, bias)[:1]


def _flashmask(
    q: Any, k: Any, v: Any, bounds: Any, _: Any, dropout: float, causal: bool, is_test: bool, **unused: Any
) -> Any:
    """`bounds` gives, for each key, the starts and ends of the runs of queries that do not see it."""
    rows = _places(q, 1).unsqueeze(1)
    edges = [edge.unsqueeze(2) for edge in paddle.unbind(_per_query(bounds, 1, q), 3)]
    hidden = rows >= edges[0]
    if len(edges) == (2 if causal else 4):
        hidden &= rows < edges[1]
    if causal:
        hidden |= _future(q, k)
    else:
        hidden |= rows < edges[1] if len(edges) == 2 else (rows >= edges[2]) & (rows < edges[3])
    return _attend(q, k, v, 0.0 if is_test else dropout, hidden=hidden)


def _sequences(x: Any, offsets: Any, stride: Any) -> tuple[Any, Any]:
    """For each token, its sequence and how far it is from that one's end. Padding lies at or after the end."""
    places, starts, ends = _places(x, 0), _as(offsets, _places(x, 0))[:-1], _as(offsets, _places(x, 0))[1:]
    if stride is not None:
        spaced = _places(starts, 0) * _as(stride, starts)
        starts, ends = spaced, spaced + ends - starts
    numbers = (places.unsqueeze(1) >= starts).cast("int64").sum(1) - 1
    return numbers, paddle.gather(ends, numbers) - places


def _unpadded(
    q: Any, k: Any, v: Any, offsets_q: Any, offsets_k: Any, *rest: Any, stride: Any = None, **attrs: Any
) -> Any:
    """The sequences lie end to end, or with a `stride`, each at a multiple of it."""
    own, left = (part.unsqueeze(1) for part in _sequences(q, offsets_q, stride))
    keys_own, keys_left = _sequences(k, offsets_k, stride)
    hidden = (own != keys_own) | (left <= 0) | (keys_left <= 0)
    if attrs["causal"]:
        hidden |= keys_left < left
    rate = 0.0 if attrs["is_test"] else attrs["dropout"]
    q, k, v = (x.unsqueeze(0) for x in (q, k, v))
    return [_attend(q, k, v, rate, attrs["scale"], hidden=hidden)[0].squeeze(0)]


def _unpacked(qkv: Any) -> tuple[Any, Any, Any]:
    axis = qkv.ndim - 3
    q, k, v = (part.flatten(axis, axis + 1) for part in paddle.split(qkv, [qkv.shape[axis] - 2, 1, 1], axis))
    return q, k, v


def _packed(qkv: Any, *rest: Any, **attrs: Any) -> Any:
    return _flash(*_unpacked(qkv), *rest, **attrs)


def _unpadded_packed(qkv: Any, *rest: Any, varlen_padded: bool, **attrs: Any) -> Any:
    return _unpadded(*_unpacked(qkv), *rest, stride=rest[4] if varlen_padded else None, **attrs)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "rms_norm": rms_norm,
    "fused_rotary_position_embedding": _rotary,
    "flash_attn": _flash,
    "flash_attn_qkvpacked": _packed,
    "flash_attn_unpadded": _unpadded,
    "flash_attn_varlen_qkvpacked": _unpadded_packed,
    "flashmask_attention": _flashmask,
    "memory_efficient_attention": _efficient,
}
KINDS = frozenset(_FORMULAS)
