"""Ranks end with their launcher, whatever they are doing, and nothing else does."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
from launching import WORKERS, started

WORKER = str(WORKERS / "comm_lifetime.py")


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.fixture
def processes(tmp_path, monkeypatch):
    """Lists what this test has started, directly or not, and is still running."""
    monkeypatch.setenv("STARTED_BY_TEST", str(tmp_path))

    def running():
        found = psutil.process_iter(["environ"], ad_value={})
        return [each for each in found if (each.info["environ"] or {}).get("STARTED_BY_TEST") == str(tmp_path)]

    yield running
    for process in running():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def wait_for_ranks(folder, count):
    assert wait_until(lambda: len(list(folder.glob("*.pid"))) == count)


def test_ranks_end_when_paddles_launcher_is_killed(tmp_path, processes):
    ways = ["collective", "native", "stopped", "handler", "late"]
    command = shlex.join([sys.executable, WORKER, str(tmp_path), *ways])
    # The first three have a shell between them and the launcher, which must not go on to its next command.
    script = (
        f"if [ $PADDLE_TRAINER_ID -lt 3 ]; then {command}; touch {shlex.quote(str(tmp_path))}/next; fi; exec {command}"
    )
    start = f"import os; os.execlp('sh', 'sh', '-c', {script!r})"
    with started("-c", len(ways), start) as job:
        wait_for_ranks(tmp_path, len(ways))
        job.process.kill()  # and not waited for, so it stays as a zombie
        assert wait_until(lambda: not processes(), 40), [each.cmdline() for each in processes()]
        assert "rank 1 was ended because its launcher had gone" in job.read("workerlog.1")
    assert (tmp_path / "handled").exists() and not (tmp_path / "next").exists()


def test_the_launcher_and_its_ranks_end_when_our_command_is_killed(tmp_path, processes):
    argv = [WORKER, str(tmp_path), "native", "sleep"]
    code = f"from autostrategy.launch.local import launch; launch({argv!r}, 2)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}) as command:
        try:
            wait_for_ranks(tmp_path, 2)
        finally:
            command.kill()
    assert wait_until(lambda: not processes(), 40), [each.cmdline() for each in processes()]


def start_from_a_shell(folder, way, variables):
    """The shell, which has started the worker under nohup, and exits when its input is closed."""
    script = f'{variables} nohup "$@" </dev/null >/dev/null 2>&1 & read line'
    command = ["sh", "-c", script, "sh", sys.executable, WORKER, str(folder), way]
    shell = subprocess.Popen(command, stdin=subprocess.PIPE)
    wait_for_ranks(folder, 1)
    return shell


@pytest.mark.parametrize(
    "variables",
    [
        "TORCHELASTIC_RUN_ID=a RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
        "OMPI_COMM_WORLD_NODE_RANK=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2",
        "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PMI_RANK=1 PMI_SIZE=2",
    ],
    ids=["torchrun", "open_mpi", "hydra"],
)
def test_a_rank_ends_when_another_launcher_is_killed(tmp_path, processes, variables):
    with start_from_a_shell(tmp_path, "handler", variables) as launcher:
        launcher.kill()
    assert wait_until(lambda: not processes(), 40) and (tmp_path / "handled").exists()


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2",
        "RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4",
    ],
    ids=["plain", "paddles_variables_by_hand", "torchs_variables_by_hand", "sbatch"],
)
def test_a_script_under_nohup_outlives_its_shell(tmp_path, processes, variables):
    start_from_a_shell(tmp_path, "survivor", variables).communicate(timeout=30)
    (tmp_path / "go on").touch()
    assert wait_until(lambda: not processes()) and (tmp_path / "finished").exists()


def test_sigterm_never_reaches_paddles_handler_which_can_deadlock():
    code = "import os, paddle; from autostrategy.comm import world; world(); os.kill(os.getpid(), 15)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert done.returncode == -signal.SIGTERM and "C++ Traceback" not in done.stderr


def test_a_rank_that_has_heard_of_a_failure_ends_even_in_native_code():
    code = (
        "import ctypes; from autostrategy.comm.control import shutdown; shutdown._GRACE_SECONDS = 1; "
        "shutdown.on_failure(0, shutdown.Cause(1, 'rank 1 failed')); ctypes.PyDLL(None).sleep(120)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert done.returncode and "rank 1 failed" in done.stderr
