"""Time and peak memory beside stock Paddle, PyTorch and DeepSpeed, on the same two cores of a Linux machine.

    python benchmarks/speed.py
    python benchmarks/speed.py --workloads gpt-tiny --rows torch-ddp ours-dp

Every row starts from the same weights and batches. Rows take turns of a few updates, so that a slow spell of the
machine falls on all alike. The first run installs the peers in .peers/, where the results and the plot go too.
Exits with 1 if a row fails or its losses differ from the others'.
"""

import argparse
import dataclasses
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from speed_rows import HEATS, MICRO_BATCHES, PEAK_SHARES, ROWS, TARGETS
from speed_workloads import workload as recipe

from autostrategy import kernels
from autostrategy.launch.local import launcher_command, launcher_environment
from autostrategy.utils import blas

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".peers"
PEER_PYTHON = PEERS / "venv/bin/python"
WARM_UP = 2  # updates that are not timed
COMPARED = 3  # updates whose losses must agree; after more, Adam has magnified the rounding
BFLOAT16_STEP = 2.0**-8
PATIENCE = 1200  # seconds; DeepSpeed and torch.compile build their kernels on first use


def set_up_peers():
    if (PEERS / "installed").exists():
        return
    print(f"installing PyTorch and DeepSpeed in {PEERS}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", PEERS / "venv"], check=True)
    install = [PEER_PYTHON, "-m", "pip", "install", "--quiet"]
    tools = ["torch==2.13.0", "numpy", "ninja", "py-cpuinfo", "setuptools", "wheel", "matplotlib"]
    subprocess.run([*install, *tools], check=True)
    for_cpu = {**os.environ, "DS_ACCELERATOR": "cpu"}
    subprocess.run([*install, "--no-build-isolation", "deepspeed"], check=True, env=for_cpu)
    (PEERS / "installed").touch()


def write_workload(name, rows, folder):
    import paddle

    from autostrategy import auto

    paddle.seed(0)
    chosen, batches = recipe(name), 8
    settings = dataclasses.asdict(chosen) | {"workload": name, "micro_batches": MICRO_BATCHES}
    settings |= {"variant": chosen.variant._asdict()} if "variant" in settings else {}
    (folder / "recipe.json").write_text(json.dumps(settings))
    np.savez(folder / "weights.npz", **{key: value.numpy() for key, value in chosen.build().state_dict().items()})
    dataset = chosen.dataset(batches * chosen.batch_size)
    x, y = (np.stack(np.split(np.stack(part), batches)) for part in zip(*(dataset[i] for i in range(len(dataset)))))
    np.savez(folder / "batches.npz", x=x, y=y)
    # Fill the kernels' cache, or the first run's rows would count the compiler's memory.
    ours = (json.loads(ROWS[row].mode) for row in rows if row.startswith("ours"))
    for amp in {json.dumps(strategy.get("amp", {})) for strategy in ours}:
        model, strategy = chosen.build(), {"fused_passes": {"enable": True}, "amp": json.loads(amp)}
        auto.Engine(model, chosen.loss(), chosen.optimizer(model), strategy=strategy).step(x[0], y[0])


class Entrant:
    """One row's processes, which wait on a socket for their turns."""

    def __init__(self, name, folder):
        self.name, self.row, self._home = name, ROWS[name], folder / name
        self.losses, self.seconds, self.memory, self.failed = [], [], {}, False
        self._home.mkdir()
        self._links, self._tag = [], f"{os.getpid()}{list(ROWS).index(name):02}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._home / "turns"))
        self._listener.listen()
        self._listener.settimeout(0.5)
        argv = [str(HERE / f"speed_{self.row.worker}.py"), str(folder), self.row.mode, str(self._home / "turns")]
        env = launcher_environment({"OMP_NUM_THREADS": "1", **dict(self.row.env)})
        env.pop(blas.SETTING, None)
        with (self._home / "output").open("w") as log:
            self._processes = [
                subprocess.Popen(command, env=env | more, stdout=log, stderr=log, cwd=self._home)
                for command, more in self._commands(argv)
            ]

    def _commands(self, argv):
        ranks = self.row.ranks
        if self.row.worker == "paddle":
            return [(launcher_command(argv, ranks, self._home) if ranks > 1 else [sys.executable, *argv], {})]
        env = {
            "PATH": f"{PEER_PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
            "RENDEZVOUS": f"file://{self._home}/store",
            "WORLD_SIZE": str(ranks),
            "LOCAL_SIZE": str(ranks),
            "DS_ACCELERATOR": "cpu",
            "TORCH_EXTENSIONS_DIR": str(PEERS / "extensions"),
            "TORCHINDUCTOR_CACHE_DIR": str(PEERS / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            # Nothing listens here: DeepSpeed names its shared memory after these two.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._tag,
        }
        return [([PEER_PYTHON, *argv], {**env, "RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(ranks)]

    def _connect(self):
        deadline = time.monotonic() + PATIENCE
        while len(self._links) < self.row.ranks:
            if time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                raise OSError("it did not start")
            with suppress(TimeoutError), self._listener.accept()[0] as link:
                link.settimeout(PATIENCE)
                self._links.append(link.makefile("rw"))

    def turn(self, updates, timed=True):
        if self.failed:
            return
        try:
            self._connect()
            for link in self._links:
                print(updates, file=link, flush=True)
            replies = [json.loads(link.readline()) for link in self._links]
        except (OSError, ValueError):
            self.failed = True
            self.close()
            lines = (self._home / "output").read_text(errors="replace").splitlines()
            print(f"{self.name} failed:", *lines[-25:], sep="\n    ", flush=True)
            return
        for losses in zip(*(reply["losses"] for reply in replies)):
            self.losses.append(statistics.mean(loss for loss in losses if loss is not None))
        if timed:
            self.seconds.append(max(sum(reply["seconds"]) for reply in replies) / updates)
        self.memory = {key: max(reply[key] for reply in replies) for key in ("peak", "grown")}
        time.sleep(0.1)  # its threads spin for a while before they sleep

    def close(self):
        for link in (*self._links, self._listener):
            with suppress(OSError):
                link.close()
        for process in self._processes:
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.terminate()
                process.wait()
        for left_behind in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_127.0.0.1_{self._tag}_*"):
            left_behind.unlink()


def run_heat(names, folder, rounds, updates):
    with ExitStack() as stack:
        entrants = []
        for name in names:
            entrants.append(Entrant(name, folder))
            stack.callback(entrants[-1].close)
        for entrant in entrants:
            entrant.turn(WARM_UP, timed=False)
        for number in range(rounds):
            for entrant in entrants[:: -1 if number % 2 else 1]:
                entrant.turn(updates)
    return {
        each.name: {
            "seconds": statistics.median(each.seconds),
            "turns": each.seconds,
            "losses": each.losses,
            **each.memory,
        }
        for each in entrants
        if not each.failed
    }


def report(workload, rows):
    """Print the rows, and return whether all have the first one's losses."""
    print(f"\n{workload:<28}{'s/update':>9}{'spread':>8}{'to best':>9}{'peak MiB':>10}{'grown':>7}{'loss':>9}  differs")
    has_norm = workload.startswith("resnet")  # whose statistics are each rank's own
    # Eager Paddle's float32 gradients of ResNet can be 1% from its float64 ones, and Adam magnifies that.
    tolerance = 5e-2 if has_norm else 1e-3
    best, agree = min(row["seconds"] for row in rows.values()), True
    for name, row in rows.items():
        peer = next(other for other in rows if not has_norm or ROWS[other].ranks == ROWS[name].ranks)
        errors = np.abs(np.divide(row["losses"][:COMPARED], rows[peer]["losses"][:COMPARED]) - 1)
        first, later = (BFLOAT16_STEP, max(BFLOAT16_STEP, tolerance)) if "bf16" in name else (1e-4, tolerance)
        agrees = bool(errors[0] < first and errors.max() < later)
        agree &= agrees
        print(
            f"{name:<28}{row['seconds']:>9.3f}{np.ptp(row['turns']) / row['seconds']:>8.0%}"
            f"{row['seconds'] / best:>8.2f}x{row['peak']:>10.0f}{row['grown']:>7.0f}{row['losses'][-1]:>9.4f}"
            f"  {errors.max():.0e}{'' if agrees else '  LOSSES DISAGREE'}",
            flush=True,
        )
    return agree


def _fastest(rows, names):
    return min((name for name in names.split() if name in rows), key=lambda name: rows[name]["seconds"], default=None)


def report_targets(results, peak):
    print("\nspeed-ups; memory is ours over theirs, at the peak and as grown since the imports")
    for workload, ours, theirs, target in TARGETS:
        rows = results.get(workload, {})
        if (ours := _fastest(rows, ours)) and (theirs := _fastest(rows, theirs)):
            time_ratio, peak, grown = (rows[ours][key] / rows[theirs][key] for key in ("seconds", "peak", "grown"))
            print(
                f"{workload:<14}{ours:<21} against {theirs:<27}{1 / time_ratio:5.2f}x  target {target:.2f}x "
                f"{'met   ' if 1 / time_ratio >= target else 'missed'}  memory {peak:.2f}, {grown:.2f}"
            )
    for workload, (ours, target) in PEAK_SHARES.items():
        if ours := _fastest(results.get(workload, {}), ours):
            gpt = recipe(workload)
            per_token = gpt.width * (gpt.layers * (12 * gpt.width + 2 * gpt.seq_len) + gpt.vocab)
            share = 6 * per_token * gpt.batch_size * gpt.seq_len / results[workload][ours]["seconds"] / peak
            print(f"{workload:<14}{ours} runs at {share:.0%} of the matmul peak, {peak / 1e9:.0f} GFLOP/s", end="; ")
            print(f"target {target:.0%}")


def matmul_peak(size=1024):
    """One core's best, in FLOP/s."""
    kernels.threads.set_threads(1)
    a, b, out = np.ones((3, size, size), np.float32)
    seconds = []
    for _ in range(20):
        start = time.thread_time()
        kernels.blas.gemm(out, a, b)
        seconds.append(time.thread_time() - start)
    return 2 * size**3 / min(seconds)


def default_rows():
    """Where the processor has no bfloat16 products, PyTorch's autocast takes minutes for an update."""
    is_native = kernels.onednn.has_bfloat16()
    return [name for name in ROWS if is_native or not (name.startswith("torch") and "bf16" in name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=HEATS, default=list(HEATS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=default_rows(), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="turns for each row (default 5)")
    parser.add_argument("--updates", type=int, default=2, help="updates in a turn (default 2)")
    options = parser.parse_args()
    heats = {
        workload: [names for heat in HEATS[workload] if (names := [n for n in heat.split() if n in options.rows])]
        for workload in options.workloads
    }
    if not any(heats.values()) or min(options.rounds, options.updates) < 1:
        parser.error("nothing to run; speed_rows.py lists each workload's rows, and counts must be 1 or more")
    set_up_peers()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    results, sound, peaks = {}, True, [0.0]
    for workload in filter(heats.get, heats):
        rows = results[workload] = {}
        with tempfile.TemporaryDirectory() as folder:
            write_workload(workload, [name for names in heats[workload] for name in names], Path(folder))
            for names in heats[workload]:
                rows.update(run_heat(names, Path(folder), options.rounds, options.updates))
                peaks.append(2 * matmul_peak())  # again and again, as one try may meet a slow spell
        sound &= bool(rows) and report(workload, rows) and len(rows) == sum(map(len, heats[workload]))
    report_targets(results, max(peaks))
    if any(results.values()):
        (PEERS / "speed.json").write_text(json.dumps(results, indent=1))
        subprocess.run([PEER_PYTHON, HERE / "speed_plot.py", PEERS / "speed.json", PEERS / "speed.png"], check=True)
        print(f"\nwrote speed.json and speed.png in {PEERS}")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
