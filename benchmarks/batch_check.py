"""What comparing every batch between two ranks costs, as a share of the update in the same run.

    python benchmarks/batch_check.py [--updates 20]

It exits with status 1 if the comparison takes 1% of an update.
"""

import argparse
import statistics
import sys
import time

import numpy as np

from autostrategy.launch.local import launch

LIMIT = 0.01


def workloads():
    import paddle

    from autostrategy.models import recipe

    rng, gpt = np.random.default_rng(0), recipe("gpt-tiny")
    yield "GPT", gpt.build(), gpt.loss(), *rng.integers(0, gpt.vocab, (2, gpt.batch_size, gpt.seq_len))
    for name, size in (("resnet18", 64), ("squeezenet1_1", 224)):
        images, labels = rng.random((16, 3, size, size), "float32"), rng.integers(0, 10, 16)
        model = getattr(paddle.vision.models, name)(num_classes=10)
        yield f"{name}, {size} px", model, paddle.nn.CrossEntropyLoss(), images, labels


def timed(function, times):
    def call(*args, **options):
        start = time.perf_counter()
        found = function(*args, **options)
        times.append(time.perf_counter() - start)
        return found

    return call


def reported_share(name, checks, steps):
    check, update = statistics.median(checks), statistics.median(steps)
    print(f"{name}: {check * 1e3:.2f} ms of {update * 1e3:.0f} ms, {check / update:.2%}", flush=True)
    return check / update


def measure(updates):
    import paddle

    from autostrategy import auto
    from autostrategy.engine import rank_checks

    checks, steps, worst = [], [], 0.0
    rank_checks.same_batch = timed(rank_checks.same_batch, checks)
    for name, model, loss, *batch in workloads():
        optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
        step = timed(auto.Engine(model, loss, optimizer, strategy={"fused_passes": {"enable": True}}).step, steps)
        for _ in range(updates + 2):
            step(*batch)
        worst = max(worst, reported_share(name, checks[-updates:], steps[-updates:]))
    return int(worst >= LIMIT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_rank:
        sys.exit(measure(options.updates))
    sys.exit(launch([__file__, "--on-rank", f"--updates={options.updates}"], 2, timeout=900))
