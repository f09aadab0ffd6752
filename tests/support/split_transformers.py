"""Two-block transformers with what real models add to the plain one: adapters, shared heads and position biases."""

from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.nn.functional.flash_attention import flash_attn_qkvpacked, flash_attn_varlen_qkvpacked, sdp_kernel
from parity import Task, tokens

WIDTH, HEADS, DIM, LENGTH, RANK = 16, 4, 8, 6, 2


class Lora(nn.Linear):
    def __init__(self, inputs, outputs, dropout=0.0):
        super().__init__(inputs, outputs)
        self.weight.stop_gradient, self.drop = True, nn.Dropout(dropout)
        self.a, self.b = self.create_parameter([inputs, RANK]), self.create_parameter([RANK, outputs])

    def forward(self, x):
        return super().forward(x) + self.drop(x) @ self.a @ self.b * 0.5


def by_head(x):
    return x.reshape([0, 0, -1, DIM])


def turned(x, features=DIM):
    """A rotary embedding on the first `features`. By default the rest is empty."""
    angles = paddle.arange(x.shape[1] * features, dtype="float32").reshape([1, -1, 1, features])
    first, rest = x[..., :features], x[..., features:]
    partner = paddle.concat([-first[..., features // 2 :], first[..., : features // 2]], -1)
    return paddle.concat([first * angles.cos() + partner * angles.sin(), rest], -1)


def tiled(x):
    return x.unsqueeze(3).tile([1, 1, 1, HEADS // x.shape[2], 1]).flatten(2, 3)


def repeated(x):
    return x.repeat_interleave(HEADS // x.shape[2], 2)


def attend(q, k, v, bias=0.0, repeat=tiled):
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, repeat(k), repeat(v)))
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * DIM**-0.5 + bias)
    return (weights @ v).transpose([0, 2, 1, 3])


class Separate(nn.Layer):
    def __init__(self, linear, key_heads=HEADS, adapted=None, normed=False):
        """`adapted` makes the projections of queries and values."""
        super().__init__()
        self.q, self.v = ((adapted or linear)(WIDTH, heads * DIM) for heads in (HEADS, key_heads))
        self.k, self.out = linear(WIDTH, key_heads * DIM), linear(HEADS * DIM, WIDTH)
        self.norm = nn.LayerNorm(DIM) if normed else nn.Identity()

    def forward(self, x, bias):
        q, k, v = (by_head(project(x)) for project in (self.q, self.k, self.v))
        return self.out(attend(turned(self.norm(q), 4), turned(self.norm(k), 4), v, bias, repeated).flatten(2))


class Fused(nn.Layer):
    def __init__(self, linear, key_heads, sections):
        super().__init__()
        self.qkv, self.out = linear(WIDTH, (HEADS + 2 * key_heads) * DIM), linear(HEADS * DIM, WIDTH)
        self.sections = partial(sections, key_heads=key_heads)

    def forward(self, x, bias):
        q, k, v = self.sections(self.qkv(x))
        return self.out(attend(turned(q), turned(k), v, bias).flatten(2))


def by_features(x, key_heads):
    return map(by_head, paddle.split(x, [HEADS * DIM, key_heads * DIM, key_heads * DIM], -1))


def by_heads(x, key_heads):
    x = by_head(x)
    return x[:, :, :HEADS], x[:, :, HEADS:-key_heads], x[:, :, -key_heads:]


class Relative(Separate):
    """Queries also meet projected positions, which do not depend on the batch."""

    def __init__(self, linear):
        super().__init__(linear)
        self.positions = nn.Linear(WIDTH, HEADS * DIM, bias_attr=False)

    def forward(self, x, bias):
        table = paddle.arange(x.shape[1] * WIDTH, dtype="float32").sin().reshape([1, -1, WIDTH])
        q, k, v = (by_head(project(x)) for project in (self.q, self.k, self.v))
        scores = paddle.einsum("bihd,jhd->bhij", q, by_head(self.positions(table))[0])
        return self.out(attend(q, k, v, 0.1 * scores).flatten(2))


class Block(nn.Layer):
    def __init__(self, attention, linear):
        super().__init__()
        self.norm1, self.norm2, self.attention = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), attention(linear)
        self.up, self.down = linear(WIDTH, 24), linear(24, WIDTH)

    def forward(self, x, bias):
        x = x + self.attention(self.norm1(x), bias)
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Layer):
    def __init__(self, attention, linear=nn.Linear, position_bias=False):
        super().__init__()
        self.tokens, self.head = nn.Embedding(32, WIDTH), nn.Linear(WIDTH, 32)
        self.distances = nn.Embedding(LENGTH, HEADS) if position_bias else None
        self.blocks = nn.LayerList([Block(attention, linear) for _ in range(2)])

    def forward(self, ids):
        x, bias = self.tokens(ids), (ids < 4).astype("float32").unsqueeze([1, 2]) * -3
        if self.distances is not None:  # one bias for all blocks, with the batch's mask in it
            places = paddle.arange(ids.shape[1])
            bias = self.distances((places - places.unsqueeze(1)).abs()).transpose([2, 0, 1]).unsqueeze(0) + bias
        for block in self.blocks:
            x = block(x, bias)
        return self.head(x)


class Packed(nn.Layer):
    """Gives `attend` a [batch, seq, groups + 2, key heads, dim], from one projection or from three."""

    def __init__(self, linear, attend, key_heads=2, fused=True):
        super().__init__()
        widths = [HEADS * DIM, key_heads * DIM, key_heads * DIM]
        self.columns = nn.LayerList([linear(WIDTH, width) for width in ([sum(widths)] if fused else widths)])
        self.out, self.attend, self.key_heads = linear(HEADS * DIM, WIDTH), attend, key_heads

    def forward(self, x, bias):
        parts = [column(x).reshape([0, 0, -1, self.key_heads, DIM]) for column in self.columns]
        return self.out(self.attend(paddle.concat(parts, 2) if len(parts) > 1 else parts[0]).flatten(2))


def unpacked(qkv):
    """What the packed kernels compute."""
    return attend(qkv[:, :, :-2].flatten(2, 3), qkv[:, :, -2], qkv[:, :, -1])


def kernel(qkv):
    with sdp_kernel(enable_mem_efficient=False):
        return flash_attn_qkvpacked(qkv)[0]


def end_to_end(qkv):
    batch, length = qkv.shape[:2]
    offsets = paddle.arange(batch + 1, dtype="int32") * length
    out, _ = flash_attn_varlen_qkvpacked(qkv.flatten(0, 1), offsets, offsets, length, length, DIM**-0.5)
    return out.reshape([batch, length, HEADS, DIM])


def task(attention, linear=nn.Linear, position_bias=False, **options):
    return Task(partial(Transformer, partial(attention, **options), linear, position_bias), tokens(LENGTH))


TASKS = {
    "lora": task(Separate, Lora, key_heads=2),
    "lora_on_q_and_v": task(Separate, adapted=Lora),
    "normed_heads": task(Separate, key_heads=2, normed=True),
    "one_key_head": task(Separate, key_heads=1),
    "fused_groups": task(Fused, key_heads=2, sections=by_features),
    "fused_one_key_head": task(Fused, key_heads=1, sections=by_features),
    "fused_one_key_head_by_heads": task(Fused, key_heads=1, sections=by_heads),
    "fused_one_key_head_lora": task(Fused, Lora, key_heads=1, sections=by_features),
    "packed_groups": task(Packed, attend=unpacked),
    "position_bias": task(Separate, position_bias=True),
    "projected_positions": task(Relative),
}
DROPPING_LORA = task(Separate, adapted=partial(Lora, dropout=0.3))
PACKED = {
    "kernel": task(Packed, attend=kernel),
    "no_groups": task(Packed, attend=kernel, key_heads=HEADS),
    "one_key_head": task(Packed, attend=kernel, key_heads=1),
    "three_projections": task(Packed, attend=kernel, fused=False),
    "any_backend": task(Packed, attend=lambda qkv: flash_attn_qkvpacked(qkv)[0]),
    "end_to_end": task(Packed, attend=end_to_end),
}
