"""The SmolLM2 example on a tiny random Llama: an epoch at stage 3, and a second one under mp.

The last test takes the published model. It runs only if TORCH_PYTHON names a Python that has PyTorch and transformers.
"""

import json
import os
import re
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import hugging_face_llama as llama
import numpy as np
import paddle
import pytest
from census.case import map_arrays
from launching import run_ranks
from paths import ROOT
from scipy.special import log_softmax

from autostrategy import auto

EXAMPLE = ROOT / "examples/smollm2"
DATA = EXAMPLE / "answers.jsonl"
SAMPLES = [json.loads(line) for line in DATA.read_text().splitlines()]
BATCHES = [SAMPLES[first : first + 4] for first in range(0, len(SAMPLES), 4)]
QUESTION, RATE = SAMPLES[0]["question"], 1e-2
BFLOAT16 = 2**-8  # the relative error of one rounding


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE / "finetune.py")))


def fine_tune(example, base, output, *options):
    options = [*options, "--model", base, "--output", output]
    logs = [
        run_ranks(EXAMPLE / "finetune.py", 2, EXAMPLE / layout, *options, "--epochs", epochs, timeout=420).logs[0]
        for epochs, layout in enumerate(["stage3.yaml", "mp.yaml"], 1)
    ]
    losses = [[float(loss) for loss in re.findall(r"step \S+  loss (\S+)", log)] for log in logs]
    tokenizer = example.AutoTokenizer.from_pretrained(output / "merged")
    return SimpleNamespace(
        base=base, merged=output / "merged", saved=output / "checkpoints", logs=logs, losses=losses, tokenizer=tokenizer
    )


@pytest.fixture(scope="module")
def job(example, tmp_path_factory):
    output = tmp_path_factory.mktemp("smollm2")
    llama.write_tiny(base := output / "base", " ".join(text for sample in SAMPLES for text in sample.values()))
    return fine_tune(example, base, output, DATA, "--question", QUESTION, "--learning-rate", RATE)


def eager_model(example, job, path, **mapping):
    """A float32 model with the weights of `path`, whose adapters are not merged."""
    engine = auto.Engine(model := example.build_model(job.base))
    engine.load(path, load_optimizer=False, **mapping)
    weights = {key.removeprefix("model."): value for key, value in engine.state_dict().items()}
    model = example.LoRAModel(example.LlamaForCausalLM(model.config), model.lora_config)
    assert model.model.set_state_dict(weights) == ([], [])
    return model


def test_the_first_loss_is_the_pretrained_models_on_the_answers_without_padding(example, job):
    terms = []
    for sample in BATCHES[0]:
        prompt = example.prompt_ids(job.tokenizer, sample["question"])
        ids = prompt + job.tokenizer.encode(sample["answer"] + " <end>")
        scores = log_softmax(llama.logits(job.base, ids), -1)
        terms += [-scores[position - 1, ids[position]] for position in range(len(prompt), len(ids))]
    assert job.losses[0][0] == pytest.approx(np.mean(terms), rel=BFLOAT16)


def test_both_runs_together_have_the_losses_of_one_eager_run(example, job):
    model = eager_model(example, job, job.base, **example.HUGGING_FACE)
    optimizer = paddle.optimizer.AdamW(RATE, parameters=[each for each in model.parameters() if not each.stop_gradient])
    batches, expected = [example.collate(job.tokenizer, samples) for samples in BATCHES], []
    assert len({batch["input_ids"].shape for batch in batches}) > 2
    for batch in 2 * batches:
        loss = model(**map_arrays(paddle.to_tensor, batch))[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        expected.append(loss.item())
    np.testing.assert_allclose(job.losses, np.reshape(expected, (2, -1)), rtol=2 * BFLOAT16)
    assert expected[len(batches)] < 0.9 * expected[0]


def test_the_export_is_a_hugging_face_folder_with_the_logits_of_the_tuned_model(example, job):
    assert llama.read(job.merged).keys() == llama.read(job.base).keys() | {"lm_head.weight"}
    ids = example.prompt_ids(job.tokenizer, QUESTION)
    expected = eager_model(example, job, job.saved)(paddle.to_tensor([ids]))[0][0].numpy()
    np.testing.assert_allclose(llama.logits(job.merged, ids), expected, atol=2e-5)
    assert np.abs(llama.logits(job.base, ids) - expected).max() > 0.5


def test_the_reply_is_the_likeliest_of_the_export(example, job):
    prompt, reply = example.prompt_ids(job.tokenizer, QUESTION), []
    while len(reply) < 24 and job.tokenizer.eos_token_id not in reply:
        reply.append(int(llama.logits(job.merged, prompt + reply)[-1].argmax()))
    text = job.tokenizer.decode(reply, skip_special_tokens=True)
    assert text and f"Reply: {text}\n" in job.logs[1]


def test_a_checkpoint_leaves_out_the_pretrained_weights(job):
    tensors = llama.read(job.saved / "final")
    assert tensors and [name for name in tensors if name.partition(":")[0].endswith(".weight")] == []


IN_TRANSFORMERS = """
import json, sys, numpy, torch, transformers
folder, question, out = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
reply = tokenizer.decode(tokens, skip_special_tokens=True)
numpy.savez(out, logits=model(**prompt).logits[0].detach().numpy(), reply=reply)
"""


@pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="TORCH_PYTHON names no Python with PyTorch")
def test_transformers_gives_the_logits_and_the_reply_of_the_published_model_after_training(example, tmp_path):
    patterns, question = ["*.json", "*.safetensors"], "What is the capital of Italy?"
    base = Path(example.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
    (data := tmp_path / "eight.jsonl").write_text("\n".join(map(json.dumps, SAMPLES[:8])))
    job = fine_tune(example, base, tmp_path, data, "--question", question)
    command = [os.environ["TORCH_PYTHON"], "-c", IN_TRANSFORMERS, job.merged, question, tmp_path / "found.npz"]
    subprocess.run(command, check=True, timeout=300)

    found, ids = np.load(tmp_path / "found.npz"), example.prompt_ids(job.tokenizer, question)
    expected = eager_model(example, job, job.saved)(paddle.to_tensor([ids]))[0][0].numpy()
    largest, difference = np.abs(expected).max(), np.abs(found["logits"] - expected).max()
    print(*job.logs, f"{expected.size} logits of up to {largest:.1f} differ by at most {difference:.1e}", sep="\n")
    assert difference < 1e-4 * largest
    assert f"Reply: {found['reply']}\n" in job.logs[1]
    assert job.losses[1][0] < job.losses[0][0]
