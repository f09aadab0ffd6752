"""Nothing is left behind by an update, a compile or an export. benchmarks/memory_growth.py covers every feature."""

import gc
import runpy
import sys
import traceback
from itertools import cycle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from parity import adamw, sharded
from paths import ROOT

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.compiler import plan_cache

X = np.ones((4, 16), "float32")


@pytest.fixture(scope="module")
def malloced():
    if sys.platform != "linux":
        pytest.skip("it asks glibc")
    return runpy.run_path(str(ROOT / "benchmarks/memory_growth.py"))["allocated"]


def least_growth(count, work, times):
    """For one call, in the best of three spans, since caches fill in some."""
    marks = []
    for _ in range(4):
        for _ in range(times):
            work()
        marks.append(count())
    return min(np.diff(marks)) / times


def engine_for(strategy=None, layers=8):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))
    return auto.Engine(model, nn.MSELoss(), adamw(model), strategy=strategy)


def test_a_view_leaves_nothing(malloced):
    flat = paddle.zeros([8])
    assert least_growth(malloced, lambda: tensors.window(flat, 2, 6), 5000) < 8


def test_an_offloaded_update_leaves_nothing(malloced, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    engine = engine_for(sharded(3) | {"offload": {"optimizer": nvme, "param": nvme | {"max_in_cpu": 0}}})
    assert least_growth(malloced, lambda: engine.step(X, X), 30) < 1000  # malloc's own caches are counted too


def test_an_export_keeps_no_weights(tmp_path):
    def held():
        gc.collect()
        return core.host_memory_stat_current_value("Allocated", 0)

    engine = engine_for(layers=2)
    engine.step(X, X)
    assert least_growth(held, lambda: engine.save(tmp_path / "model", training=False), 1) <= 0


def test_a_plan_that_is_dropped_takes_its_scopes_and_stacks_along(monkeypatch):
    def stacks():
        gc.collect()
        return sum(type(item) is traceback.StackSummary for item in gc.get_objects())

    live, remove, make = set(), core._Scope._remove_from_pool, paddle.static.Scope
    monkeypatch.setattr(paddle.static, "Scope", lambda: live.add((scope := make()).raw_address()) or scope)
    monkeypatch.setattr(core._Scope, "_remove_from_pool", lambda s: live.discard(s.raw_address()) or remove(s))
    monkeypatch.setattr(plan_cache, "_PLANS_KEPT", 1)
    engine, batches = engine_for(layers=2), cycle((X, X[:3]))
    assert least_growth(stacks, lambda step=engine.step: step(batch := next(batches), batch), 2) == 0
    assert live
    del engine
    gc.collect()
    assert not live
