"""Seconds per update of other people's models at realistic sizes: eager Paddle, no strategy, and `fused_passes`.

Run it alone, with the Python of the environment that `make libraries-setup` builds. Eager Paddle runs with one BLAS
thread and with all, and the better time counts. The run with no strategy has the same setting as that one.
"""

import argparse
import os
import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.vision import models as vision

from autostrategy import auto
from autostrategy.runtime import routines

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "libraries"))
from census.case import eager_loss
from census.models import classification, formers, nlp

CLASSES = classification.CLASSES
WARM_UP = 8  # updates at most. Some models change their own state in their first calls, and are compiled again.


def classifier(make, samples, size):
    def batch(rng):
        return {"x": rng.standard_normal((samples, 3, size, size), "float32"), "y": rng.integers(0, CLASSES, samples)}

    return make, batch, lambda model, batch: nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def pp_lcnet():
    return classification.backbone("legendary_models.pp_lcnet", "PPLCNet_x1_0")


class Crnn(nn.Layer):
    """Shi, Bai and Yao's network for reading lines of text."""

    def __init__(self):
        super().__init__()
        layers, widths = [], (1, 64, 128, 256, 256, 512, 512)
        for before, after, pool in zip(widths, widths[1:], (2, 2, None, (2, 1), None, (2, 1))):
            layers += [nn.Conv2D(before, after, 3, padding=1, bias_attr=False), nn.BatchNorm2D(after), nn.ReLU()]
            layers += [nn.MaxPool2D(pool)] if pool else []
        self.features = nn.Sequential(*layers, nn.Conv2D(512, 512, 2), nn.ReLU())
        self.lstm, self.head = nn.LSTM(512, 256, 2, direction="bidirect"), nn.Linear(512, 37)

    def forward(self, x):
        return self.head(self.lstm(self.features(x).squeeze(2).transpose([0, 2, 1]))[0]).transpose([1, 0, 2])


def lines(rng, samples=16):
    x, text = rng.standard_normal((samples, 1, 32, 100), "float32"), rng.integers(1, 37, (samples, 8), "int32")
    return {"x": x, "text": text, "steps": np.full(samples, 24), "lengths": np.full(samples, 8)}


def ctc(model, batch):
    return nn.functional.ctc_loss(model(batch["x"]), batch["text"], batch["steps"], batch["lengths"])


def padded_text(samples, length, vocabulary):
    def batch(rng):
        ids, mask = (
            rng.integers(1, vocabulary, (samples, length)),
            np.arange(length) < rng.integers(length // 2, length, (samples, 1)),
        )
        return {"input_ids": ids, "attention_mask": mask.astype("int64"), "labels": np.where(mask, ids, -100)}

    return batch


def own_loss(model, batch):
    result = model(**batch)
    return result[0] if isinstance(result, tuple | list) else result["loss"]


def decoder(folder, name, vocabulary, width, inner, heads, groups, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": width // heads}
    return lambda: formers.causal_lm(folder, name, max_position_embeddings=512, initializer_range=0.02, **sizes, **more)


def bert():
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
    return nlp.pretrained_class("BertForMaskedLM", {"vocab_size": 8192, **sizes})


WORKLOADS = {
    "mobilenet-v2": classifier(lambda: vision.mobilenet_v2(num_classes=CLASSES), 8, 224),
    "mobilenet-v3": classifier(lambda: vision.mobilenet_v3_large(num_classes=CLASSES), 8, 224),
    "shufflenet-v2": classifier(lambda: vision.shufflenet_v2_x1_0(num_classes=CLASSES), 8, 224),
    "pp-lcnet": classifier(pp_lcnet, 8, 224),
    "resnet18": classifier(lambda: vision.resnet18(num_classes=CLASSES), 16, 128),
    "crnn": (Crnn, lines, ctc),
    "bert": (bert, padded_text(4, 256, 8192), own_loss),
    "llama": (decoder("llama", "LlamaForCausalLM", 8192, 576, 1536, 9, 3), padded_text(2, 512, 8192), own_loss),
    "qwen2": (
        decoder("qwen2", "Qwen2ForCausalLMDeprecated", 151936, 256, 1024, 4, 2, tie_word_embeddings=True),
        padded_text(1, 512, 151936),
        own_loss,
    ),
}


class Workload(NamedTuple):
    build: Callable  # () -> a model, its optimizer, and its compute_loss or None
    batch: Callable  # (NumPy generator) -> a nest of arrays


def adamw(model):
    return paddle.optimizer.AdamW(1e-4, parameters=[param for param in model.parameters() if not param.stop_gradient])


def workload(name):
    make, batch, compute_loss = WORKLOADS[name]

    def build():
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            model = make()
        return model, adamw(model), compute_loss

    return Workload(build, batch)


def eager_step(build):
    model, optimizer, compute_loss = build()

    def step(batch):
        loss = eager_loss(model, compute_loss, batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        return loss.item()

    return step


def engine_step(build, strategy):
    model, optimizer, compute_loss = build()
    options = {"compute_loss": compute_loss} if compute_loss else {}
    return auto.Engine(model, optimizer=optimizer, strategy=strategy, **options).step


def timed(step, batch, threads=1):
    paddle.base.core.set_num_threads(threads)
    start = time.perf_counter()
    assert np.isfinite(step(batch))
    seconds = time.perf_counter() - start
    paddle.base.core.set_num_threads(1)
    time.sleep(0.2 * (threads > 1))  # OpenMP's threads spin for that long before they sleep
    return seconds


def warm_up(step, batch):
    for _ in range(WARM_UP):
        with mock.patch.object(routines, "_lower", wraps=routines._lower) as lowering:
            step(batch)
        if not lowering.called:
            return


def measure(name, chosen, options):
    """The rows take turns on one batch, and the median turn counts. Returns our speed-ups."""
    eager, batch = eager_step(chosen.build), chosen.batch(np.random.default_rng(0))
    timed(eager, batch)
    threads = min((1, len(os.sched_getaffinity(0))), key=lambda count: timed(eager, batch, count))
    ours = {
        row: (engine_step(chosen.build, STRATEGIES[row]), 1 if STRATEGIES[row] else threads) for row in options.rows
    }
    for step, _ in ours.values():
        warm_up(step, batch)
    rows = [(eager, threads), *ours.values()]
    turns = [[timed(step, batch, count) for step, count in rows] for _ in range(options.rounds)]
    theirs, *seconds = map(statistics.median, zip(*turns))
    print(f"| {name} | {theirs:.2f} | {' | '.join(f'{theirs / own:.2f}' for own in seconds)} |", flush=True)
    return {row: theirs / own for row, own in zip(ours, seconds)}


def profile(name, chosen, options):
    """Where the last row's time goes. A program of Paddle's ops is named by those."""
    spent, lower = Counter(), routines._lower

    def lower_timed(step, is_symbolic):
        call, kinds = lower(step, is_symbolic), " ".join(dict.fromkeys(op.kind for op in step.ops))

        def timed_call(frame):
            start = time.perf_counter()
            results = call(frame)
            spent[kinds] += time.perf_counter() - start
            return results

        return timed_call

    step, batch = engine_step(chosen.build, STRATEGIES[options.rows[-1]]), chosen.batch(np.random.default_rng(0))
    with mock.patch.object(routines, "_lower", lower_timed):
        warm_up(step, batch)
    spent.clear()
    total = timeit.timeit(lambda: step(batch), number=options.rounds)
    spent["the optimizer, and between ops"] = total - spent.total()
    print(f"{name}: {total / options.rounds:.3f} s")
    for kinds, seconds in spent.most_common(14):
        print(f"  {seconds / total:4.0%}  {kinds[:150]}", flush=True)


_FUSED = {"fused_passes": {"enable": True}}
STRATEGIES = {"plain": {}, "fused": _FUSED}
STRATEGIES |= {level: _FUSED | {"amp": {"enable": True, "dtype": "bfloat16", "level": level}} for level in ("o1", "o2")}
OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--rounds", type=int, default=3)
OPTIONS.add_argument("--rows", nargs="+", choices=STRATEGIES, default=["plain", "fused"], help="o1 and o2 are bfloat16")
OPTIONS.add_argument("--profile", action="store_true", help="show the shares of the last row's update instead")


def task_for(options):
    if options.profile:
        return profile
    print(
        f"| model | eager Paddle, s | {' | '.join(options.rows)} |\n|{' --- |' * (2 + len(options.rows))}", flush=True
    )
    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    options = parser.parse_args()
    task = task_for(options)
    for name in options.workloads:
        task(name, workload(name), options)


if __name__ == "__main__":
    main()
