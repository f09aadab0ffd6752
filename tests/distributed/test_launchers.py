"""The processes of torchrun, mpirun and srun make one job, or are told how to."""

import contextlib
import os
import shlex
import subprocess
import sys

import pytest
from launching import WORKERS

from autostrategy.errors import LaunchError
from autostrategy.launch.launchers import paddle_variables
from autostrategy.launch.local import launcher_environment


def variables(text):
    return dict(word.split("=") for word in text.split())


def torchrun(rank, local=2):
    return variables(
        f"TORCHELASTIC_RUN_ID={os.getpid()} RANK={rank} WORLD_SIZE=2 LOCAL_RANK={rank % local} "
        f"LOCAL_WORLD_SIZE={local} MASTER_ADDR=localhost MASTER_PORT=29500"
    )


def open_mpi(rank, local=2):
    names = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank % local, "LOCAL_SIZE": local}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in names.items()} | {"PMIX_NAMESPACE": "prterun@1"}


def hydra(rank, local=2):
    return variables(f"PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID={rank % local} MPI_LOCALNRANKS={local}")


def srun(rank, local=2):
    return variables(
        f"SLURM_JOB_ID={os.getpid()} SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank} "
        f"SLURM_LOCALID={rank % local} SLURM_NODEID={rank // local} SLURM_STEP_NODELIST=127.0.0.[1-2] "
        f"SLURM_STEP_TASKS_PER_NODE={'2' if local == 2 else '1(x2)'}"
    )


def place(environment):
    found = paddle_variables(environment)
    return [int(found[f"PADDLE_{name}"]) for name in ("TRAINER_ID", "TRAINERS_NUM", "LOCAL_RANK", "LOCAL_SIZE")]


def master(environment):
    return paddle_variables(environment)["PADDLE_MASTER"]


def test_the_tasks_of_a_step_train_as_one_job_and_paddles_collectives_work():
    command = [sys.executable, WORKERS / "comm_launchers.py"]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            environment = launcher_environment(srun(rank, local=1))
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        for rank, process in enumerate(ranks):
            assert f"rank {rank} of 2, sent True, total 3" in process.communicate(timeout=120)[0].decode()


@pytest.mark.parametrize("launcher", [torchrun, open_mpi, hydra, srun])
def test_ranks_of_one_host_meet_on_loopback(launcher):
    assert [place(launcher(rank)) for rank in range(2)] == [[0, 2, 0, 2], [1, 2, 1, 2]]
    assert master(launcher(0)) == master(launcher(1))
    assert master(launcher(0)).startswith("127.0.0.1:")


@pytest.mark.parametrize("launcher", [torchrun, open_mpi, hydra, srun])
def test_ranks_of_several_hosts_meet_where_they_are_told(launcher):
    assert master(launcher(1, local=1) | {"PADDLE_MASTER": "127.0.0.9:8090"}) == "127.0.0.9:8090"
    told = launcher(1, local=1) | {"MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "8090"}
    host, port = master(told).split(":")
    assert host == "127.0.0.9" and (port == "8090") == (launcher is not torchrun)  # which listens there itself


@pytest.mark.parametrize(
    ("launcher", "other"),
    [
        (torchrun, "MASTER_PORT=29501"),
        (torchrun, "TORCHELASTIC_RESTART_COUNT=1"),
        (open_mpi, "PMIX_NAMESPACE=prterun@2"),
        (srun, "SLURM_STEP_ID=1"),
    ],
)
def test_two_jobs_have_different_ports(launcher, other):
    first = launcher(0) | variables("TORCHELASTIC_RUN_ID=none" if launcher is torchrun else "SLURM_JOB_ID=7")
    assert master(first) != master(first | variables(other))


def test_slurms_lists_of_nodes_and_tasks_are_read():
    step = srun(1) | variables("SLURM_STEP_NUM_TASKS=11 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_PROCID=9")
    step["SLURM_STEP_NODELIST"] = "127.0.[3,5].[7-9,12],127.0.0.1"
    assert [place(step | {"SLURM_NODEID": node})[3] for node in "012"] == [4, 4, 3]
    assert master(step).startswith("127.0.3.7:")


@pytest.mark.parametrize("inner", [torchrun, open_mpi, hydra])
def test_a_launcher_inside_a_slurm_step_gives_the_rank(inner):
    assert place(srun(0, local=1) | inner(1)) == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param(variables("SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"), id="sbatch"),
        pytest.param(srun(0) | {"SLURM_STEP_ID": "4294967290"}, id="salloc"),
        pytest.param(srun(0) | {"SLURM_STEP_NUM_TASKS": "1"}, id="srun -n 1"),
        pytest.param(srun(1) | open_mpi(0) | {"OMPI_COMM_WORLD_SIZE": "1"}, id="mpirun -n 1"),
        pytest.param(srun(1) | variables("PADDLE_TRAINERS_NUM=8 PADDLE_TRAINER_ID=5"), id="Paddle's launcher"),
        pytest.param(srun(1) | {"PADDLE_TRAINERS_NUM": "1"}, id="independent tasks"),
        pytest.param({"WORLD_SIZE": "8"}, id="no rank"),
    ],
)
def test_other_processes_are_left_as_they_are(environment):
    assert paddle_variables(environment) == {}


@pytest.mark.parametrize("is_shell", [True, False])
def test_only_a_command_of_the_shell_that_has_slurms_terminal_is_alone(is_shell):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=is_shell) as task:
        terminal = variables(f"SLURM_PTY_PORT=40000 SLURM_TASK_PID={task.pid}")
        assert (paddle_variables(srun(0) | terminal) == {}) == is_shell
        assert place(srun(1) | terminal) == [1, 2, 1, 2]


@pytest.mark.parametrize(("step", "size"), [("batch", 1), ("0", 2)])
def test_a_batch_script_ignores_the_step_from_which_it_was_submitted(step, size):
    code = "from autostrategy.comm import launched; print(launched())"
    daemon = [f"slurmstepd: [7.{step}]", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    printed = subprocess.check_output(daemon, executable="sh", env=launcher_environment(srun(0)), timeout=60)
    assert printed.decode() == f"(0, {size})\n"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (open_mpi(1, local=1), "rank 1 of 2 .* where to find rank 0"),
        (hydra(1, local=1) | {"MASTER_ADDR": "127.0.0.9"}, "mpirun -n 2 env PADDLE_MASTER=ADDRESS:"),
        (srun(0, local=1) | {"SLURM_NODEID": "1"}, "srun -n 2 env PADDLE_MASTER=ADDRESS:"),
        (variables("RANK=0 WORLD_SIZE=2"), "\n  env PADDLE_MASTER=ADDRESS:"),
        (torchrun(1) | {"RANK": "2"}, "RANK is 2, but WORLD_SIZE is only 2"),
        (torchrun(1) | {"WORLD_SIZE": "two\x1b"}, r"WORLD_SIZE is 'two\\x1b'"),
        (srun(1) | {"PADDLE_MASTER": "8090"}, "not an address with a port"),
        (srun(1) | {"MASTER_PORT": "70000"}, "not between 1 and 65534"),
    ],
)
def test_what_cannot_be_joined_is_refused(environment, message):
    with pytest.raises(LaunchError, match=message):
        paddle_variables(environment)


def test_a_name_that_means_loopback_is_refused_for_several_hosts(monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", {"node1": "127.0.1.1"}.get)
    with pytest.raises(LaunchError, match=r"'node1' means 127\.0\.1\.1 here"):
        paddle_variables(srun(0, local=1) | {"SLURM_STEP_NODELIST": "node[1-2]"})


def test_a_command_shows_the_whole_line_to_use_and_trains_nothing():
    command = [sys.executable, "-m", "autostrategy", "train", "dp", "--data", "my text"]
    environment = launcher_environment(open_mpi(1, local=1))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("  mpirun -n 2 env PADDLE_MASTER=")]
    assert shlex.split(line)[5:] == command
