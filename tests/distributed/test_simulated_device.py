"""The accelerator's path, on the simulated device. `make parity DEVICE=simulated` runs more on it."""

import os
import subprocess
import sys

import pytest
import simulated_device
from cases import as_tests
from launching import WORKERS, run_ranks
from workers.matrix import AXES, FEATURES, ROWS

test_planted_fault = as_tests("device_faults", is_simulated=True)
test_on_the_device = as_tests("device", is_simulated=True)
test_matrix = as_tests("matrix", most_ranks=4, is_simulated=True)


def on_device(*args, **variables):
    environment = os.environ | simulated_device.environment() | {"PYTHONPATH": str(WORKERS.parent)} | variables
    return subprocess.run(
        [sys.executable, *map(str, args)], env=environment, capture_output=True, text=True, timeout=120
    )


def ended(scenario):
    result = run_ranks("device_faults.py", 2, scenario, env=simulated_device.environment(), check=False)
    assert result.returncode
    return "\n".join(result.logs)


def test_the_rows_that_run_here_have_every_feature():
    rows = [set(text.split()) for _, _, text in ROWS]
    assert set().union(*(row for row in rows if len(row & set(AXES)) <= 2)) == set(FEATURES)


def test_host_code_cannot_read_device_memory():
    result = on_device(WORKERS / "device_faults.py", "host_code_reads_device_memory")
    assert result.returncode and "host code touched device memory" in result.stderr


def test_a_rank_cannot_use_another_ones_device():
    result = on_device(WORKERS / "device_faults.py", "another_ranks_device_is_used", FLAGS_selected_simulateds="0,1")
    assert result.returncode and "is on device 1, but this rank has 0" in result.stderr


def test_opposite_orders_deadlock():
    assert "deadlock: these never end: all_reduce" in ended("communicators_are_queued_in_opposite_orders")


def test_a_hung_collective_ends_at_the_timeout_with_its_name():
    assert 'rank 0 waited 1 s for "the sum that hangs"' in ended("a_rank_never_comes")


def test_more_ranks_than_devices_are_refused():
    result = on_device("-m", "autostrategy", "train", "demo", SIMULATED_DEVICES="1")
    assert result.returncode == 2
    assert "2 ranks need a device each, and this host shows 1 simulated device" in result.stderr


@pytest.mark.parametrize(("devices", "expected"), [("2", "simulated:1 1"), ("1", "shows only 1 simulated device")])
def test_another_launchers_rank_takes_its_own_device(devices, expected):
    code = "from autostrategy.comm import launched; import paddle; print(paddle.get_device(), launched()[0])"
    ranks = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "29511"}
    result = on_device("-c", code, SIMULATED_DEVICES=devices, **ranks)
    assert expected in result.stdout + result.stderr


def test_with_one_device_the_demo_takes_one_rank_and_verifies_without_tf32():
    code = """
import atexit, os
from autostrategy.cli import main
from autostrategy.launch.devices import at_most
atexit.register(lambda: print("TF32", os.environ["NVIDIA_TF32_OVERRIDE"]))
main(["verify", "demo", f"--set=mesh.dp={at_most(2)}", "--batch-size=2", "--seq-len=8"])
"""
    result = on_device("-c", code, SIMULATED_DEVICES="1")
    assert result.returncode == 0, result.stderr
    assert "verified" in result.stdout and "TF32 0" in result.stdout
