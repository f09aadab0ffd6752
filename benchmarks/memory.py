"""Measured memory: sharding and offload against plain training, and every preset against its dry run.

    python benchmarks/memory.py [sharding] [offload] [presets] [--only PRESET ...]

Exits with status 1 if a target is missed. Peak resident memory is read from /proc, so it needs Linux.
"""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import psutil

from autostrategy.launch.local import launch
from autostrategy.models import recipe
from autostrategy.models.recipes import GPTRecipe
from autostrategy.strategy import Strategy

PRESETS = Path(__file__).resolve().parent.parent / "configs"
MIB = 2**20


def weight_heavy(width, batch_size):
    sizes = {"vocab": 256, "width": width, "heads": 8, "layers": 12, "batch_size": batch_size, "seq_len": 16}
    return GPTRecipe(name=f"12 blocks of width {width}", learning_rate=1e-4, **sizes)


MODELS = {"sharding": weight_heavy(512, 4), "offload": weight_heavy(832, 2), "presets": recipe("gpt-tiny")}


def peak_resident():
    """psutil has no figure for the peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


def measure(model_name, strategy, lazy=False):
    """One rank's figures, from before the model is built to the end of the third update."""
    import numpy as np
    import paddle

    from autostrategy import auto
    from autostrategy.backend.tensors import peak_bytes
    from autostrategy.comm import world
    from autostrategy.engine.batch import Batch
    from autostrategy.engine.dry_run import DryRun

    def allocated():
        peak_bytes(reset=True)
        return peak_bytes()

    logging.getLogger("autostrategy").setLevel(logging.ERROR)
    gc.collect()
    chosen, job, before, idle = MODELS[model_name], world(), allocated(), psutil.Process().memory_info().rss
    with paddle.LazyGuard() if lazy else nullcontext():
        model = chosen.build()
    engine = auto.Engine(model, chosen.loss(), chosen.optimizer(model), strategy=strategy)
    inputs, labels = np.random.default_rng(0).integers(0, 256, (2, chosen.batch_size, chosen.seq_len))
    parameters = sum(int(np.prod(param.shape)) for param in model.parameters())
    for _ in range(3):
        sent = job.sent_bytes
        engine.step(inputs, labels)
    found = {"peak": peak_bytes() - before, "kept": allocated() - before, "resident": peak_resident() - idle}
    predicted = DryRun(engine._session, Batch.of(inputs, labels), job.size, job.rank, None).figures()[job.rank]
    return found | asdict(predicted) | {"sent": job.sent_bytes - sent, "parameters": parameters}


def work(folder):
    os.chdir(folder)  # presets write to relative paths
    found = [measure(*job) for job in json.loads(Path("jobs.json").read_text())]
    Path(f"rank{os.environ.get('PADDLE_TRAINER_ID', 0)}.json").write_text(json.dumps(found))


def run(ranks, *jobs):
    """For each job, the figures of each rank. Resident memory means something only for the first job."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        if launch([str(Path(__file__).resolve()), "--work", folder], ranks, timeout=1800):
            sys.exit("a run failed")
        return list(zip(*(json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(ranks))))


def most(ranks, *job):
    (found,) = run(ranks, job)
    return {key: max(rank[key] for rank in found) for key in found[0]}


def row(name, *cells):
    print(f"{name:<28}" + "".join(f"{cell:>14.2f}" if type(cell) is float else f"{cell:>14}" for cell in cells))


def sharding(_):
    ranks = 4
    plain = most(ranks, "sharding", {})
    print(f"\n{plain['parameters'] / 1e6:.0f}M parameters on {ranks} ranks, AdamW; the worst rank")
    row("", "peak MiB", "/ dp", "resident MiB", "/ dp", "kept / ZeRO", "sent / dp", "predicted")
    for stage, per_parameter in enumerate((16, 8 + 8 / ranks, 4 + 12 / ranks, 16 / ranks)):
        found = most(ranks, "sharding", str(PRESETS / f"sharding{stage}.yaml")) if stage else plain
        peak, rss, sent = (found[key] / plain[key] for key in ("peak", "resident", "sent"))
        kept = found["kept"] / (per_parameter * found["parameters"])
        sizes = found["peak"] // MIB, peak, found["resident"] // MIB, rss
        row(f"stage {stage}" if stage else "dp", *sizes, kept, sent, found["peak_bytes"] / found["peak"])
        yield f"stage {stage} keeps within 10% of ZeRO's formula", abs(kept - 1) <= 0.1
        yield f"stage {stage}'s traffic", sent <= (1.5 if stage == 3 else 1) + 1e-3
    yield "stage 3's peak is at most 0.40 of dp's", peak <= 0.4
    yield "stage 3's resident memory is at most 0.40 of dp's", rss <= 0.4


def offload(_):
    plain = most(1, "offload", {})
    print(f"\n{plain['parameters'] / 1e6:.0f}M parameters on one rank, AdamW")
    row("", "peak MiB", "resident MiB", "/ plain")
    row("plain", plain["peak"] // MIB, plain["resident"] // MIB, 1.0)
    for name, lazy in (("offload", False), ("offload, under LazyGuard", True)):
        found = most(1, "offload", str(PRESETS / "offload.yaml"), lazy)
        ratio = found["resident"] / plain["resident"]
        row(name, found["peak"] // MIB, found["resident"] // MIB, ratio)
        yield f"{name}: resident memory is at most 0.35 of plain training's", ratio <= 0.35


def presets(only):
    by_ranks = defaultdict(list)
    for path in sorted(PRESETS.glob("*.yaml")):
        strategy = Strategy(path)
        if not only or path.stem in only:
            mesh = strategy.mesh
            by_ranks[max((mesh.dp or 1) * mesh.mp * (mesh.pp or strategy.pipeline.pp_degree), 2)].append(path)
    print("\ngpt-tiny; the rank with the worst prediction")
    row("", "ranks", "peak MiB", "predicted MiB", "ratio")
    for ranks, paths in sorted(by_ranks.items()):
        if ranks > 8:
            print(f"skipped, as they need {ranks} ranks: {', '.join(path.stem for path in paths)}")
            continue
        for path, found in zip(paths, run(ranks, *(("presets", str(path)) for path in paths))):
            worst = max(found, key=lambda rank: abs(rank["peak_bytes"] / rank["peak"] - 1))
            ratio = worst["peak_bytes"] / worst["peak"]
            row(path.stem, ranks, worst["peak"] / MIB, worst["peak_bytes"] / MIB, ratio)
            yield f"{path.stem}'s predicted peak is within 10%", abs(ratio - 1) <= 0.1


def main():
    parts = {"sharding": sharding, "offload": offload, "presets": presets}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(parts)}; all by default")
    parser.add_argument("--only", nargs="+", metavar="PRESET")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work)
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose among {', '.join(parts)}")
    missed = [target for part in args.parts or parts for target, met in parts[part](args.only) if not met]
    for target in missed:
        print(f"missed: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
