"""How good the cost model and the planner are on this machine.

python benchmarks/planner.py accuracy [MODEL…]   # predicted against measured time and memory, on 1 and 2 ranks
python benchmarks/planner.py sweep [MODEL…]      # the planner's pick against every layout of 2 ranks
python benchmarks/planner.py large               # plans for GPT-3 on A100s, beside the customary layout
python benchmarks/planner.py recent              # plans for DeepSeek-V3, and for a Llama at 256k tokens, on H100s

Strategies take turns, and the median turn counts. Memory is the allocator's peak on the fullest rank.
"""

import argparse
import gc
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.calibrate.ops import Probing
from autostrategy.comm import world
from autostrategy.cost.preview import Preview
from autostrategy.cost.timing import Timing
from autostrategy.engine.autotune.choose import settle
from autostrategy.launch.local import launch
from autostrategy.models import recipe
from autostrategy.planner.machine import local_cost_model

FUSED = {"fused_passes.enable": True}
RECOMPUTE = {"recompute.enable": True}
MP = {"mesh.mp": 2}
FINALISTS, FINAL_TURNS = 3, 9
AMP = {"amp.enable": True, "amp.dtype": "bfloat16", "amp.level": "o2"}
SIZES = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads".split()
LLAMA_8B = dict(zip(SIZES, ("llama", 128256, 4096, 14336, 32, 32)), num_key_value_heads=8)
DEEPSEEK_V3 = dict(zip(SIZES, ("deepseek_v3", 129280, 7168, 18432, 61, 128)))
DEEPSEEK_V3 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}


def merged(steps):
    return {"gradient_merge.enable": True, "gradient_merge.k_steps": steps} if steps > 1 else {}


def sharded(stage):
    return {"sharding.enable": True, "sharding.stage": stage} if stage else {"dp_optimization.enable": True}


def piped(mode, steps):
    virtual = 2 if "VPP" in mode else 1
    fields = {"schedule_mode": mode, "accumulate_steps": steps, "vpp_degree": virtual}
    return {"mesh.pp": 2} | {f"pipeline.{name}": value for name, value in fields.items()}


def accuracy_cases(ranks, fused):
    if not fused:
        return [{}] if ranks == 1 else [sharded(1), MP, piped("1F1B", 2)]
    if ranks == 1:
        return [FUSED | fields for fields in ({}, RECOMPUTE, merged(4))]
    rows = [sharded(0), sharded(2) | merged(2), sharded(3) | RECOMPUTE, MP, MP | {"mesh.sp": True}]
    return [FUSED | fields for fields in (*rows, piped("1F1B", 4), piped("ZBH1", 4))]


def sweep_cases():
    spread = [sharded(stage) for stage in range(4)] + [MP, MP | {"mesh.sp": True}]
    layouts = [fields | merged(steps) for fields in spread for steps in (1, 2, 4)]
    layouts += [piped(mode, steps) for mode in ("1F1B", "ZBH1", "ZBVPP") for steps in (2, 4, 8)]
    return [FUSED | fields | more for fields, more in itertools.product(layouts, ({}, RECOMPUTE))]


def strategy_of(fields):
    return auto.Strategy(overrides=[f"{field}={json.dumps(value)}" for field, value in fields.items()])


class Bench:
    """On the ranks."""

    def __init__(self, name):
        from autostrategy.engine.data.samples import collate

        self.recipe, self.everyone = recipe(name), world().group(tuple(range(world().size)))
        dataset = self.recipe.dataset(self.recipe.batch_size)
        self.batch = collate([dataset[index] for index in range(self.recipe.batch_size)])
        self.traces = {}
        self.weights = {name: tensor.numpy() for name, tensor in self.recipe.build().state_dict().items()}

    def engine(self, fields):
        import paddle

        with paddle.LazyGuard():
            model = self.recipe.build()
        engine = auto.Engine(model, self.recipe.loss(), self.recipe.optimizer(model), strategy=strategy_of(fields))
        engine._session.is_quiet, engine._session.traces = True, self.traces
        for name, array in self.weights.items():  # drawing them anew would take longer than all updates
            engine._session.model.weights[name].follow(tensors.from_numpy(array.copy()))
        return engine

    def start(self, fields):
        """A warm engine, and its peak."""
        gc.collect()
        tensors.peak_bytes(reset=True)
        before = tensors.peak_bytes()
        engine = self.engine(fields)
        engine.step(*self.batch)
        tensors.peak_bytes(reset=True)
        seconds = self.turn(engine)
        return engine, max(self.everyone.exchange(tensors.peak_bytes() - before, "peaks")), seconds

    def turn(self, engine):
        self.everyone.barrier("a turn")
        start = time.perf_counter()
        engine.step(*self.batch)
        return max(self.everyone.exchange(time.perf_counter() - start, "times"))

    def measure(self, cases, turns, between=lambda: None):
        """With one turn it is the second update that counts, and else the later ones."""
        started = [self.start(fields) for fields in cases]
        times = [[seconds] * (turns == 1) for *_, seconds in started]
        for _ in range(turns * (turns > 1)):
            between()
            for (engine, *_), own in zip(started, times):
                own.append(self.turn(engine))
        rows = [
            {"fields": fields, "seconds": statistics.median(own), "peak": peak}
            for fields, (_, peak, _), own in zip(cases, started, times)
        ]
        return rows, [engine for engine, *_ in started]

    def accuracy(self, fused, probing):
        """Predicts from the kept calibration, and from one whose probes took turns with the strategies."""
        ranks = self.everyone.size
        rows, engines = self.measure(accuracy_cases(ranks, fused), 3, probing.turn)
        kept, (rates, slack) = local_cost_model(ranks), probing.take()
        fresh = replace(kept, slack=slack, **{"fused_rates" if fused else "rates": rates})
        for row, session in zip(rows, (engine._session for engine in engines)):
            compiler = session.compiler
            estimator = Preview(compiler, "train", self.as_batch().specs).estimator(0)
            row["predicted"] = [Timing(estimator, cost_model).seconds for cost_model in (kept, fresh)]
            row["predicted_peak"] = max(estimator.figures(stage).peak_bytes for stage in range(compiler.mesh.pp))
        return rows

    def as_batch(self):
        from autostrategy.engine.batch import Batch

        return Batch.of(*self.batch)

    def pick(self, limit):
        engine = self.engine({"auto_mode": "full"} | ({"planner.memory": limit} if limit else {}))
        settle(engine._session, self.as_batch())
        return engine.strategy.changed()

    def iter_tiles(self):
        cases = sweep_cases()
        rows = [row for at in range(0, len(cases), 6) for row in self.measure(cases[at : at + 6], 1)[0]]
        fastest, smallest = min(rows, key=lambda row: row["seconds"]), min(row["peak"] for row in rows)
        results = []
        # The tight limit lies a third of the way from the smallest peak to that of the planner's free pick.
        for limit in (None, "tight"):
            limit = limit and smallest + (results[0]["pick"]["peak"] - smallest) // 3
            fitting = sorted((row for row in rows if row["peak"] <= (limit or row["peak"])), key=lambda r: r["seconds"])
            # One turn cannot tell the best few apart, so they run again beside the pick.
            finalists = [self.pick(limit), *(row["fields"] for row in fitting[:FINALISTS] or [fastest])]
            pick, *others = self.measure(finalists, FINAL_TURNS)[0]
            best = min(others, key=lambda row: row["seconds"])
            results.append({"limit": limit, "pick": pick, "best": best, "swept": len(fitting)})
        return results


def on_ranks(ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "rows.json"
        if launch([__file__, *arguments, "--out", str(out)], ranks, timeout=1800):
            raise SystemExit("a run failed")
        return json.loads(out.read_text())


def short(fields):
    kept = {field: value for field, value in fields.items() if field != "sharding.enable"}
    return " ".join(f.removesuffix(".enable") if v is True else f"{f.split('.')[-1]}={v}" for f, v in kept.items())


def report_accuracy(models):
    errors, columns = [], ("time by the kept calibration", "time by the calibration in turns", "memory")
    print(f"model, ranks, ms, MiB; errors of {', '.join(columns)}")
    for ranks, fused in itertools.product((1, 2), ("--plain", "--fused")):
        for model, rows in zip(models, on_ranks(ranks, "accuracy", *models, fused)):
            for row in rows:
                ratios = [
                    *(seconds / row["seconds"] for seconds in row["predicted"]),
                    row["predicted_peak"] / row["peak"],
                ]
                errors.append([abs(ratio - 1) for ratio in ratios])
                figures = f"{1000 * row['seconds']:6.0f}{row['peak'] / 2**20:5.0f}"
                shown = "".join(f"{ratio - 1:+6.0%}" for ratio in ratios)
                print(f"{model:<11}{ranks}{figures}{shown}  {short(row['fields'])}", flush=True)
    for name, column in zip(columns, zip(*errors)):
        print(f"{name}, over {len(column)}: median error {statistics.median(column):.1%}, worst {max(column):.1%}")


def report_sweep(models):
    for model, results in zip(models, on_ranks(2, "sweep", *models)):
        for result in results:
            limit = f"{result['limit'] / 2**20:.0f} MiB" if result["limit"] else "no limit"
            ratio = result["pick"]["seconds"] / result["best"]["seconds"]
            print(f"{model}, {limit}: the pick takes {ratio:.3f} of the time of the best of {result['swept']}")
            for name in ("pick", "best"):
                row = result[name]
                print(
                    f"  {name} {1000 * row['seconds']:5.0f} ms {row['peak'] / 2**20:5.0f} MiB  {short(row['fields'])}"
                )


def report_large():
    vocabulary = {f"mp_optimization.replace_with_{name}": True for name in ("c_embedding", "parallel_cross_entropy")}
    by_hand = (
        {"mesh.mp": 8, "mesh.pp": 16, "pipeline.accumulate_steps": 64} | RECOMPUTE | FUSED | sharded(0) | vocabulary
    )
    largest = ["--model=gpt3-175b", "--world-size=1024"]
    for command, fields, options in (
        ("plan", AMP, ["--model=gpt3-6.7b", "--world-size=16", "--memory=32GiB"]),
        ("plan", AMP, largest),
        ("dry-run", AMP | by_hand, [*largest, "--json"]),
    ):
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            print(strategy_of(fields).to_yaml(), file=file, flush=True)
            start, line = time.perf_counter(), ["-m", "autostrategy", command, file.name, "--device=gpu", *options]
            out = subprocess.run([sys.executable, *line], stdout=subprocess.PIPE, text=True, check=True, timeout=1800)
        if command == "plan":
            print(f"{out.stdout}planned in {time.perf_counter() - start:.0f} s\n", flush=True)
        else:
            report = json.loads(out.stdout)
            peak = max(rank["peak_bytes"] for rank in report["ranks"])
            print(f"by hand: {report['seconds']:.2f} s an update, and a peak of {peak / 2**30:.1f} GiB")


def report_recent():
    for config, options in (
        (DEEPSEEK_V3, "--world-size=2048 --batch-size=15360 --seq-len=4096"),
        (LLAMA_8B, "--world-size=8 --batch-size=1 --seq-len=262144 --memory=96GB"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            fields = (f"--set={field}={json.dumps(value)}" for field, value in AMP.items())
            line = ["-m", "autostrategy", "plan", f"--model={folder}", "--cluster=h100", *options.split(), *fields]
            start = time.perf_counter()
            subprocess.run([sys.executable, *line], check=True, timeout=1800)
            print(f"planned in {time.perf_counter() - start:.0f} s\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("accuracy", "sweep", "large", "recent"))
    parser.add_argument("models", nargs="*")
    for flag in ("--plain", "--fused"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task in ("large", "recent"):
        return report_large() if args.task == "large" else report_recent()
    models = args.models or ["gpt-tiny", "mlp", "llama-tiny"][: 3 if args.task == "accuracy" else 2]
    if args.out:
        if args.task == "accuracy":
            probing = Probing(args.fused, world().group(tuple(range(world().size))), defaultdict(dict))
            rows = [Bench(name).accuracy(args.fused, probing) for name in models]
        else:
            rows = [Bench(name).iter_tiles() for name in models]
        if world().rank == 0:
            args.out.write_text(json.dumps(rows))
        return
    for ranks in (1, 2) if args.task == "accuracy" else (2,):
        local_cost_model(ranks)
    (report_accuracy if args.task == "accuracy" else report_sweep)(models)


if __name__ == "__main__":
    main()
