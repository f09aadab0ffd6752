"""The activation memory of a rank under context parallelism, against that of one device.

    python benchmarks/context.py

It is the allocator's peak during the second update, above what is held between updates, on the fullest rank.
"""

import argparse
import sys

import numpy as np
import paddle

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.comm import launched, world
from autostrategy.launch.local import launch
from autostrategy.models.llama import Llama

RANKS, VOCAB, WIDTH, HEADS, BLOCKS, HIDDEN, LENGTH = 4, 1024, 256, 8, 4, 688, 1024
TARGET = 0.35


def activation_bytes(shared, fused, cp):
    """Each group of cp ranks gets one sequence."""
    model = Llama(VOCAB, WIDTH, HEADS, shared, BLOCKS, HIDDEN)
    strategy = {"mesh": {"cp": cp}, "fused_passes": {"enable": fused}}
    optimizer = paddle.optimizer.SGD(0.01, model.parameters())
    engine = auto.Engine(model, paddle.nn.CrossEntropyLoss(), optimizer, strategy=strategy)
    batch = np.random.default_rng(0).integers(0, VOCAB, (2, RANKS // cp, LENGTH))
    engine.step(*batch)
    tensors.peak_bytes(reset=True)
    idle = tensors.peak_bytes()
    engine.step(*batch)
    return max(world().group(tuple(range(RANKS))).exchange(tensors.peak_bytes() - idle, "peaks"))


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if launched()[1] == 1:
        return launch(sys.argv, RANKS, timeout=900)
    for shared, fused in ((HEADS, False), (HEADS, True), (1, True)):
        whole, split = (activation_bytes(shared, fused, cp) for cp in (1, RANKS))
        if launched()[0] == 0:
            sizes = f"{whole / 2**20:.0f} MiB alone and {split / 2**20:.0f} MiB at cp {RANKS}"
            verdict = f"{split / whole:.2f}, {'within' if split <= TARGET * whole else 'above'} the target of {TARGET}"
            print(f"{shared} key heads, {'fused' if fused else 'unfused'}: {sizes}: {verdict}")


if __name__ == "__main__":
    sys.exit(main())
