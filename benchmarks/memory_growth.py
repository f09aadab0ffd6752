"""Whether memory grows from one update to the next, under each feature, beside an eager loop on the same model.

    python benchmarks/memory_growth.py [--ranks 1 2] [--rows WORD ...] [--updates 100]

It counts the bytes that malloc has handed out, Python's objects among them, which shows a leak long before resident
memory does. It needs glibc. It exits with status 1 if a row grows by 16 bytes an update, half of malloc's least block.
"""

import argparse
import ctypes
import gc
import logging
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from autostrategy.launch.local import launch
from autostrategy.models.recipes import GPTRecipe

GPT = GPTRecipe(name="gpt", learning_rate=1e-4, vocab=32, width=16, heads=2, layers=2, batch_size=4, seq_len=8)
WARM_UP, SPANS, LIMIT = 40, 3, 16
ON = {"enable": True}
# Python's objects come from malloc, and freed blocks do not wait in its caches, where they would count as used.
ENVIRONMENT = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


def gpt():
    return GPT.build(), GPT.loss(), *np.random.default_rng(0).integers(0, GPT.vocab, (2, GPT.batch_size, GPT.seq_len))


def convolutions():
    """With buffers, dropout and a gradient hook."""
    from paddle import nn
    from paddle.vision.models.resnet import BasicBlock

    model = nn.Sequential(BasicBlock(4, 4), nn.Dropout(0.1), BasicBlock(4, 4), nn.RReLU())
    model[0].conv1.weight.register_hook(lambda grad: grad * 2)
    return model, nn.MSELoss(), *np.random.default_rng(0).random((2, 4, 4, 4, 4), "float32")


def step(engine, inputs, labels):
    engine.step(inputs, labels)


class Row(NamedTuple):
    strategy: dict | None  # None for the eager loop
    task: Callable = gpt
    optimizer: str = "AdamW"
    work: Callable = step


def rows(ranks, folder):
    stage = {number: {"sharding": ON | {"stage": number}} for number in (1, 2, 3)}
    nvme = {"device": "nvme", "nvme_path": folder}
    ahead = nvme | {"pipeline_read": True, "pipeline_write": True}
    overlapped = {"sharding": ON | {"stage": 3, "enable_overlap": True}}
    compression = yaml.safe_load((Path(__file__).parents[1] / "configs/compression.yaml").read_text())
    sizes = cycle((2, 3, 4))

    def varying(engine, inputs, labels):
        size = next(sizes)
        engine.step(inputs[:size], labels[:size])

    def evaluating(engine, inputs, labels):
        engine.step(inputs, labels)
        engine.evaluate(list(zip(inputs, labels)), batch_size=4, verbose=0)
        engine.predict(list(zip(inputs)), batch_size=4, verbose=0)

    def saving(engine, inputs, labels):
        engine.step(inputs, labels)
        engine.save(f"{folder}/checkpoint")
        engine.state_dict()

    def parking(engine, inputs, labels):
        engine.step(inputs, labels)
        engine.offload_states(device="nvme", nvme_path=folder)

    found = {
        "eager Paddle": Row(None),
        "no strategy": Row({}),
        "stage 1, nvme": Row(stage[1] | {"offload": {"optimizer": nvme}}),
        "stage 2": Row(stage[2]),
        "stage 3": Row(stage[3]),
        "stage 3, nvme": Row(stage[3] | {"offload": {"optimizer": ahead, "param": nvme | {"max_in_cpu": 0}}}),
        "profiler": Row(overlapped | {"profiler": ON | {"trace_path": f"{folder}/trace.json"}}),
        "fused": Row({"fused_passes": ON, "dp_optimization": ON}),
        "amp": Row({"amp": ON | {"level": "o2", "dtype": "float16"}}),
        "recompute": Row({"recompute": ON}),
        "gradient merge": Row({"gradient_merge": ON | {"k_steps": 2}}),
        "qat": Row({"qat": ON}),
        "compression": Row(compression),
        "convolutions": Row({}, convolutions),
        "convolutions, fused": Row({"fused_passes": ON, "recompute": ON}, convolutions),
        "Lamb": Row(stage[2], optimizer="Lamb"),
        "RMSProp": Row({}, optimizer="RMSProp"),
        "varying batches": Row(stage[3], work=varying),
        "evaluating": Row(stage[3], work=evaluating),
        "saving": Row(stage[3], work=saving),
        "offload_states": Row(stage[1], work=parking),
    }
    if ranks > 1:
        found["pipeline"] = Row({"mesh": {"pp": ranks}, "pipeline": {"accumulate_steps": 2}})
        found["mp"] = Row({"mesh": {"mp": 2}})
        found["mp, sp"] = Row({"mesh": {"mp": 2, "sp": True}})
    return found


class Mallinfo(ctypes.Structure):
    _fields_ = (("_a", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("_b", ctypes.c_size_t * 2))
    _fields_ += (("used", ctypes.c_size_t), ("_c", ctypes.c_size_t * 2))


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo


def allocated():
    gc.collect()
    sys._clear_type_cache()  # it holds a changing set of names
    info = mallinfo()
    return info.used + info.mapped


def growth(step, updates):
    """Bytes an update, in the span that grew least: a leak shows in all, and a cache that fills in only some."""
    marks = []
    for count in (WARM_UP, *[updates] * SPANS):
        for _ in range(count):
            step()
        marks.append(allocated())
    return min(after - before for before, after in pairwise(marks)) / updates


def stepper(row):
    import paddle

    from autostrategy import auto

    model, loss, inputs, labels = row.task()
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = getattr(paddle.optimizer, row.optimizer)(1e-4, parameters=model.parameters(), grad_clip=clip)
    if row.strategy is not None:
        engine = auto.Engine(model, loss, optimizer, strategy=row.strategy)
        return lambda: row.work(engine, inputs, labels)

    def eager():
        loss(model(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).backward()
        optimizer.step()
        optimizer.clear_grad()

    return eager


def work(options):
    from autostrategy.comm import world

    logging.getLogger("autostrategy").setLevel(logging.ERROR)
    group, missed = world().group(tuple(range(world().size))), []
    for name, row in rows(group.size, options.work).items():
        if any(word in name for word in options.rows):
            worst = max(group.exchange(growth(stepper(row), options.updates), name))
            print(f"{group.size:5}  {name:<20}{worst:16.1f}", flush=True)
            missed += [name] * (row.strategy is not None and worst >= LIMIT)
    if missed:
        print(f"missed: {'; '.join(missed)}", flush=True)
    return int(bool(missed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rows", nargs="+", default=[""], metavar="WORD")
    parser.add_argument("--updates", type=int, default=100, help="in each of the three spans that are measured")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options)
    print(f"ranks  {'':<21}bytes an update", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        argv = [str(Path(__file__).resolve()), *sys.argv[1:], "--work", folder]
        return max(launch(argv, ranks, timeout=1800, env=ENVIRONMENT) for ranks in options.ranks)


if __name__ == "__main__":
    sys.exit(main())
