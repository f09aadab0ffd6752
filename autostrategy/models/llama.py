"""A Llama style decoder: RMS norm, rotary positions, grouped-query attention and SwiGLU, or their relatives."""

from __future__ import annotations

import math

import paddle
import paddle.nn.functional as F
from paddle import nn

from autostrategy.annotations.experts import experts
from autostrategy.models.attention import causal_attention
from autostrategy.models.llama_variant import Experts, Latent, LlamaVariant

_PLAIN = LlamaVariant()


def _normal() -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=0.02))


def _linear(inputs: int, outputs: int, bias: bool = False) -> nn.Layer:
    return nn.Linear(inputs, outputs, weight_attr=_normal(), bias_attr=None if bias else False)


def rotate(x: paddle.Tensor, base: float = 10000.0) -> paddle.Tensor:
    """Turn feature pairs (i, i + dim / 2) of [batch, heads, seq, dim] by an angle set by the position."""
    seq, dim = x.shape[2], x.shape[3]
    rates = paddle.exp(paddle.arange(dim // 2, dtype=x.dtype) * (-2 * math.log(base) / dim))
    angles = paddle.arange(seq, dtype=x.dtype).unsqueeze(1) * rates
    cos, sin = paddle.cos(angles), paddle.sin(angles)
    first, second = paddle.split(x, 2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class RMSNorm(nn.Layer):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * paddle.rsqrt(paddle.square(x).mean(axis=-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Layer):
    def __init__(
        self, width: int, heads: int, kv_heads: int, variant: LlamaVariant = _PLAIN, window: int | None = None
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.dim = heads, kv_heads, variant.head_dim or width // heads
        self.base, self.window = variant.rotary_base, window
        self.q = _linear(width, heads * self.dim, variant.qkv_bias)
        self.k = _linear(width, kv_heads * self.dim, variant.qkv_bias)
        self.v = _linear(width, kv_heads * self.dim, variant.qkv_bias)
        self.out = _linear(heads * self.dim, width, variant.out_bias)
        self.q_norm = RMSNorm(self.dim, variant.eps) if variant.qk_norm else None
        self.k_norm = RMSNorm(self.dim, variant.eps) if variant.qk_norm else None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        q = rotate(self._by_head(self.q(x), self.heads, self.q_norm), self.base)
        k = rotate(self._by_head(self.k(x), self.kv_heads, self.k_norm), self.base)
        v = self._by_head(self.v(x), self.kv_heads)
        return self.out(causal_attention(q, self._per_query_head(k), self._per_query_head(v), self.window))

    def _by_head(self, x: paddle.Tensor, heads: int, norm: nn.Layer | None = None) -> paddle.Tensor:
        x = x.reshape([x.shape[0], x.shape[1], heads, self.dim])
        return (x if norm is None else norm(x)).transpose([0, 2, 1, 3])

    def _per_query_head(self, x: paddle.Tensor) -> paddle.Tensor:
        if self.kv_heads == self.heads:
            return x
        batch, kv_heads, seq, dim = x.shape
        shared = x.unsqueeze(2).expand([batch, kv_heads, self.heads // kv_heads, seq, dim])
        return shared.reshape([batch, self.heads, seq, dim])


class FeedForward(nn.Layer):
    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        super().__init__()
        self.gate = _linear(width, hidden, bias)
        self.up = _linear(width, hidden, bias)
        self.down = _linear(hidden, width, bias)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LatentAttention(nn.Layer):
    def __init__(self, width: int, heads: int, sizes: Latent, variant: LlamaVariant) -> None:
        super().__init__()
        self.heads, self.sizes, self.base = heads, sizes, variant.rotary_base
        queries, rank = heads * (sizes.plain_dim + sizes.rotary_dim), sizes.query_rank
        self.q = (
            nn.Sequential(_linear(width, rank), RMSNorm(rank, variant.eps), _linear(rank, queries))
            if rank
            else _linear(width, queries)
        )
        self.latent, self.norm = _linear(width, sizes.key_rank + sizes.rotary_dim), RMSNorm(sizes.key_rank, variant.eps)
        self.kv = _linear(sizes.key_rank, heads * (sizes.plain_dim + sizes.value_dim))
        self.out = _linear(heads * sizes.value_dim, width)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        sizes = self.sizes
        latent, turned = self.latent(x).split([sizes.key_rank, sizes.rotary_dim], -1)
        q, q_turned = self._by_head(self.q(x)).split([sizes.plain_dim, sizes.rotary_dim], -1)
        k, v = self._by_head(self.kv(self.norm(latent))).split([sizes.plain_dim, sizes.value_dim], -1)
        turned = rotate(turned.unsqueeze(1), self.base).expand([*k.shape[:3], sizes.rotary_dim])
        q, k = paddle.concat([q, rotate(q_turned, self.base)], -1), paddle.concat([k, turned], -1)
        return self.out(causal_attention(q, k, v))

    def _by_head(self, x: paddle.Tensor) -> paddle.Tensor:
        return x.reshape([x.shape[0], x.shape[1], self.heads, -1]).transpose([0, 2, 1, 3])


def _expert(rows: paddle.Tensor, gate: paddle.Tensor, up: paddle.Tensor, down: paddle.Tensor) -> paddle.Tensor:
    return (F.silu(rows @ gate) * (rows @ up)) @ down


class Mixture(nn.Layer):
    def __init__(self, width: int, sizes: Experts) -> None:
        super().__init__()
        self.chosen, self.router = sizes.chosen, _linear(width, sizes.number)
        self.gate = self.create_parameter([sizes.number, width, sizes.hidden], _normal())
        self.up = self.create_parameter([sizes.number, width, sizes.hidden], _normal())
        self.down = self.create_parameter([sizes.number, sizes.hidden, width], _normal())
        self.shared = FeedForward(width, sizes.shared_hidden) if sizes.shared_hidden else None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        scores, indices = paddle.topk(self.router(x), self.chosen)
        rows = experts(_expert, x, indices, self.gate, self.up, self.down)
        mixed = paddle.matmul(F.softmax(scores).unsqueeze(-2), rows).squeeze(-2)
        return mixed if self.shared is None else mixed + self.shared(x)


class Block(nn.Layer):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        hidden: int,
        variant: LlamaVariant = _PLAIN,
        window: int | None = None,
        mixture: Experts | None = None,
    ) -> None:
        super().__init__()
        self.norm1 = RMSNorm(width, variant.eps)
        self.attn = (
            LatentAttention(width, heads, variant.latent, variant)
            if variant.latent
            else Attention(width, heads, kv_heads, variant, window)
        )
        self.norm2 = RMSNorm(width, variant.eps)
        self.mlp = Mixture(width, mixture) if mixture else FeedForward(width, hidden, variant.mlp_bias)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Llama(nn.Layer):
    """Maps token ids [batch, seq] to logits [batch, seq, vocab]."""

    def __init__(
        self,
        vocab: int,
        width: int,
        heads: int,
        kv_heads: int,
        layers: int,
        hidden: int,
        variant: LlamaVariant = _PLAIN,
    ) -> None:
        super().__init__()
        if variant.head_dim is None and width % (2 * heads):
            raise ValueError(f"width {width} must give each of {heads} heads an even number of features")
        if heads % kv_heads:
            raise ValueError(f"heads {heads} is not a multiple of kv_heads {kv_heads}")
        self.tokens = nn.Embedding(vocab, width, weight_attr=_normal())
        windows = variant.windows or (None,) * layers
        mixtures = (
            None if variant.experts and n in variant.experts.dense_layers else variant.experts for n in range(layers)
        )
        self.blocks = nn.LayerList(
            [Block(width, heads, kv_heads, hidden, variant, *each) for each in zip(windows, mixtures)]
        )
        self.norm = RMSNorm(width, variant.eps)
        self.head = None if variant.tied else _linear(width, vocab)

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return paddle.matmul(x, self.tokens.weight, transpose_y=True) if self.head is None else self.head(x)
