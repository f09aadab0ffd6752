"""An update under expert parallelism against one under stage 3, on two ranks, for a model that is mostly experts.

    python benchmarks/experts.py [--turns 7]

Each rank has one thread. The strategies take turns, and the median turn counts. Stage 3 is taken at its best.
"""

import argparse
import gc
import statistics
import sys
import time

import numpy as np
import paddle

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.comm import launched, world
from autostrategy.launch.local import launch
from autostrategy.models.llama import FeedForward, Llama
from autostrategy.models.llama_variant import Experts, LlamaVariant

VOCAB, WIDTH, HEADS, BLOCKS, SAMPLES, LENGTH = 1024, 512, 8, 4, 8, 128
EXPERTS = Experts(number=16, chosen=2, hidden=512)
STAGE3 = {"enable": True, "stage": 3}
STRATEGIES = {
    "ep 2": {"mesh": {"ep": 2}},
    "stage 3": {"sharding": STAGE3},
    "stage 3, overlapped": {"sharding": STAGE3 | {"enable_overlap": True}},
}
TARGET = 1.3


class Listed(paddle.nn.Layer):
    """A list of layers, to each of which the model gathers its tokens itself."""

    def __init__(self):
        super().__init__()
        self.router = paddle.nn.Linear(WIDTH, EXPERTS.number, bias_attr=False)
        self.experts = paddle.nn.LayerList(FeedForward(WIDTH, EXPERTS.hidden) for _ in range(EXPERTS.number))

    def forward(self, x):
        tokens = x.reshape([-1, WIDTH])
        scores, chosen = paddle.topk(self.router(tokens), EXPERTS.chosen)
        weights, total = paddle.nn.functional.softmax(scores), paddle.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            places = paddle.nonzero(chosen == number)
            rows = expert(paddle.gather(tokens, places[:, 0])) * paddle.gather_nd(weights, places).unsqueeze(-1)
            total = paddle.index_add(total, places[:, 0], 0, rows)
        return total.reshape(x.shape)


def started(form, strategy, batch):
    """A warm engine, and the bytes that it adds to the allocator's peak."""
    gc.collect()
    tensors.peak_bytes(reset=True)
    before = tensors.peak_bytes()
    paddle.seed(0)
    model = Llama(VOCAB, WIDTH, HEADS, HEADS, BLOCKS, WIDTH, LlamaVariant(experts=EXPERTS))
    for block in model.blocks if form == "listed" else ():
        block.mlp = Listed()
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    strategy = strategy | {"fused_passes": {"enable": True}}
    engine = auto.Engine(model, paddle.nn.CrossEntropyLoss(), optimizer, strategy=strategy)
    engine.step(*batch)
    tensors.peak_bytes(reset=True)
    engine.step(*batch)
    return engine, tensors.peak_bytes() - before


def compare(form, turns):
    everyone = world().group((0, 1))
    batches = np.random.default_rng(0).integers(0, VOCAB, (1 + turns, 2, SAMPLES, LENGTH))
    engines = {name: started(form, strategy, batches[0]) for name, strategy in STRATEGIES.items()}
    times = {name: [] for name in engines}
    for batch in batches[1:]:
        for name, (engine, _) in engines.items():
            everyone.barrier("a turn")
            start = time.perf_counter()
            engine.step(*batch)
            times[name].append(max(everyone.exchange(time.perf_counter() - start, "times")))
    if everyone.rank == 0:
        seconds = {name: statistics.median(each) for name, each in times.items()}
        for name, (_, peak) in engines.items():
            print(f"{form:<9}{name:<22}{1000 * seconds[name]:6.0f} ms{peak / 2**20:6.0f} MiB")
        ours, *others = seconds.values()
        ratio = min(others) / ours
        print(f"ep is {ratio:.2f}x as fast; the target of {TARGET}x is {'met' if ratio >= TARGET else 'missed'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=7, help="how many updates of each are timed")
    turns = parser.parse_args().turns
    if launched()[1] == 1:
        return launch(sys.argv, 2, timeout=900)
    for form in ("stacked", "listed"):
        compare(form, turns)


if __name__ == "__main__":
    sys.exit(main())
