"""The threads among which kernels are divided."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from autostrategy.kernels import threads, update
from autostrategy.kernels.jit import pool

pytestmark = pytest.mark.usefixtures("any_threads")


def count_to(times, size=1001):
    total, ones = np.zeros(size, np.float32), np.ones(size, np.float32)
    for _ in range(times):
        update.add_into(total, ones)
    return total


def test_each_part_runs_once_with_many_callers():
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(list(pool.map(count_to, [3000] * 3)), 3000)


def test_an_error_in_a_part_reaches_the_caller_after_all_have_ended():
    ended = []

    def task(start, stop):
        if start == 0:
            raise KeyboardInterrupt
        time.sleep(0.05)
        ended.append(count_to(1)[0])

    with pytest.raises(KeyboardInterrupt):
        threads.spread(task, parts := threads.split(30, 30))
    assert ended == [1] * (parts.parts - 1)


def test_idle_threads_sleep():
    count_to(1)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start < 0.1
    assert_array_equal(count_to(2), 2)


@pytest.mark.parametrize(("is_overloaded", "stays_awake"), [(False, True), (True, False)])
def test_idle_threads_stay_awake_unless_the_host_is_overloaded(monkeypatch, is_overloaded, stays_awake):
    serve, patiences = pool._functions()[1], []
    functions = pool._functions()[0], lambda board, patience: (patiences.append(patience), serve(board, patience))
    monkeypatch.setattr(pool, "_functions", lambda: functions)
    monkeypatch.setattr(pool, "is_overloaded", lambda: is_overloaded)
    threads.set_threads(2)
    assert_array_equal(count_to(20), 20)
    pool.current.close()
    assert {patience > 1 for patience in patiences} == {stays_awake}


_FORKING = """
import os, sys, numpy as np
from autostrategy.kernels import threads, update
threads.set_threads(3)
x = np.ones(1 << 20, "f")
update.add_into(x, x)
child = os.fork()
update.add_into(x, x)
print(x.min(), child and os.wait()[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_and_both_end_cleanly():
    done = subprocess.run([sys.executable, "-c", _FORKING], capture_output=True, text=True, check=True, timeout=90)
    assert done.stdout.splitlines() == ["4.0 0"] * 2
