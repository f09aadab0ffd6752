"""Fine-tune SmolLM2 with LoRA on questions and answers, ask it one, and export it for `transformers`.

python -m paddle.distributed.launch --nproc_per_node 2 finetune.py stage3.yaml answers.jsonl
"""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

from autostrategy import auto

import numpy as np
import paddle
from huggingface_hub import snapshot_download
from paddleformers.peft import LoRAConfig, LoRAModel
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
from transformers import AutoTokenizer

IGNORED = -100  # the label of a token that the loss leaves out

# Hugging Face's files have no adapters, lack the prefix that LoRAModel adds, and hold the projections transposed.
HUGGING_FACE = {"rename": {r"\.lora_[AB]$": None, r"^model\.": ""}, "transpose": r"_proj\.weight$"}


def build_model(folder):
    config = LlamaConfig.from_pretrained(str(folder), dtype="float32")
    config.fuse_rms_norm = False  # Paddle has no CPU kernel for it
    config.pad_token_id = None  # Paddle would embed that token as zeros, and SmolLM2 also ends each message with it
    paddle.seed(0)
    with paddle.LazyGuard():  # no weight takes memory until the engine gives each rank its part
        return LoRAModel(LlamaForCausalLM(config), LoRAConfig(target_modules=[".*_proj"], r=8, lora_alpha=16))


def prompt_ids(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def collate(tokenizer, samples):
    """Pad to the batch's longest sample. A position's label is the next token, where that belongs to the answer."""
    prompts = [prompt_ids(tokenizer, sample["question"]) for sample in samples]
    answers = [tokenizer.encode(sample["answer"] + tokenizer.eos_token, add_special_tokens=False) for sample in samples]
    shape = len(samples), max(len(prompt + answer) for prompt, answer in zip(prompts, answers)) - 1
    ids, mask, labels = (np.full(shape, fill, "int64") for fill in (tokenizer.eos_token_id, 0, IGNORED))
    for row, (prompt, answer) in enumerate(zip(prompts, answers)):
        end = len(prompt + answer) - 1
        ids[row, :end], mask[row, :end], labels[row, len(prompt) - 1 : end] = prompt + answer[:-1], 1, answer
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def reply(model, tokenizer, question):
    model.eval()
    ids = paddle.to_tensor([prompt_ids(tokenizer, question)])
    end = tokenizer.eos_token_id
    tokens, _ = model.generate(ids, max_new_tokens=24, eos_token_id=end, pad_token_id=end)
    return tokenizer.decode(tokens[0].tolist(), skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategy", help="a YAML file")
    parser.add_argument("data", type=Path, help='a JSON object on each line, with a "question" and an "answer"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's name or folder")
    parser.add_argument("--output", type=Path, default="output/smollm2", help="training resumes from this folder")
    parser.add_argument("--question", default="What is the capital of Italy?", help="asked after training")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()

    strategy = auto.Strategy(args.strategy)
    samples = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines() if line.strip()]
    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    model, tokenizer = build_model(folder), AutoTokenizer.from_pretrained(folder)

    adapters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    optimizer = paddle.optimizer.AdamW(args.learning_rate, parameters=adapters)
    engine = auto.Engine(model, optimizer=optimizer, strategy=strategy)
    engine.load(folder, **HUGGING_FACE)
    engine.fit(
        samples,
        collate_fn=partial(collate, tokenizer),
        batch_size=args.batch_size,
        epochs=args.epochs,
        log_freq=1,
        save_dir=args.output / "checkpoints",
        keep=1,
    )

    with engine.whole_weights():
        print("Reply:", reply(model, tokenizer, args.question))
        model.merge()  # adds each adapter's product to its frozen matrix
    engine.export(args.output / "merged", **HUGGING_FACE, metadata={"format": "pt"})
    if paddle.distributed.get_rank() == 0:
        shutil.copyfile(folder / "config.json", args.output / "merged/config.json")
        tokenizer.save_pretrained(args.output / "merged")


if __name__ == "__main__":
    main()
