"""PaddleNLP. Its trainer calls `model(**batch)`."""

import importlib
from functools import partial

from census.case import Model, sized
from census.models import text

SIZES = {"vocab_size": text.VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
ENCODER = {
    "hidden_size": sized(32, 512),
    "intermediate_size": sized(64, 2048),
    "num_hidden_layers": 2,
    "num_attention_heads": sized(4, 8),
    "max_position_embeddings": sized(32, 512),
    "initializer_range": sized(0.1, 0.02),
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
DECODER = ENCODER | {"num_key_value_heads": sized(2, 4), "seq_length": sized(32, 512)}
CHATGLM = ENCODER | {
    "padded_vocab_size": text.VOCAB,
    "ffn_hidden_size": sized(64, 1408),
    "kv_channels": sized(8, 64),
    "seq_length": sized(32, 512),
}
BLOOM = {
    "hidden_size": sized(32, 512),
    "n_layer": 2,
    "n_head": sized(4, 8),
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
T5 = {
    "d_model": sized(32, 512),
    "d_kv": sized(8, 64),
    "d_ff": sized(64, 2048),
    "num_layers": 2,
    "num_heads": sized(4, 8),
    "dropout_rate": 0.0,
}
BART = {
    "d_model": sized(32, 512),
    "max_position_embeddings": sized(32, 512),
    "init_std": sized(0.1, 0.02),
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": sized(4, 8) for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": sized(64, 2048) for side in ("encoder", "decoder")},
    **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0),
}
XLNET = {
    "d_model": sized(32, 512),
    "n_layer": 2,
    "n_head": sized(4, 8),
    "d_inner": sized(64, 2048),
    "dropout": 0.0,
    "initializer_range": sized(0.1, 0.02),
}
REFORMER = ENCODER | {
    "attn_layers": ["local", "local"],  # LSH attention draws its rotations from Paddle's generator
    "hidden_act": "gelu",
    "initializer_range": 0.02,
    "attention_head_size": sized(8, 64),
    "feed_forward_size": sized(64, 2048),
    "axial_pos_shape": sized([3, 4], [16, 16]),
    "axial_pos_embds_dim": sized([16, 16], [256, 256]),
    "local_attn_chunk_length": sized(4, 64),
    "local_attention_probs_dropout_prob": 0.0,
}


def _import(name):
    from aistudio_sdk import hub

    if not hasattr(hub, "download"):  # PaddleNLP imports it, and only calls it to fetch weights
        hub.download = None
    return importlib.import_module(f"paddlenlp.{name}")


def pretrained_class(name, settings):
    layer = getattr(_import("transformers"), name)
    return layer(layer.config_class(**SIZES | settings))


def qwen2_lora():
    base, peft = pretrained_class("Qwen2ForCausalLM", DECODER), _import("peft")
    model = peft.LoRAModel(
        base, peft.LoRAConfig(target_modules=[".*_proj"], r=sized(4, 16), lora_alpha=8, dtype="float32")
    )
    model.mark_only_lora_as_trainable()
    return model


def llama_prefix():
    base, peft = pretrained_class("LlamaForCausalLM", ENCODER | {"seq_length": sized(32, 512)}), _import("peft.prefix")
    sizes = {key: ENCODER[key] for key in ("num_attention_heads", "num_hidden_layers", "hidden_size")}
    config = peft.PrefixConfig(num_prefix_tokens=4, prefix_projection=True, prefix_projection_hidden_size=16, **sizes)
    return peft.PrefixModelForCausalLM(base, config, peft.llama_postprocess_past_key_value)


def by_keyword(model, batch):
    """For a `forward` that takes its labels in `**kwargs`."""
    return model(**batch)


def _model(name, layer, settings, batch=text.causal, rate=0.01):
    make = partial(pretrained_class, layer, settings)
    return Model(name, "PaddleNLP", "dense language", make, batch, None, rate)


MODELS = [
    _model("gpt", "GPTForCausalLM", ENCODER | {"ignore_index": text.IGNORED}),
    _model("llama-nlp", "LlamaForCausalLM", DECODER),
    _model("gemma", "GemmaForCausalLM", DECODER | {"head_dim": sized(8, 64)}),
    _model("mistral", "MistralForCausalLM", DECODER),
    _model("chatglm2", "ChatGLMv2ForCausalLM", CHATGLM | {"hidden_dropout": 0.0, "attention_dropout": 0.0}),
    _model("bloom", "BloomForCausalLM", BLOOM),
    _model("bert", "BertForMaskedLM", ENCODER, text.masked),
    _model("ernie", "ErnieForSequenceClassification", ENCODER | {"num_labels": 3}, text.sentence_pairs),
    _model("t5", "T5ForConditionalGeneration", T5, text.translation),
    _model("bart", "BartForConditionalGeneration", BART, text.translation),
    Model("qwen2-lora", "PaddleNLP", "dense language", qwen2_lora, text.causal),
    _model("xlnet", "XLNetLMHeadModel", XLNET, text.permuted),
    _model("reformer", "ReformerModelWithLMHead", REFORMER, rate=3e-3),
    Model("llama-prefix", "PaddleNLP", "dense language", llama_prefix, text.causal, lambda: by_keyword),
]
