"""`--model config.json`: the model that the file describes, and the files that are refused."""

import json
import math

import numpy as np
import paddle
import pytest

from autostrategy.errors import ModelError
from autostrategy.models import recipe
from autostrategy.models.attention import causal_attention

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()


def config(family, *sizes, **others):
    return {"model_type": family, **dict(zip(SIZES, sizes)), **others}


TINY = config("llama", 256, 16, 24, 2, 4, 2)
TWO_OF_EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
DEEPSEEK_EXPERTS = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}


@pytest.fixture
def write(tmp_path):
    def written(fields):
        text = fields if isinstance(fields, str) else json.dumps(fields, indent=2)
        (tmp_path / "config.json").write_text(text)
        return str(tmp_path / "config.json")

    return written


def count(path):
    with paddle.LazyGuard():
        return sum(math.prod(weight.shape) for weight in recipe(path).build().parameters())


@pytest.mark.parametrize(
    ("fields", "published"),
    [
        (config("llama", 32000, 4096, 11008, 32, 32), 6_738_415_616),
        (config("llama", 128256, 4096, 14336, 32, 32, 8), 8_030_261_248),
        (config("llama", 49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True), 134_515_008),
        (config("mistral", 32000, 4096, 14336, 32, 32), 7_241_732_096),
        (config("qwen2", 152064, 3584, 18944, 28, 28, 4), 7_615_616_512),
        (config("qwen3", 151936, 1024, 3072, 28, 16, 8, tie_word_embeddings=True), 596_049_920),
        (config("mixtral", 32000, 4096, 14336, 32, 32, **TWO_OF_EIGHT), 46_702_792_704),
        (config("qwen3_moe", 151936, 2048, 6144, 48, 32, **QWEN_EXPERTS), 30_532_122_624),
        # Without the routers' biases, which are not trained, and the layer that predicts a second token.
        (config("deepseek_v3", 129280, 7168, 18432, 61, 128, **DEEPSEEK_EXPERTS), 671_026_404_352),
    ],
    ids="Llama-2-7B Llama-3-8B SmolLM2-135M Mistral-7B Qwen2.5-7B Qwen3-0.6B Mixtral Qwen3-30B DeepSeek-V3".split(),
)
def test_the_model_has_as_many_parameters_as_the_real_one(write, fields, published):
    assert count(write(fields)) == published


@pytest.mark.parametrize(("field", "more"), [("attention_bias", 16 + 8 + 8 + 16), ("mlp_bias", 24 + 24 + 16)])
def test_biases_count_only_in_the_families_that_read_them(write, field, more):
    assert count(write(TINY | {field: True})) - count(write(TINY)) == 2 * more
    assert count(write(TINY | {field: True, "model_type": "mistral"})) == count(write(TINY))


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"sliding_window": 3}, [None, None]),
        ({"model_type": "mistral"}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 0}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 1, "use_sliding_window": True}, [None, 3]),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            [4096, None],
        ),
    ],
)
def test_which_layers_have_a_window(write, fields, windows):
    assert [block.attn.window for block in recipe(write(TINY | fields)).build().blocks] == windows


def test_a_window_holds_the_token_and_those_just_before_it():
    zeros, values = paddle.zeros([1, 1, 4, 1]), paddle.to_tensor([1.0, 3, 7, 15]).reshape([1, 1, 4, 1])
    np.testing.assert_allclose(causal_attention(zeros, zeros, values, window=2).numpy().ravel(), [1, 2, 5, 11])


def test_fields_without_effect_are_noted_in_either_spelling(write):
    old = recipe(write(TINY | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"}, "attention_dropout": 0.0}))
    new = recipe(write(TINY | {"rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3"}}))
    for chosen in (old, new):
        assert chosen.variant.rotary_base == 5e5
        assert len(chosen.notes) == 2 and "rope_scaling: has no effect" in chosen.notes[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (TINY | {"model_type": "gemma2"}, r':2: model_type: "gemma2" is not supported, only llama, .*--script'),
        (TINY | {"model_type": ["llama"]}, r":2: model_type: .* is not supported"),
        (TINY | {"num_experts": 128}, r":9: num_experts: a llama has no experts; set model_type .*--script"),
        (TINY | {"model_type": "mixtral"}, r": num_local_experts: required; set it"),
        (TINY | TWO_OF_EIGHT | {"model_type": "mixtral", "num_local_experts": 1}, r":10: num_experts_per_tok: 2 is"),
        (TINY | TWO_OF_EIGHT | {"model_type": "mixtral", "num_local_experts": 10**9}, r":9: .* above the limit"),
        ({"vocab": 3}, r": model_type: required; .*set one of llama"),
        (config("llama", 256, 16), r": intermediate_size: required; set it"),
        (TINY | {"hidden_size": None}, r":4: hidden_size: expected an integer"),
        (TINY | {"hidden_size": 16.5}, r":4: hidden_size: expected an integer"),
        (TINY | {"num_attention_heads": 0}, r":7: num_attention_heads: expected an integer >= 1"),
        (TINY | {"num_hidden_layers": 10**9}, r":6: num_hidden_layers: .* above the limit of 1,024 layers; lower it"),
        (TINY | {"vocab_size": 10**18}, r":3: vocab_size: .* above the limit"),
        (TINY | {"head_dim": 2**22}, r":9: head_dim: over all 4 heads, .* above the limit"),
        (TINY | {"hidden_size": 18}, r":4: hidden_size: 18 does not divide among 4 heads; .*set head_dim"),
        (TINY | {"head_dim": 5}, r":9: head_dim: .*set an even head_dim"),
        (TINY | {"num_key_value_heads": 3}, r":8: num_key_value_heads: 3 does not divide"),
        (TINY | {"hidden_act": "gelu"}, r':9: hidden_act: "gelu" is not supported'),
        (TINY | {"layer_types": ["full_attention"]}, r":9: layer_types: has 1 entries for 2 layers"),
        (TINY | {"architectures": ["LlamaForTokenClassification"]}, r":9: architectures: .* not a causal language"),
        ("", r": holds no fields"),
        ('{"model_type": "llama",', r":1: not valid YAML or JSON"),
        pytest.param(" " * 2**21, r": larger than 1 MiB; is this a model's config.json\?", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_field_and_a_way_out(write, fields, message):
    with pytest.raises(ModelError, match=r"config\.json" + message):
        recipe(write(fields))


def test_a_path_without_a_config_is_refused(tmp_path):
    for name in (str(tmp_path), "Qwen/Qwen3-8B", "absent.json"):
        with pytest.raises(ModelError, match=r"no such file; give --model a config\.json that you have downloaded"):
            recipe(name)


def test_a_bundled_name_wins_over_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert recipe("gpt2").width == 768


def test_a_vocabulary_too_small_for_bytes_is_refused_for_training(write):
    with pytest.raises(ModelError, match=r"vocab_size: 50 tokens are too few .*raise it to 256"):
        recipe(write(TINY | {"vocab_size": 50})).dataset(1)


def test_every_command_takes_a_folder(write, tmp_path, command):
    path = write(config("qwen3", 256, 16, 24, 1, 4, 2, head_dim=8, tie_word_embeddings=True))
    model = ("--model", tmp_path, "--batch-size", 2, "--seq-len", 8)
    report = json.loads(command("dry-run", "dp", "--world-size", 2, "--json", *model))
    assert report["ranks"][0]["param_bytes"] == 4 * count(path)
    assert "mesh" in command("plan", "--world-size", 1, "--cluster", "h100", *model)
    assert "match" in command("verify", "dp", "--nproc", 1, *model)
    command("train", "dp", "--nproc", 1, "--steps", 1, *model)
    assert "this command reads it" in command("dry-run", "dp", "--html", path, *model, status=2)


def test_a_model_too_large_for_the_host_is_refused_whatever_the_batch(write, command):
    path = write(config("llama", 2**22, 2**20, 8, 1, 4))
    assert "this host has" in command("train", "dp", "--model", path, "--batch-size", 1, "--seq-len", 4, status=2)
