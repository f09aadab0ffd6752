"""Models that call Paddle's GPU ops, each beside the same arithmetic in ops that eager Paddle runs on a CPU."""

from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
from paddle import nn
from paddle.nn.functional.flash_attention import (
    flash_attention,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
    flash_attn_varlen_qkvpacked,
    flashmask_attention,
    sdp_kernel,
)
from parity import ATOL, RTOL, Task, assert_same_weights, eager_step, sgd, tokens, weights_of

from autostrategy import auto

ROWS, COLUMNS = np.indices((6, 6))
PAST = COLUMNS <= ROWS
X, Q, KV = (2, 6, 8), (2, 6, 4, 8), (2, 6, 2, 8)


def rms(x, scale, epsilon=1e-5):
    return x / paddle.sqrt((x * x).mean(-1, keepdim=True) + epsilon) * scale


def turned(x, sin, cos, neighbours=False):
    """The tables broadcast over [batch, seq, heads, dim]."""
    dim = x.shape[3]
    partner = np.zeros((dim, dim), "float32")
    for i in range(dim // 2):
        first, second = (2 * i, 2 * i + 1) if neighbours else (i, i + dim // 2)
        partner[second, first], partner[first, second] = -1, 1
    return x * cos + x @ paddle.to_tensor(partner) * sin


def attended(q, k, v, seen=True, scale=None):
    """`seen` broadcasts over [batch, heads, queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = paddle.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    weights = scores.exp() * paddle.to_tensor(np.asarray(seen, "float32"))
    return paddle.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True).clip(min=1e-30), v)


def one_by_one(q, k, v, spans, causal):
    out = [paddle.zeros_like(row) for row in q]
    for start, stop in spans:
        seen = PAST[: stop - start, : stop - start] if causal else True
        out[start:stop] = attended(*(x[None, start:stop] for x in (q, k, v)), seen, 0.25)[0].unbind()
    return paddle.stack(out)


def only_flash(qkv):
    with sdp_kernel(enable_mem_efficient=False):
        return flash_attn_qkvpacked(qkv)[0]


def int32(values):
    return paddle.to_tensor(np.asarray(values, "int32"))


class Pair(NamedTuple):
    """Without `plain`, eager Paddle runs `fused` itself."""

    fused: object
    plain: object
    shapes: tuple


def masked(edges, causal, seen):
    """`edges` are those of each key for the first head of the keys. The second gets them for the keys in reverse."""
    both = np.stack([edges, edges[:, ::-1]]).transpose(0, 2, 1)
    visible = np.stack([seen(*edges), seen(*edges[:, ::-1])]).repeat(2, 0) & (PAST | (not causal))
    return Pair(
        lambda *qkv: flashmask_attention(*qkv, int32([both] * 2), causal=causal),
        partial(attended, seen=visible),
        (Q, KV, KV),
    )


_EDGES = np.array([[2, 2, 4, 5, 6, 6], [4, 3, 6, 6, 6, 6], [0, 0, 0, 1, 0, 2], [0, 1, 1, 2, 3, 4]])
_POSITIONS = np.array([[0, 1, 2, 0, 1, 2], [7, 6, 5, 4, 3, 2]])
_ANGLES = (np.arange(6)[:, None] * 100.0 ** (-np.arange(0, 8, 2) / 8)).repeat(2, 1)[:, None].astype("float32")
_rope = fused.fused_rotary_position_embedding

PAIRS = {
    "rms_norm": Pair(lambda x, w: F.rms_norm(x, [8], w)[0], rms, (X, (8,))),
    "rms_norm_ext": Pair(lambda x, w: fused.fused_rms_norm_ext(x, w, 0.1)[0], partial(rms, epsilon=0.1), (X, (8,))),
    "residual_rms_norm": Pair(
        lambda x, w, b, c, r: fused.fused_rms_norm(x, w, b, 1e-5, 2, c, r)[:2],
        lambda x, w, b, c, r: (rms(x + c + r, w) + b, x + c + r),
        (X, (8,), (8,), (8,), X),
    ),
    "residual_layer_norm": Pair(
        lambda x, w, b, r: fused.fused_layer_norm(x, w, b, 1e-5, 0.5, 2, residual=r)[:2],
        lambda x, w, b, r: (F.layer_norm(x + r / 2, 8, w, b), x + r / 2),
        (X, (8,), (8,), X),
    ),
    "swiglu": Pair(F.swiglu, None, (X,)),
    "linear": Pair(partial(fused.fused_linear, transpose_weight=True), lambda x, w, b: x @ w.T + b, (X, (3, 8), (3,))),
    "rotary_halves": Pair(
        lambda q, k, s, c: _rope(q, k, None, s.detach(), c.detach(), paddle.to_tensor(_POSITIONS), False)[:2],
        lambda q, k, *tables: [
            turned(x, *(paddle.to_tensor(t.numpy()[0][_POSITIONS]) for t in tables)) for x in (q, k)
        ],
        (Q, KV, (1, 8, 1, 8), (1, 8, 1, 8)),
    ),
    "rotary_time_major": Pair(
        lambda q, s, c: _rope(q.transpose([1, 0, 2, 3]), sin=s.detach(), cos=c.detach(), time_major=True)[0],
        lambda q, *tables: turned(q, *(t.detach()[:, None] for t in tables), True).transpose([1, 0, 2, 3]),
        (Q, (6, 8), (6, 8)),
    ),
    "rotary_without_tables": Pair(
        lambda q: _rope(q, rotary_emb_base=100.0)[0],
        lambda q: turned(q, paddle.to_tensor(np.sin(_ANGLES)), paddle.to_tensor(np.cos(_ANGLES)), True),
        (Q,),
    ),
    "flash": Pair(lambda *qkv: flash_attention(*qkv, causal=True)[0], None, (Q, Q, Q)),
    "flash_shared_keys": Pair(lambda *qkv: flash_attention(*qkv)[0], attended, (Q, KV, KV)),
    "more_keys": Pair(
        lambda q, k, v: flashmask_attention(q[:, 2:], k, v, causal=True),
        lambda q, k, v: attended(q[:, 2:], k, v, PAST[2:]),
        (Q, KV, KV),
    ),
    "sdpa": Pair(partial(F.scaled_dot_product_attention, scale=0.1), None, (Q, KV, KV, (2, 4, 6, 6))),
    "sdpa_causal": Pair(lambda q, k, v: F.scaled_dot_product_attention(q[:, 2:], k, v, is_causal=True), None, (Q,) * 3),
    "packed": Pair(lambda qkv: flash_attn_qkvpacked(qkv, causal=True)[0], None, ((2, 6, 3, 2, 8),)),
    "packed_kernel": Pair(only_flash, lambda qkv: attended(*qkv.unbind(2)), ((2, 6, 3, 2, 8),)),
    "unpadded": Pair(
        lambda *qkv: flash_attn_unpadded(*qkv, int32([0, 2, 6]), int32([0, 2, 6]), 4, 4, 0.25, causal=True)[0],
        partial(one_by_one, spans=[(0, 2), (2, 6)], causal=True),
        (Q[1:], KV[1:], KV[1:]),
    ),
    "padded_packed": Pair(
        lambda qkv: flash_attn_varlen_qkvpacked(qkv, int32([0, 2, 5]), int32([0, 2, 5]), 3, 3, 0.25)[0],
        lambda qkv: one_by_one(*qkv.unbind(1), [(0, 2), (3, 6)], False),
        ((6, 3, 2, 8),),
    ),
    "documents": masked(_EDGES[:1], True, lambda start: start > ROWS),
    "causal_run": masked(_EDGES[:2], True, lambda start, end: (start > ROWS) | (end <= ROWS)),
    "both_ways": masked(_EDGES[::3], False, lambda start, end: (start > ROWS) & (end <= ROWS)),
    "two_runs": masked(_EDGES, False, lambda a, b, c, d: ((a > ROWS) | (b <= ROWS)) & ((c > ROWS) | (d <= ROWS))),
}


class Block(nn.Layer):
    def __init__(self, width, heads, attention):
        super().__init__()
        self.attention, self.dim = attention, width // heads
        self.scales = nn.ParameterList(
            [self.create_parameter([width], default_initializer=nn.initializer.Constant(1)) for _ in range(2)]
        )
        self.q, self.k, self.v, self.o = (nn.Linear(width, width // n, bias_attr=False) for n in (1, 2, 2, 1))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x, sin, cos):
        is_plain = self.attention is None
        norm = rms if is_plain else lambda x, scale: fused.fused_rms_norm_ext(x, scale)[0]
        linear = F.linear if is_plain else fused.fused_linear
        h = norm(x, self.scales[0])
        q, k, v = (y.reshape([0, 0, y.shape[2] // self.dim, self.dim]) for y in (self.q(h), self.k(h), self.v(h)))
        if is_plain:
            h = attended(turned(q, sin, cos), turned(k, sin, cos), v, np.tri(x.shape[1]))
        else:
            h = self.attention(*_rope(q, k, None, sin, cos, use_neox_rotary_style=False)[:2], v)
        x = x + self.o(h.flatten(2))
        h = F.swiglu(linear(norm(x, self.scales[1]), self.up.weight, self.up.bias))
        return x + linear(h, self.down.weight, self.down.bias)


class Decoder(nn.Layer):
    """Without an `attention`, it uses none of the GPU's ops."""

    def __init__(self, attention=None, width=32, heads=4, depth=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, width), nn.Linear(width, 32)
        self.blocks = nn.LayerList([Block(width, heads, attention) for _ in range(depth)])

    def forward(self, ids):
        x, dim = self.embedding(ids), self.blocks[0].dim
        angles = paddle.arange(ids.shape[1] * dim, dtype="float32").reshape([1, -1, 1, dim])
        for block in self.blocks:
            x = block(x, angles.sin().astype(x.dtype), angles.cos().astype(x.dtype))
        return self.head(x).astype("float32")


def one_document(q, k, v, **options):
    return flashmask_attention(q, k, v, paddle.full([q.shape[0], 1, q.shape[1], 1], q.shape[1], "int32"), **options)


def end_to_end(q, k, v, **options):
    batch, length = q.shape[:2]
    offsets = paddle.arange(batch + 1, dtype="int32") * length
    parts = (x.flatten(0, 1) for x in (q, k, v))
    out, _ = flash_attn_unpadded(*parts, offsets, offsets, length, length, q.shape[3] ** -0.5, **options)
    return out.reshape([batch, length, -1, q.shape[3]])


ATTENTIONS = {
    "flash_attn": lambda *qkv, dropout=0.0: flash_attention(*qkv, dropout, causal=True)[0],
    "sdpa": lambda *qkv, dropout=0.0: F.scaled_dot_product_attention(*qkv, None, dropout, is_causal=True),
    "flashmask_attention": partial(one_document, causal=True),
    "flash_attn_unpadded": partial(end_to_end, causal=True),
}
PLAIN_TASK = Task(Decoder, tokens())


def assert_trains_as_plain_ops_do(attention, strategy):
    model, plain = Task(partial(Decoder, ATTENTIONS[attention]), None).build(), PLAIN_TASK.build()
    engine, optimizer = auto.Engine(model, PLAIN_TASK.loss, sgd(model), strategy=strategy), sgd(plain)
    for batch in PLAIN_TASK.batches([4, 4]):
        expected = eager_step(plain, PLAIN_TASK.loss, optimizer, *batch)
        np.testing.assert_allclose(engine.step(*batch), expected, rtol=RTOL, atol=ATOL)
    assert_same_weights(engine.state_dict(), weights_of(plain))
    return engine
