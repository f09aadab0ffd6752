"""The recipe that a Hugging Face `config.json` of the Llama, Qwen and DeepSeek families describes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from autostrategy import limits
from autostrategy.errors import ModelError, StrategyError
from autostrategy.models.llama_variant import Experts, Latent, LlamaVariant
from autostrategy.models.recipes import LlamaRecipe
from autostrategy.strategy import sources
from autostrategy.strategy.section import Section
from autostrategy.strategy.tree import Node, Place, Problems, located
from autostrategy.strategy.values import setting, show
from autostrategy.utils.terminal import Lines

_BATCH_SIZE, _SEQ_LEN = 512, 2048
_SCRIPT = "build the model in a script and pass that with --script"

# What transformers takes for a field that is left out, where the families differ.
_FAMILIES: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "mixtral": {"num_key_value_heads": 8},
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096},
    "deepseek_v3": {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3},
}
# The fields that a mixture's file must have too. The first counts its experts.
_MIXTURES = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "deepseek_v3": {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
}
_REQUIRED = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_WITHOUT_EFFECT = {
    "rope_scaling": "positions are not rescaled, which changes neither time nor memory",
    "attention_dropout": "the model is built without dropout",
    "quantization_config": "the model is built with unquantized weights",
    "scoring_func": "the router takes the softmax of its best scores, without groups of experts",
    "router_aux_loss_coef": "the loss has no term for the experts' balance",
    "num_nextn_predict_layers": "the model predicts only the next token",
}


class _Config(Section):
    vocab_size: int = setting(1, "Rows of the embedding.", ge=1, limit=limits.FEATURES)
    hidden_size: int = setting(1, "Features of a token.", ge=1, limit=limits.FEATURES)
    intermediate_size: int = setting(1, "Features within the MLP.", ge=1, limit=limits.FEATURES)
    num_hidden_layers: int = setting(1, "Blocks.", ge=1, limit=limits.LAYERS)
    num_attention_heads: int = setting(1, "Query heads.", ge=1, limit=limits.FEATURES)
    num_key_value_heads: int | None = setting(None, "Null is one per query head.", ge=1, limit=limits.FEATURES)
    head_dim: int | None = setting(None, "Null divides hidden_size among the heads.", ge=1, limit=limits.FEATURES)
    max_position_embeddings: int = setting(_SEQ_LEN, "The longest sequence.", ge=1)
    tie_word_embeddings: bool = setting(False, "Whether the head is the embedding.")
    attention_bias: bool = setting(False, "Whether attention's four products have biases, in Llama and Qwen3.")
    mlp_bias: bool = setting(False, "Whether the MLP's products have biases, in Llama.")
    hidden_act: str = setting("silu", "The activation of the gate.")
    rms_norm_eps: float = setting(1e-6, "What a norm adds under its root.", gt=0)
    rope_theta: float = setting(10000.0, "The base of the rotary positions.", gt=0)
    sliding_window: int | None = setting(None, "The most tokens that a token sees; 0 is all.", ge=0)
    use_sliding_window: bool = setting(False, "Whether a Qwen has windows at all.")
    max_window_layers: int = setting(28, "A Qwen's first layer with a window.", ge=0)
    layer_types: list[Literal["full_attention", "sliding_attention"]] = setting([], "Overrules max_window_layers.")
    num_local_experts: int = setting(0, "Experts in a block, in Mixtral.", ge=0, limit=limits.EXPERTS)
    num_experts: int = setting(0, "The same in Qwen.", ge=0, limit=limits.EXPERTS)
    n_routed_experts: int = setting(0, "The same in DeepSeek.", ge=0, limit=limits.EXPERTS)
    num_experts_per_tok: int = setting(1, "The experts that a token goes to.", ge=1)
    moe_intermediate_size: int | None = setting(None, "Null is as in the MLP.", ge=1, limit=limits.FEATURES)
    n_shared_experts: int | None = setting(None, "Experts that every token goes to.", ge=0, limit=limits.EXPERTS)
    first_k_dense_replace: int = setting(0, "DeepSeek's first blocks, which have no experts.", ge=0)
    decoder_sparse_step: int = setting(1, "Every so many of a Qwen's blocks have experts.", ge=1)
    mlp_only_layers: list[int] = setting([], "And these have none.")
    q_lora_rank: int | None = setting(None, "Of the queries' latent; null is none.", ge=1, limit=limits.FEATURES)
    kv_lora_rank: int = setting(512, "Of the latent of keys and values.", ge=1, limit=limits.FEATURES)
    qk_nope_head_dim: int = setting(128, "A head's features without a position.", ge=1, limit=limits.FEATURES)
    qk_rope_head_dim: int = setting(64, "And those with one.", ge=2, limit=limits.FEATURES)
    v_head_dim: int = setting(128, "A value's features.", ge=1, limit=limits.FEATURES)
    architectures: list[str] = setting([], "The classes that wrote the file.")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def faults(self, family: str) -> Iterator[tuple[str, str]]:
        heads, layers = self.num_attention_heads, self.num_hidden_layers
        if (experts := self.experts(family)) and experts.chosen > experts.number:
            yield "num_experts_per_tok", f"{experts.chosen} is more than the {experts.number} experts; lower it"
        if self.latent(family):
            if self.qk_rope_head_dim % 2:
                yield "qk_rope_head_dim", "rotary positions turn pairs of features; set an even number"
        elif self.head_dim is None and self.hidden_size % heads:
            yield "hidden_size", f"{self.hidden_size} does not divide among {heads} heads; correct it, or set head_dim"
        elif self.dim % 2:
            yield "head_dim", f"a head has {self.dim} features, but rotary positions turn pairs; set an even head_dim"
        elif problem := limits.FEATURES.problem(heads * self.dim):
            yield "head_dim", f"over all {heads} heads, {problem}; lower it"
        if heads % self.kv_heads:
            yield "num_key_value_heads", f"{self.kv_heads} does not divide the {heads} attention heads; set a divisor"
        if self.hidden_act not in ("silu", "swish"):
            yield "hidden_act", f"{show(self.hidden_act)} is not supported, only silu; {_SCRIPT}"
        if len(self.layer_types) not in (0, layers):
            yield "layer_types", f"has {len(self.layer_types)} entries for {layers} layers; give one for each layer"
        if self.architectures and not any(name.endswith("ForCausalLM") for name in self.architectures):
            advice = f"remove the field to take the same layers as a language model, or {_SCRIPT}"
            yield "architectures", f"{show(self.architectures[0])} is not a causal language model; {advice}"

    def experts(self, family: str) -> Experts | None:
        if family not in _MIXTURES:
            return None
        hidden, step = self.moe_intermediate_size or self.intermediate_size, self.decoder_sparse_step
        dense = (n for n in range(self.num_hidden_layers) if n < self.first_k_dense_replace or (n + 1) % step)
        number, shared = getattr(self, next(iter(_MIXTURES[family]))), hidden * (self.n_shared_experts or 0)
        return Experts(number, self.num_experts_per_tok, hidden, shared, frozenset((*dense, *self.mlp_only_layers)))

    def latent(self, family: str) -> Latent | None:
        sizes = self.q_lora_rank, self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return Latent(*sizes) if family == "deepseek_v3" else None

    def windows(self, family: str) -> tuple[int | None, ...]:
        layers = range(self.num_hidden_layers)
        is_mistral = family in ("mistral", "mixtral")
        if not is_mistral and not (family.startswith("qwen") and self.use_sliding_window):
            return ()
        first = 0 if is_mistral or family == "qwen3_moe" else self.max_window_layers
        slides = [kind == "sliding_attention" for kind in self.layer_types] or [layer >= first for layer in layers]
        return tuple((slides[layer] and self.sliding_window) or None for layer in layers)


def read_recipe(path: Path) -> LlamaRecipe:
    """From a `config.json`, or a folder that holds one."""
    file = path / "config.json" if os.path.isdir(path) else path
    if not os.path.isfile(file):
        cause = "not a regular file" if os.path.exists(file) else "no such file"
        raise ModelError(f"{file}: {cause}; give --model a config.json that you have downloaded, or its folder")
    try:
        return _recipe(file)
    except StrategyError as error:  # the reader is that of strategies
        lines = str(error).replace("a strategy file", "a model's config.json").split("\n")
        raise ModelError(Lines.of(lines)) from None


def _recipe(file: Path) -> LlamaRecipe:
    problems, whole = Problems(), Place(str(file))
    root = sources.read(file, problems)
    if not isinstance(root.value, dict):
        raise ModelError(
            f'{file}: holds no fields such as "model_type", and may be a web page or a Git LFS pointer; give --model '
            "a model's raw config.json"
        )
    entries = _with_rope_fields(root.value)
    family = _family(entries, whole)
    defaults: dict[str, Any] = _FAMILIES[family]
    config = _Config(**defaults)
    config._apply(Node({name: entries[name] for name in _Config.model_fields if name in entries}, whole), problems)
    for name, example in (_REQUIRED | _MIXTURES.get(family, {})).items():
        if name not in entries:
            problems.add(whole, name, f"required; set it, for example to {example}")
    problems.raise_any()
    for name, message in config.faults(family):
        if name in defaults and name not in entries:
            message += f" (the file has no such field, and this is {family}'s default)"
        problems.add(entries[name].place if name in entries else whole, name, message)
    problems.raise_any()
    has_bias = config.attention_bias and family in ("llama", "qwen3", "qwen3_moe")
    return LlamaRecipe(
        name=str(file),
        batch_size=_BATCH_SIZE,
        seq_len=min(config.max_position_embeddings, _SEQ_LEN),
        learning_rate=3e-4,
        vocab=config.vocab_size,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        layers=config.num_hidden_layers,
        hidden=config.intermediate_size,
        variant=LlamaVariant(
            head_dim=config.dim,
            qkv_bias=has_bias or family == "qwen2",
            out_bias=has_bias,
            mlp_bias=config.mlp_bias and family == "llama",
            qk_norm=family.startswith("qwen3"),
            tied=config.tie_word_embeddings,
            eps=config.rms_norm_eps,
            rotary_base=config.rope_theta,
            windows=config.windows(family),
            experts=config.experts(family),
            latent=config.latent(family),
        ),
        notes=(
            f"{file}: the model gets random weights, in float32 unless the strategy enables amp",
            *(
                located(entries[name].place, name, f"has no effect: {why}")
                for name, why in _WITHOUT_EFFECT.items()
                if name in entries and entries[name].value
            ),
        ),
    )


def _with_rope_fields(entries: dict[str, Node]) -> dict[str, Node]:
    """transformers 5 keeps the base and the scaling together, in `rope_parameters`."""
    rope = entries.get("rope_parameters")
    if rope is None or not isinstance(rope.value, dict):
        return entries
    found = {"rope_theta": rope.value["rope_theta"]} if "rope_theta" in rope.value else {}
    if rope.plain().get("rope_type", "default") != "default":
        found["rope_scaling"] = rope
    return entries | found


def _family(entries: dict[str, Node], whole: Place) -> str:
    families = ", ".join(_FAMILIES)
    if "model_type" not in entries:
        raise ModelError(f"{whole}: model_type: required; if this is a model's config.json, set one of {families}")
    node = entries["model_type"]
    family = node.value.strip().lower() if isinstance(node.value, str) else ""
    if family not in _FAMILIES:
        cause = f"{show(node.plain())} is not supported, only {families}"
        raise ModelError(located(node.place, "model_type", f"{cause}; {_SCRIPT}"))
    for name in () if family in _MIXTURES else _EXPERTS:
        if name in entries and entries[name].value:
            advice = f"set model_type to one of {', '.join(_MIXTURES)}, or {_SCRIPT}"
            raise ModelError(located(entries[name].place, name, f"a {family} has no experts; {advice}"))
    return family
