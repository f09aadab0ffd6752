"""What recompute and mixed precision save on an activation-heavy 16-block transformer, and what they cost.

    OMP_NUM_THREADS=1 python benchmarks/recompute.py [--updates 5]

Memory is measured in a new process for each strategy. Times are CPU seconds, and the strategies take turns, so
that a busy machine slows them alike.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import psutil

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.models.gpt import GPT

VOCAB, WIDTH, HEADS, BLOCKS, LENGTH, SAMPLES = 256, 128, 4, 16, 256, 16
INPUTS, LABELS = np.random.default_rng(0).integers(0, VOCAB, (2, SAMPLES, LENGTH))
RECOMPUTE = {"recompute": {"enable": True}}
O1, O2 = ({"amp": {"enable": True, "dtype": "bfloat16", "level": level}} for level in ("o1", "o2"))
STRATEGIES = {"plain": {}, "recompute": RECOMPUTE, "amp o1": O1, "amp o2": O2, "recompute, amp o2": RECOMPUTE | O2}
MOST_MEMORY, MOST_TIME = 0.25, 1.4


def peak_resident() -> int:
    """psutil has no figure for the peak."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def trainer(name: str, *sizes: int) -> auto.Engine:
    model = GPT(VOCAB, *(sizes or (WIDTH, HEADS, BLOCKS, LENGTH)))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    return auto.Engine(model, paddle.nn.CrossEntropyLoss(), optimizer, strategy=STRATEGIES[name])


def memory(name: str) -> dict[str, float]:
    # A toy model loads the libraries first, which belong to the idle process.
    trainer(name, 8, 2, 2, 4).step(INPUTS[:2, :4], LABELS[:2, :4])
    idle, engine = psutil.Process().memory_info().rss, trainer(name)
    for _ in range(2):
        engine.step(INPUTS, LABELS)
    return {"allocator": tensors.peak_bytes(), "resident": peak_resident() - idle}


def seconds(names: list[str], updates: int) -> dict[str, float]:
    engines = {name: trainer(name) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + updates):
        for name, engine in engines.items():
            start = time.process_time()
            engine.step(INPUTS, LABELS)
            times[name].append(time.process_time() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=5, help="how many are timed")
    parser.add_argument("--alone", choices=STRATEGIES, help="measure only this strategy's memory, and print JSON")
    args = parser.parse_args()
    if args.alone:
        print(json.dumps(memory(args.alone)))
        return
    rows = {}
    print(f"{'':<18}{'allocator peak':>20}{'resident':>20}{'CPU time':>20}")
    for name, taken in seconds(list(STRATEGIES), args.updates).items():
        run = subprocess.run([sys.executable, __file__, "--alone", name], capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr)
        row = rows[name] = json.loads(run.stdout.splitlines()[-1]) | {"time": taken}
        shown = {key: f"{value:.2f} s" if key == "time" else f"{value / 2**20:.0f} MiB" for key, value in row.items()}
        cells = (f"{shown[key]} ({row[key] / rows['plain'][key]:.2f})" for key in row)
        print(f"{name:<18}" + "".join(f"{cell:>20}" for cell in cells), flush=True)
    ratios = {key: value / rows["plain"][key] for key, value in rows["recompute"].items()}
    met = max(ratios["allocator"], ratios["resident"]) <= MOST_MEMORY and ratios["time"] <= MOST_TIME
    print(f"recompute's target, {MOST_MEMORY} of the memory in {MOST_TIME} of the time: {'met' if met else 'missed'}")


if __name__ == "__main__":
    main()
