"""What saving, loading and exporting cost, beside plain file work on the same bytes.

    python benchmarks/checkpoint_time.py [--mib 32 256] [--rounds 5] [--folder PATH]

The weights, of 1 MiB each, lie in one bucket, and AdamW's moments triple the bytes. The plain work is to hash, write
and sync the bytes for a save or an export, to read and hash them for a load, and to copy them for state_dict(). Each
figure is the best of the rounds. It exits with status 1 if a save takes over twice as long as its plain work, or if a
row's ratio at the last size is over twice that at the first.
"""

import argparse
import hashlib
import logging
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import paddle

from autostrategy import auto
from autostrategy.checkpoint import weights_file

WIDTH, BLOCK = 512, 1 << 22
SAVE_LIMIT = GROWTH_LIMIT = 2


def write(path, data):
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for start in range(0, len(data), BLOCK):
            digest.update(data[start : start + BLOCK])
            file.write(data[start : start + BLOCK])
        file.flush()
        os.fsync(file.fileno())


def read(path):
    hashlib.sha256(path.read_bytes())


def seconds(work, clock):
    start = clock()
    work()
    return clock() - start


def rows(mib, folder):
    """Each row's name, our work, and the plain work."""
    model = paddle.nn.Sequential(*(paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(mib)))
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    strategy = {"sharding": {"enable": True, "stage": 1, "param_bucket_size_numel": mib << 18}}
    engine = auto.Engine(model, paddle.nn.MSELoss(), optimizer, strategy=strategy)
    x = np.ones((2, WIDTH), "float32")
    engine.step(x, x)
    state = np.random.default_rng(0).integers(0, 256, 3 * mib << 20, np.uint8)
    weights, saved = state[: mib << 20], folder / "checkpoint"
    write_weights = partial(write, folder / "weights", weights)
    yield "save", partial(engine.save, saved), partial(write, folder / "state", state)
    yield "state_dict()", engine.state_dict, weights.copy
    yield "the model's numpy()", lambda: [weight.numpy() for weight in model.parameters()], weights.copy
    yield "inference model", partial(engine.save, folder / "inference", training=False), write_weights
    yield "export", partial(weights_file.export, saved, folder / "weights.safetensors"), write_weights
    yield "load", partial(engine.load, saved), partial(read, folder / "state")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, nargs="+", default=[32, 256], help="of weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure [the temporary one]")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    logging.getLogger("autostrategy").setLevel(logging.ERROR)
    print(f"  MiB  {'':<20}  ours s  plain s  ratio")
    ratios = {}
    for mib in options.mib:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for name, *works in rows(mib, Path(folder)):
                ours, peer = np.min([[seconds(work, clock) for work in works] for _ in range(options.rounds)], 0)
                ratios.setdefault(name, []).append(ours / peer)
                print(f"{mib:5}  {name:<20}{ours:8.3f}{peer:9.3f}{ours / peer:7.2f}", flush=True)
    missed = [f"{name} is not linear" for name, found in ratios.items() if found[-1] > GROWTH_LIMIT * found[0]]
    missed += ["save is too slow"] * bool(max(ratios["save"]) > SAVE_LIMIT)
    if missed:
        print(f"missed: {'; '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
