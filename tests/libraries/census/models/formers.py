"""PaddleFormers. Its trainer calls `model(**batch)`."""

import importlib
import sys
import types
from functools import partial

from census.case import Model, sized
from census.models import text

SIZES = {
    "vocab_size": text.VOCAB,
    "hidden_size": sized(32, 512),
    "intermediate_size": sized(64, 1408),
    "num_hidden_layers": 2,
    "num_attention_heads": sized(4, 8),
    "num_key_value_heads": sized(2, 4),
    "head_dim": sized(8, 64),
    "max_position_embeddings": sized(32, 512),
    "initializer_range": sized(0.1, 0.02),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
    "fuse_rms_norm": False,  # it has no CPU kernel
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": sized(16, 512)}


def _import(name):
    # Qwen's and GLM's modules import this base class of their GPU-only variants, which needs paddlefleet.
    provider = types.ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = type("GPTModelProvider", (), {"transform_rules": {}})
    sys.modules.setdefault(provider.__name__, provider)
    # Its mixture layers ask paddlefleet's kernels whether they can dispatch tokens between GPUs.
    kernels = types.ModuleType("paddlefleet_ops")
    kernels.is_deep_ep_available = lambda: False
    sys.modules.setdefault(kernels.__name__, kernels)
    return importlib.import_module(f"paddleformers.{name}")


def causal_lm(folder, name, **settings):
    layer = getattr(_import(f"transformers.{folder}.modeling"), name)
    return layer(layer.config_class(**SIZES | settings))


def llama_lora():
    base, peft = causal_lm("llama", "LlamaForCausalLM"), _import("peft")
    model = peft.LoRAModel(
        base, peft.LoRAConfig(target_modules=[".*_proj"], r=sized(4, 16), lora_alpha=8, dtype="float32")
    )
    model.mark_only_lora_as_trainable()
    return model


def _model(name, folder, layer, kind="dense language", **settings):
    make = partial(causal_lm, folder, layer, **settings)
    return Model(name, "PaddleFormers", kind, make, text.causal)


_WINDOWS = {"sliding_window": sized(4, 128), "layer_types": ["sliding_attention", "full_attention"]}
_DEEPSEEK = {
    "num_key_value_heads": sized(4, 8),
    "q_lora_rank": sized(16, 192),
    "kv_lora_rank": sized(16, 128),
    "qk_rope_head_dim": sized(8, 64),
    "qk_nope_head_dim": sized(8, 64),
    "v_head_dim": sized(8, 64),
    "rope_scaling": {
        "type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": sized(16, 256),
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": sized(16, 512),
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}

MODELS = [
    _model("llama", "llama", "LlamaForCausalLM"),
    _model("qwen2", "qwen2", "Qwen2ForCausalLMDeprecated", tie_word_embeddings=True),
    _model("qwen3", "qwen3", "Qwen3ForCausalLMDeprecated"),
    _model("ernie-4.5", "ernie4_5", "Ernie4_5ForCausalLM"),
    _model("gemma3", "gemma3_text", "Gemma3ForCausalLM", query_pre_attn_scalar=sized(8, 64), **_WINDOWS),
    _model("phi3", "phi3", "Phi3ForCausalLM"),
    _model(
        "qwen2-moe",
        "qwen2_moe",
        "Qwen2MoeForCausalLMDeprecated",
        "mixture",
        shared_expert_intermediate_size=sized(32, 1024),
        **EXPERTS,
    ),
    _model("qwen3-moe", "qwen3_moe", "Qwen3MoeForCausalLMDeprecated", "mixture", **EXPERTS),
    _model(
        "gpt-oss", "gpt_oss", "GptOssForCausalLM", "mixture", num_local_experts=4, num_experts_per_tok=2, **_WINDOWS
    ),
    _model("glm4-moe", "glm4_moe", "Glm4MoeForCausalLMDeprecated", "mixture", n_routed_experts=4, **EXPERTS),
    Model("llama-lora", "PaddleFormers", "dense language", llama_lora, text.causal),
    _model("deepseek-v3", "deepseek_v3", "DeepseekV3ForCausalLM", "mixture", **_DEEPSEEK),
]
