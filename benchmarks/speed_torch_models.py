"""The bundled models in PyTorch, with the same names for their weights and with its fused attention."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


def _merged(heads):
    return heads.transpose(1, 2).flatten(2)


class GPTBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.dim = width // heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)})

    def forward(self, x):
        qkv = self.attn.qkv(self.norm1(x)).unflatten(2, (-1, 3 * self.dim)).transpose(1, 2)
        x = x + self.attn.out(_merged(F.scaled_dot_product_attention(*qkv.chunk(3, -1), is_causal=True)))
        return x + self.mlp.down(F.gelu(self.mlp.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, vocab, width, heads, layers, seq_len, **_):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(seq_len, width)
        self.blocks = nn.Sequential(*(GPTBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def keep_stage(self, stage):
        """Become one of two pipeline stages. Both keep the tied table."""
        half = len(self.blocks) // 2
        self.blocks = self.blocks[half:] if stage else self.blocks[:half]
        setattr(self, "positions" if stage else "norm", None)

    def forward(self, x):
        if self.positions is not None:
            x = self.tokens(x) + self.positions(torch.arange(x.shape[1]))
        x = self.blocks(x)
        return x if self.norm is None else F.linear(self.norm(x), self.tokens.weight)


def _linears(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden, eps):
        super().__init__()
        self.dim = width // heads
        narrow = (width, kv_heads * self.dim)
        self.norm1, self.norm2 = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.attn = _linears(q=(width, width), k=narrow, v=narrow, out=(width, width))
        self.mlp = _linears(gate=(width, hidden), up=(width, hidden), down=(hidden, width))

    def forward(self, x, cos, sin):
        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        normed = self.norm1(x)
        q, k, v = (self.attn[name](normed).unflatten(2, (-1, self.dim)).transpose(1, 2) for name in "qkv")
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.attn.out(_merged(mixed))
        normed = self.norm2(x)
        return x + self.mlp.down(F.silu(self.mlp.gate(normed)) * self.mlp.up(normed))


class Llama(nn.Module):
    def __init__(self, vocab, width, heads, kv_heads, layers, hidden, seq_len, variant, **_):
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.head = None if variant["tied"] else nn.Linear(width, vocab, bias=False)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, kv_heads, hidden, variant["eps"]) for _ in range(layers))
        self.norm = nn.RMSNorm(width, variant["eps"])
        half = width // heads // 2
        angles = torch.arange(seq_len)[:, None] * variant["rotary_base"] ** (-torch.arange(half) / half)
        self.tables = angles.cos(), angles.sin()

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, *self.tables)
        return F.linear(self.norm(x), (self.head or self.tokens).weight)


class MLP(nn.Module):
    def __init__(self, width, layers, **_):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(F.relu(x) if index else x)
        return x


def _convolution(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs)
        narrowing = [_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*narrowing)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def resnet18(classes, **_):
    stem = {"conv1": _convolution(3, 64, 7, 2), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    layers = OrderedDict(stem, pool=nn.MaxPool2d(3, 2, 1))
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(Residual(max(width // 2, 64), width), Residual(width, width))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    return nn.Sequential(layers)


def build(recipe, weights):
    model = {"gpt-tiny": GPT, "llama-tiny": Llama, "mlp": MLP, "resnet18": resnet18}[recipe["name"]](**recipe)
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            value = torch.from_numpy(weights[f"{path}.{name}"])
            weight.data.copy_(value.t() if isinstance(module, nn.Linear) else value)
    return model.to(memory_format=torch.channels_last)


def loss(out, labels):
    if labels.is_floating_point():
        return F.mse_loss(out, labels)
    return F.cross_entropy(out.flatten(0, -2), labels.flatten())
