"""The DistilGPT2 example with the published weights. `benchmarks/distilgpt2.py logits` writes the expected values."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from launching import run_ranks
from parity import eager_step
from paths import FIXTURES, ROOT

from autostrategy.checkpoint.weights_file import export

EXAMPLE = ROOT / "examples/distilgpt2"
EXPECTED = json.loads((FIXTURES / "distilgpt2.json").read_text())
SAMPLES = EXPECTED["samples"]
TEXT = "The zebra paints teacups.\n\nHi\n\n" * 8


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        import finetune
        import generate
        import model

        yield model, finetune, generate
    for name in ("model", "finetune", "generate"):
        del sys.modules[name]


@pytest.fixture(scope="module")
def folder(example):
    """The published files, as the local folder in which the hub's client keeps them."""
    model = example[0]
    try:
        paths = [model.fetch(model.DISTILGPT2, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def pretrained(example, folder):
    return example[0].load_model(folder), example[0].load_tokenizer(folder)


def test_a_padded_batch_has_the_logits_and_the_loss_of_transformers(example, pretrained):
    model, tokenizer = pretrained
    assert [tokenizer.encode(sample["text"]).ids for sample in SAMPLES] == [sample["ids"] for sample in SAMPLES]
    ids = paddle.to_tensor([sample["ids"] + [50256] * (14 - len(sample["ids"])) for sample in SAMPLES])
    mask = (ids != 50256).astype("int64")
    logits = model(ids, mask)
    for row, sample in zip(logits.numpy(), SAMPLES):
        np.testing.assert_allclose(row[len(sample["ids"]) - 1, EXPECTED["columns"]], sample["last_logits"], rtol=1e-5)
    labels = paddle.where(ids != 50256, ids, paddle.full_like(ids, -100))
    assert example[0].next_token_loss(logits[:, :-1], labels[:, 1:]).item() == pytest.approx(EXPECTED["loss"], rel=1e-5)


def test_it_continues_a_prompt_as_transformers_does(example, pretrained):
    assert example[2].generate(*pretrained, SAMPLES[-1]["text"], 4) == SAMPLES[-1]["continued"]


def test_every_token_after_a_paragraphs_first_is_a_label_once(example, pretrained):
    data = example[1].Paragraphs(f"{SAMPLES[0]['text']}\n \nHi\n", pretrained[1], 4)
    ids, mask, labels = np.array([data[index] for index in range(len(data))]).swapaxes(0, 1)
    first, second = SAMPLES[0]["ids"], SAMPLES[-1]["ids"]
    assert sorted(zip(ids[mask == 1], labels[mask == 1])) == sorted(zip(first + second, [*first[1:], 50256, 50256]))
    assert set(labels[mask == 0]) == {-100}


def test_a_run_that_moves_from_mp_to_pp_equals_plain_paddle_and_so_does_its_export(example, folder, tmp_path):
    """With the first two of the six blocks, to save time. The tokenizer and the tied table are whole."""
    loading, finetune, generate = example
    short, run, text, log = (tmp_path / name for name in ("short", "run", "text.txt", "losses.jsonl"))
    short.mkdir()
    (short / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"n_layer": 2}))
    for name in ("tokenizer.json", "model.safetensors"):
        (short / name).symlink_to(folder / name)
    text.write_text(TEXT)
    options = [text, "--model", short, "--output", run, "--losses", log, "--length", 6, "--batch-size", 4]
    try:
        for updates, layout in enumerate(["mp.yaml", "pp.yaml"], 1):
            run_ranks(EXAMPLE / "finetune.py", 2, EXAMPLE / layout, *options, "--stop-after", updates, timeout=300)
        export(run, run / "tuned.safetensors")
        tuned = loading.load_model(short, run / "tuned.safetensors")
    finally:
        shutil.rmtree(run, ignore_errors=True)  # nearly a gigabyte, and pytest keeps its last folders

    plain, tokenizer = loading.load_model(short), loading.load_tokenizer(short)
    data, optimizer = finetune.Paragraphs(TEXT, tokenizer, 6), finetune.make_optimizer(plain, 1e-4)
    batches = np.array([data[index] for index in range(8)]).reshape(2, 4, 3, 6).transpose(0, 2, 1, 3).copy()
    expected = []
    for ids, mask, labels in batches:
        expected.append(eager_step(plain, loading.next_token_loss, optimizer, [ids, mask], labels))
        optimizer._learning_rate.step()
    np.testing.assert_allclose([json.loads(line)["loss"] for line in log.read_text().splitlines()], expected, rtol=2e-5)
    ids, mask, labels = map(paddle.to_tensor, batches[1])
    after = [loading.next_token_loss(each(ids, mask), labels).item() for each in (tuned, plain)]
    assert after[0] == pytest.approx(after[1], rel=2e-5) and after[0] < expected[1] - 0.1
    assert generate.generate(tuned, tokenizer, "The zebra", 2) == generate.generate(plain, tokenizer, "The zebra", 2)
