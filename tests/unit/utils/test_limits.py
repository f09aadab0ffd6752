"""Absurd sizes are refused at the limits that the docs state, and the sizes of real jobs are not."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from effects import LINEAR, engine_for, nested
from paddle.static import InputSpec
from paths import ROOT

from autostrategy import auto, limits
from autostrategy.compiler.micro_batches import BatchSplit
from autostrategy.cost.cluster import Cluster
from autostrategy.graph import Mesh
from autostrategy.planner.space import divisors
from autostrategy.strategy import Strategy
from autostrategy.utils import host
from autostrategy_passes.fusion.host import _use_cores

(BATCH,) = LINEAR.batches([4])


def specs(samples):
    return InputSpec([samples, 7], "float32"), InputSpec([samples], "int64")


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            assert f"| {limit} |" in page


@pytest.mark.parametrize(
    ("field", "most"),
    [
        *((f"mesh.{axis}", 131_072) for axis in ("dp", "mp", "pp")),
        ("pipeline.pp_degree", 131_072),
        ("dataset.num_shards", 131_072),
        ("gradient_merge.k_steps", 65_536),
        ("pipeline.accumulate_steps", 65_536),
        ("pipeline.vpp_degree", 1024),
        ("offload.param.buffer_count", 1024),
        ("offload.optimizer.buffer_count", 1024),
        ("tuning.profile_end_step", 1000),
        ("timeout", 10**9),
        ("seed", 2**64 - 1),
    ],
)
def test_a_field_takes_its_limit_and_no_more(field, most):
    assert Strategy(nested({field: most})).changed() == {field: most}
    with pytest.raises(auto.StrategyError, match=f"{field}: {most + 1:,} is above the limit of {most:,}"):
        Strategy(overrides=[f"{field}={most + 1}"])


@pytest.mark.parametrize("kind", [Strategy, Cluster])
def test_no_number_is_without_a_limit(kind):
    def numbers(values, prefix=""):
        for name, value in values.items():
            if isinstance(value, dict):
                yield from numbers(value, f"{prefix}{name}.")
            elif type(value) in (int, float):
                yield prefix + name

    fields = list(numbers(kind().to_dict()))
    assert len(fields) > 10
    for field in fields:
        for size in (1e300, 10**5000):
            with pytest.raises(auto.StrategyError, match=re.escape(field)) as caught:
                kind(nested({field: size}))
            assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check dp --set mesh.dp=100000 --set mesh.mp=8", "dp x mp x pp = 800,000 is above the limit of 131,072"),
        ("dry-run dp --world-size 10000000", "'--world-size': 10,000,000 is above the limit of 131,072 ranks"),
        ("plan --world-size 10000000", "'--world-size': 10,000,000 is above"),
        ("plan --world-size 2 --memory 1e99", "--memory: a number of over 30 digits is above"),
        ("plan --model mlp --cluster huge.yaml", "hosts x devices: 1,000,000 is above"),
        ("dry-run dp --batch-size 10000000000", "--batch-size: 10,000,000,000 is above"),
        ("dry-run dp --seq-len 1000000000", "--seq-len: 1,000,000,000 is above"),
        ("train dp --steps 100000000000", "'--steps': 100,000,000,000 is above"),
        ("train dp --nproc 100000", "--nproc: 100,000 is above the limit of 256 ranks on one host"),
        ("verify dp --set mesh.dp=4096", "the mesh: 4,096 is above the limit of 256 ranks on one host"),
        ("verify dp --nproc 64", "64 ranks take at least 16.0 GiB before any tensor, and this host has 8.0 GiB"),
        ("train dp --batch-size 1000000000", r"needs at least 1.9 TiB for a batch of 1000000000 x 128"),
        ("verify dp --model mlp --batch-size 200000", r"needs at least .* GiB .* this host has 8.0 GiB"),
        ("train dp --batch-size 1 --seq-len 100000", r"needs at least .* GiB .* lower --batch-size or --seq-len"),
        ("train dp --data long.txt", "long.txt: 2,001 is above the limit"),
        ("train dp --data /dev/zero", "/dev/zero: 1,001 is above the limit"),
    ],
)
def test_the_commands(command, line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host, "memory", lambda: 2000 if "--data" in line else 8 << 30)
    monkeypatch.setattr(limits, "STREAM", limits.Limit(1000, "bytes"))
    Path("long.txt").write_text("a" * 2001)
    Path("huge.yaml").write_text("{hosts: 1000, devices: 1000, memory: 1GB, flops: 1e12, within_host: {bandwidth: 1}}")
    assert re.search(message, command(*line.split(), status=2))


def test_the_python_calls(monkeypatch):
    engine, merged = engine_for(LINEAR, {}), {"gradient_merge.enable": True, "gradient_merge.k_steps": 65_536}
    small = {"pipeline.enable": True, "pipeline.micro_batch_size": 2}
    long = merged | {"mesh.pp": 4}
    calls = {
        "131,072 ranks": [
            lambda: engine.dry_run(*BATCH, world_size=10**7),
            lambda: engine.cost(*specs(4), world_size=10**7),
            lambda: auto.create_mesh([("dp", 10**6), ("mp", 10**6)]),
            lambda: auto.ProcessMesh(range(10**30)),
            lambda: auto.ProcessMesh(np.arange(200_000)),
        ],
        "samples in a batch": [
            lambda: engine.dry_run(*specs(10**12)),
            lambda: engine.fit([BATCH], batch_size=10**12),
            lambda: engine.evaluate([BATCH], batch_size=10**30),
        ],
        "9,223,372,036,854,775,807": [lambda: engine.fit([BATCH], steps_per_epoch=10**30)],
        "elements in an array": [lambda: engine.prepare(InputSpec([4, 10**18], "float32"))],
        "worker processes": [lambda: engine.dataloader([BATCH], num_workers=257)],
        "micro-batches on a rank": [lambda: engine_for(LINEAR, small).dry_run(*specs(10**9))],
        "on all data-parallel ranks": [lambda: engine_for(LINEAR, merged).dry_run(*specs(10**9), world_size=4096)],
        "forward passes": [lambda: engine_for(LINEAR, long).dry_run(*specs(10**6), world_size=4)],
        "1,024 threads": [lambda: engine_for(LINEAR, {"fused_passes.enable": True}).step(*BATCH)],
        "whole number of ranks": [lambda: engine.dry_run(*BATCH, world_size=1e300)],
    }
    monkeypatch.setenv(host.THREADS, "1000000")
    _use_cores.cache_clear()  # a process reads the variable once
    for message, each in calls.items():
        for call in each:
            with pytest.raises((auto.StrategyError, auto.ModelError), match=message):
                call()


def test_steps_that_get_no_sample_cost_nothing():
    (micro_batches,) = BatchSplit(merges=65_536, accumulate_steps=65_536, average_merges=False).micro_batches([3])
    assert [(micro_batch.start, micro_batch.size, micro_batch.group[1]) for micro_batch in micro_batches] == [
        (0, 1, 0),
        (1, 1, 1),
        (2, 1, 2),
    ]


def test_sixteen_thousand_gpus_are_compiled_for_and_planned(command):
    job = ("--world-size", 16_384, "--model", "mlp", "--batch-size", 2**20, "--cluster", "h100")
    report = json.loads(command("dry-run", "gradient_merge", *job, "--json"))
    nbytes = 4 * 8 * (2048 * 2048 + 2048)
    assert report["ranks"][0]["sent_bytes"] == pytest.approx(2 * nbytes * 16_383 / 16_384)
    assert "# For 16384 ranks" in command("plan", *job)


def test_what_the_planner_counts_with():
    assert divisors(36) == [1, 2, 3, 4, 6, 9, 12, 18, 36] and len(divisors(2**30)) == 31
    assert Mesh(dp=2**14, mp=8).factored("dp", "replica", "shard", 4).line(11, "replica") == range(11, 2**17, 32)


@pytest.mark.parametrize(("load", "expected"), [(4.5, False), (6.5, True)])
def test_a_host_is_overloaded_only_well_above_its_cores(monkeypatch, load, expected):
    monkeypatch.setattr(host.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(host.os, "getloadavg", lambda: (load, 0, 0))
    monkeypatch.setattr(host, "_is_overloaded", host._is_overloaded.__wrapped__)
    assert host.is_overloaded() == expected
