"""Where Llama's relatives differ from it."""

from typing import NamedTuple


class Experts(NamedTuple):
    number: int
    chosen: int  # for each token
    hidden: int  # features within each
    shared_hidden: int = 0  # and within the expert that every token goes to
    dense_layers: frozenset[int] = frozenset()  # those that have a plain MLP


class Latent(NamedTuple):
    """The sizes of DeepSeek's attention, which projects through narrow latents."""

    query_rank: int | None
    key_rank: int
    plain_dim: int  # of a head's features that carry no position
    rotary_dim: int
    value_dim: int


class LlamaVariant(NamedTuple):
    head_dim: int | None = None  # None divides the width among the heads
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    eps: float = 1e-6
    rotary_base: float = 10000.0
    windows: tuple[int | None, ...] = ()  # of each layer, the most tokens that a token sees
    experts: Experts | None = None
    latent: Latent | None = None
