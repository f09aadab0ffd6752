"""How the time to compile grows with a model's depth, under each feature.

    python benchmarks/compile_time.py [--rows WORD ...] [--layers 32] [--times 10] [--rounds 2]

A row is a dry run of GPT-3 6.7B on 1,024 ranks, or the first update of a narrow model, which lowers and runs its
programs too. Each runs in a new process, after a shallow model has paid for what is done only once. Times are CPU
seconds, the best of the rounds. It exits with status 1 if a layer of the deep model costs over 1.2 times as much.
"""

import argparse
import gc
import json
import logging
import resource
import subprocess
import sys
import time
from dataclasses import replace

LIMIT, SHALLOW = 1.2, 8
ON = {"enable": True}
PIPELINE = {"mesh": {"pp": 8}, "pipeline": {"accumulate_steps": 16}}
MESH = PIPELINE | {"mesh": {"mp": 4, "pp": 8}}
STAGE_3, RECOMPUTE, FUSED = {"sharding": ON | {"stage": 3}}, {"recompute": ON}, {"fused_passes": ON}
AMP = {"amp": ON | {"level": "o2", "dtype": "float16"}}
DRY_RUNS = {
    "dp": {},
    "recompute": RECOMPUTE,
    "stage 3": STAGE_3,
    "pipeline": PIPELINE,
    "mp": {"mesh": {"mp": 4, "sp": True}},
    "amp": AMP,
    "fused": FUSED,
    "3d": MESH | {"sharding": ON | {"stage": 1}},
    "all": MESH | STAGE_3 | RECOMPUTE | AMP | FUSED,
}
UPDATES = {"first update": {}, "first update, all": STAGE_3 | RECOMPUTE | AMP | FUSED}


def seconds(row, layers):
    import numpy as np
    import paddle

    from autostrategy import auto
    from autostrategy.models import MODELS

    recipe = replace(MODELS["gpt3-6.7b"], layers=layers)
    if row in UPDATES:
        recipe = replace(recipe, vocab=32, width=16, heads=2, seq_len=8, batch_size=4)
    with paddle.LazyGuard():
        model = recipe.build()
    optimizer, tokens = recipe.optimizer(model), np.zeros((4 if row in UPDATES else 2048, recipe.seq_len), "int64")
    gc.collect()
    start = time.process_time()
    engine = auto.Engine(model, recipe.loss(), optimizer, strategy=(DRY_RUNS | UPDATES)[row])
    if row in UPDATES:
        engine.step(tokens, tokens)
    else:
        engine.dry_run(tokens, tokens, world_size=1024)
    return time.process_time() - start


def measure(row, options):
    logging.getLogger("autostrategy").setLevel(logging.ERROR)
    seconds(row, SHALLOW)
    depths = (options.layers, options.layers * options.times)
    times = [min(seconds(row, layers) for _ in range(options.rounds)) for layers in depths]
    return [*times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=[""], metavar="WORD")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--times", type=int, default=10, help="how much deeper the second model is")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        print(json.dumps(measure(options.work, options)))
        return 0
    print(f"{'':<18}{options.layers:5} layers{options.layers * options.times:6} layers   ratio  peak GB", flush=True)
    missed = []
    for row in (row for row in DRY_RUNS | UPDATES if any(word in row for word in options.rows)):
        command = [sys.executable, "-W", "ignore", __file__, *sys.argv[1:], "--work", row]
        plain, deep, gigabytes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{row:<18}{plain:10.2f} s{deep:11.2f} s{deep / plain:8.1f}{gigabytes:9.2f}", flush=True)
        missed += [row] * (deep / plain > LIMIT * options.times)
    if missed:
        print(f"missed: {'; '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
