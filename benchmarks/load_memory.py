"""The memory that a rank needs to load pretrained weights at sharding stage 3, as a share of the model's bytes.

    python benchmarks/load_memory.py [--ranks 4] [--width 512] [--layers 24] [--vocabulary 32000]

A lazily built Llama loads a bfloat16 safetensors file with transposed matrices, and then exports it again. The figure
is the growth of the process's resident memory at its peak, on the worst rank. It exits with status 1 if the load's is
over the rank's share of the weights by more than 0.15.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import safetensors.numpy
from paddle.static import InputSpec

from autostrategy import auto
from autostrategy.backend import host
from autostrategy.comm import launched, world
from autostrategy.launch.local import launch
from autostrategy.models.llama import Llama

MARGIN = 0.15


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def growth(work):
    host.trim()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def measure(options, folder, group):
    with paddle.LazyGuard():
        model = Llama(options.vocabulary, options.width, 8, 8, options.layers, options.width * 11 // 4)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if group.rank == 0:
        arrays = {key: np.ones(shape[::-1], ml_dtypes.bfloat16) for key, shape in shapes.items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors")
        del arrays
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    strategy = {"sharding": {"enable": True, "stage": 3}}
    engine = auto.Engine(model, paddle.nn.CrossEntropyLoss(), optimizer, strategy=strategy)
    ids = [InputSpec([group.size, 8], "int64", name) for name in ("ids", "labels")]
    engine.prepare(*ids, mode="train", init_parameters=False)  # so that the load places the weights at once
    nbytes = 4 * sum(np.prod(shape) for shape in shapes.values())
    works = {
        "load": lambda: engine.load(folder, transpose="."),
        "export": lambda: engine.export(folder / "out", transpose=".", dtype="bfloat16"),
    }
    shares = {name: max(group.exchange(growth(work), "the peaks")) / nbytes for name, work in works.items()}
    largest = 4 * max(np.prod(shape) for shape in shapes.values()) / nbytes
    print(f"{nbytes / 2**20:.0f} MiB of float32 weights on {group.size} ranks; the largest is {largest:.2f} of them")
    print("\n".join(f"{name:<8}{share:.2f}" for name, share in shares.items()))
    return shares["load"] > 1 / group.size + MARGIN


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"ranks": 4, "width": 512, "layers": 24, "vocabulary": 32000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if launched()[1] != options.ranks:
        return launch(sys.argv, options.ranks, timeout=900)
    group = world().group(tuple(range(options.ranks)))
    with tempfile.TemporaryDirectory() as own:
        return int(measure(options, Path(group.exchange(own, "the folder")[0]), group))


if __name__ == "__main__":
    sys.exit(main())
