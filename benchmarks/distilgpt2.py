"""The DistilGPT2 example under each of its strategies, beside the `transformers` library.

    python benchmarks/distilgpt2.py
    python benchmarks/distilgpt2.py logits    # or other parts; the report keeps earlier results for the rest

The first run installs PyTorch and transformers in .peers/transformers. Results go to .peers/distilgpt2, among them
the picture for docs/ and the logits for tests/support/fixtures/. Exits with 1 if logits or losses differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from autostrategy.launch.local import launch
from autostrategy.models.text import read_text

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE.parent / "examples/distilgpt2"
RESULTS, PEER = HERE.parent / ".peers/distilgpt2", HERE.parent / ".peers/transformers"
sys.path.insert(0, str(EXAMPLE))

RANKS = {"one_device": 1, "offload": 1, "mp": 2, "pp": 2}
CURVES = [*RANKS, "resumed", "transformers"]
UPDATES, WARM_UP = 12, 2
LOGIT_TOLERANCE, LOSS_TOLERANCE = 1e-3, 1e-4  # logits reach -150, and losses are near 4
TEXTS = ["The quick brown fox jumps over the lazy dog.", "Naïve café, 北京!", "def f(x):\n    return x + 1", "Hi"]
PROMPT = "The return statement"


def peer(script, *args):
    if not (PEER / "installed").exists():
        print(f"installing PyTorch and transformers in {PEER}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        packages = ["torch==2.13.0", "transformers", "matplotlib"]
        subprocess.run([PEER / "bin/python", "-m", "pip", "install", "--quiet", *packages], check=True)
        (PEER / "installed").touch()
    subprocess.run([PEER / "bin/python", HERE / script, *args], check=True)


def compare_logits(folder):
    """Each side tokenizes and pads for itself."""
    import paddle
    from model import DISTILGPT2, END_OF_TEXT, load_model, load_tokenizer

    peer("distilgpt2_transformers.py", "logits", folder / "logits.npz", RESULTS / "distilgpt2.json", *TEXTS)
    theirs, tokenizer = np.load(folder / "logits.npz"), load_tokenizer(DISTILGPT2)
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(END_OF_TEXT))
    encoded = tokenizer.encode_batch(TEXTS)
    ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
    np.testing.assert_array_equal(ids, theirs["ids"])
    ours = load_model(DISTILGPT2)(paddle.to_tensor(ids), paddle.to_tensor(mask)).numpy()
    gaps = np.abs(ours - theirs["logits"])
    return {"count": gaps.size, "largest": float(np.abs(ours).max()), "gap": float(gaps.max())}


def finetune(layout, folder, updates, *options):
    """Returns the peak of resident memory in the largest rank."""
    script = [EXAMPLE / "finetune.py", EXAMPLE / f"{layout}.yaml", folder / "text.txt"]
    script += ["--stop-after", updates, "--losses", folder / "log.jsonl", *options]
    command = list(map(str, [HERE / "distilgpt2_rank.py", folder, *script]))
    ranks = RANKS[layout]
    if launch(command, ranks) if ranks > 1 else subprocess.run([sys.executable, *command]).returncode:
        sys.exit(f"{layout} failed")
    return max(int(file.read_text()) for file in folder.glob("*.peak"))


def logged(folder):
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return {"losses": [line["loss"] for line in lines], "seconds": [line["seconds"] for line in lines]}


def generated(*options):
    command = [sys.executable, EXAMPLE / "generate.py", PROMPT, *options]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def resume_and_generate(folder):
    finetune("mp", folder, UPDATES // 2, "--output", folder / "run")
    finetune("pp", folder, UPDATES, "--output", folder / "run")
    export = folder / "tuned.safetensors"
    subprocess.run([sys.executable, "-m", "autostrategy", "export", folder / "run", export], check=True)
    return {"losses": logged(folder)["losses"], "before": generated(), "after": generated("--weights", export)}


def finetune_with_transformers(folder):
    from finetune import Paragraphs
    from model import DISTILGPT2, load_tokenizer

    data = Paragraphs((folder / "text.txt").read_text(encoding="utf-8"), load_tokenizer(DISTILGPT2), 32)
    np.save(folder / "batches.npy", np.array([data[index] for index in range(8 * UPDATES)]).reshape(UPDATES, 8, 3, 32))
    peer("distilgpt2_transformers.py", "finetune", folder / "batches.npy", folder / "result.json")
    return json.loads((folder / "result.json").read_text())


def run(part):
    with tempfile.TemporaryDirectory(dir=RESULTS) as name:  # the system's temporary folder may be in memory
        folder = Path(name)
        (folder / "text.txt").write_bytes(read_text(None, 1))
        if part in RANKS:
            return {"peak": finetune(part, folder, UPDATES), **logged(folder)}
        others = {"logits": compare_logits, "resumed": resume_and_generate, "transformers": finetune_with_transformers}
        return others[part](folder)


def report(results):
    """Returns whether everything agrees."""
    agrees = True
    if logits := results.get("logits"):
        print("\n{count:,} logits of up to {largest:.0f} differ from transformers' by {gap:.1e}".format(**logits))
        agrees = logits["gap"] < LOGIT_TOLERANCE
    if curves := {name: results[name] for name in CURVES if name in results}:
        first = next(iter(curves))
        print(f"\n| run | loss differs from {first} by | seconds per update | peak MiB of a rank |\n{'| --- ' * 4}|")
        for name, row in curves.items():
            gap = np.abs(np.subtract(row["losses"], curves[first]["losses"])).max()
            agrees = agrees and gap < LOSS_TOLERANCE
            costs = f"{statistics.median(row['seconds'][WARM_UP:]):.2f} | {row['peak'] >> 20}" if "peak" in row else "|"
            print(f"| {name} | {gap:.1e} | {costs} |")
        (RESULTS / "curves.json").write_text(json.dumps({name: row["losses"] for name, row in curves.items()}))
        peer("distilgpt2_plot.py", RESULTS / "curves.json", RESULTS / "distilgpt2.png")
    if "resumed" in results:
        print("\nbefore: {before!r}\nafter:  {after!r}".format(**results["resumed"]))
    return agrees


def main():
    parts = ["logits", *CURVES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    saved = RESULTS / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for part in chosen:
        print(f"== {part}", flush=True)
        results[part] = run(part)
        saved.write_text(json.dumps(results))
    sys.exit(0 if report(results) else "the results differ")


if __name__ == "__main__":
    main()
