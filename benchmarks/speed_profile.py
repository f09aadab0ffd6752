"""Where an update's time goes on two ranks, for our rows of the speed benchmark.

python benchmarks/speed_profile.py gpt-tiny ours-dp ours-sharding3
python benchmarks/speed_profile.py mlp ours-mp '{"fused_passes": {"enable": true}}'

Each argument after the workload is a row or a strategy. They take turns, and times are the mean of the ranks.
"""

import json
import statistics
import sys
import time
from collections import Counter

from speed_rows import ROWS
from speed_workloads import workload as recipe

from autostrategy import auto
from autostrategy.comm import launched
from autostrategy.launch.local import launch

ROUNDS = 12
# By the words in an op's name; the first that fits counts.
KINDS = {
    "communication": ("all_reduce", "all_gather", "reduce_scatter", "wait", "transfer"),
    "optimizer": ("update", "gradient_norms"),
    "attention": ("attention",),
    "products": ("linear", "matmul", "conv", "depthwise", "head_"),
    "other ops": ("",),
}
spent = Counter()


def timed(function, name):
    kind = next(kind for kind, words in KINDS.items() if any(word in name for word in words))

    def run(*args):
        start = time.perf_counter()
        result = function(*args)
        spent[kind] += time.perf_counter() - start
        return result

    return run


def instrument():
    from autostrategy.runtime import interpreter, routines
    from autostrategy.runtime.state import buckets

    lower, run_primitive, wait = routines._lower, routines.run_primitive, buckets.BucketState.wait
    calls = {}

    def primitive(op, frame, binder=None):
        if op.kind == "gradient_norms":  # it first waits for the overlapped reductions
            for bucket_state in frame.ctx.state.buckets.values():
                timed(wait, "wait")(bucket_state)
        if op.kind not in calls:
            calls[op.kind] = timed(run_primitive, op.kind)
        return calls[op.kind](op, frame, binder)

    routines.run_primitive = primitive
    routines._lower = lambda step, *more: (
        lower(step, *more) if step.ops[0].primitive else timed(lower(step, *more), " ".join(op.kind for op in step.ops))
    )
    interpreter.Interpreter._transfer = timed(interpreter.Interpreter._transfer, "transfer")


def profile(workload, rows):
    import paddle

    from autostrategy.comm import world
    from autostrategy.engine.data.samples import collate

    instrument()
    chosen = recipe(workload)
    dataset = chosen.dataset(chosen.batch_size)
    batch = collate([dataset[index] for index in range(chosen.batch_size)])
    engines, turns = {}, {row: [] for row in rows}
    for row in rows:
        paddle.seed(0)
        model, strategy = chosen.build(), json.loads(ROWS[row].mode if row in ROWS else row)
        engines[row] = auto.Engine(model, chosen.loss(), chosen.optimizer(model), strategy=strategy)
    everyone = world().group((0, 1))
    for _ in range(ROUNDS + 2):
        for row, engine in engines.items():
            everyone.barrier("a turn")
            spent.clear()
            start = time.perf_counter()
            engine.step(*batch)
            total = time.perf_counter() - start
            turns[row].append(everyone.exchange({"total": total, "between": total - spent.total(), **spent}, "times"))
    if world().rank == 0:
        columns = ["total", *KINDS, "between"]
        print("median ms" + "".join(f"{column:>15}" for column in columns))
        for row in rows:
            means = ([statistics.mean(rank.get(c, 0) for rank in turn) for turn in turns[row][2:]] for c in columns)
            print(" " * 9 + "".join(f"{1e3 * statistics.median(times):>15.0f}" for times in means), row)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    if launched()[1] == 1:
        sys.exit(launch([__file__, *sys.argv[1:]], 2, timeout=900))
    profile(sys.argv[1], sys.argv[2:])
