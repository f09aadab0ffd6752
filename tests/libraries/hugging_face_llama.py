"""A Llama as Hugging Face stores and computes it, in NumPy: a tiny random folder, and the logits of any folder."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS = 32, 48, 2, 4, 2
TEMPLATE = "{% for message in messages %}<user> {{ message['content'] }} <end> {% endfor %}<assistant>"


def write_tiny(folder, text):
    """Like SmolLM2, it has bfloat16 weights, a tied head, grouped keys, and one token for the end and for padding."""
    split = pre_tokenizers.Whitespace()
    special = ["<unknown>", "<user>", "<end>", "<assistant>"]
    words = special + sorted({word for word, _ in split.pre_tokenize_str(text)})
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = split
    tokenizer.add_special_tokens(special)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    config |= {"vocab_size": len(words), "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "tie_word_embeddings": True}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 100000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))

    keys = WIDTH // HEADS * KEY_HEADS
    block = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH], "mlp.down_proj": [WIDTH, HIDDEN]}
    block |= {f"self_attn.{name}_proj": [rows, WIDTH] for name, rows in zip("qkvo", [WIDTH, keys, keys, WIDTH])}
    block |= {f"mlp.{name}_proj": [HIDDEN, WIDTH] for name in ("gate", "up")}
    shapes = {"embed_tokens": [len(words), WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
    save_file({key: value.astype(ml_dtypes.bfloat16) for key, value in weights.items()}, folder / "model.safetensors")


def read(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def logits(folder, ids):
    """For one sequence without padding, in float64."""
    config = json.loads((folder / "config.json").read_text())
    weights = {key.removeprefix("model."): value.astype("float64") for key, value in read(folder).items()}
    heads, length = config["num_attention_heads"], len(ids)
    size = config["hidden_size"] // heads
    angles = np.tile(np.arange(length)[:, None] / config["rope_theta"] ** (np.arange(0, size, 2) / size), 2)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def by_head(x):
        x = x.reshape(length, -1, size).swapaxes(0, 1)
        return x.repeat(heads // len(x), 0)

    def rotated(x):
        first, second = np.split(x, 2, -1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    x = weights["embed_tokens.weight"][ids]
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(linear(normed, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        shares = np.tril(np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / size**0.5))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(length, -1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "norm"), "embed_tokens" if config["tie_word_embeddings"] else "lm_head")
