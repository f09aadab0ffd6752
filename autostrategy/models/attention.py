"""Causal attention in plain ops, shared by the language models."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F


def causal_attention(q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, window: int | None = None) -> paddle.Tensor:
    """Attend over [batch, heads, seq, dim] inputs and return [batch, seq, heads * dim].

    With a `window`, a token sees that many, itself included.
    """
    batch, heads, seq, dim = q.shape
    hidden = paddle.triu(paddle.full([seq, seq], float("-inf"), q.dtype), diagonal=1)
    if window is not None and window < seq:
        hidden = hidden + paddle.tril(paddle.full([seq, seq], float("-inf"), q.dtype), diagonal=-window)
    scores = paddle.matmul(q, k, transpose_y=True) * dim**-0.5 + hidden
    mixed = paddle.matmul(F.softmax(scores, axis=-1), v)
    return mixed.transpose([0, 2, 1, 3]).reshape([batch, seq, heads * v.shape[-1]])
