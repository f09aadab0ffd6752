"""How jobs start and end under Paddle's plain launcher. `finish` checks that no rank is left running."""

import re
import signal
import time

import pytest
from launching import finish, run_on_two_hosts, run_ranks, started

WORKER = "comm_faults.py"
# The 30 s in which a failed job must end, and time to start it.
LIMIT = 120  # only against a hang: a rank that is not ended sleeps for 300 s


def assert_quiet(result):
    for log in result.logs:
        assert not re.search(r"autostrategy:|Error|Traceback|^[IWE]\d{4} ", log, re.MULTILINE), log


def test_an_exception_is_shown_with_its_rank_and_traceback():
    result = run_ranks(WORKER, 3, "raises", timeout=LIMIT, check=False)
    assert result.returncode
    for text in [result.output, *result.logs]:
        assert re.search(r"(?s)rank 2 failed:.*in faulty_loader.*the first cause", text)
        assert "PeerError" not in text


def test_an_exit_is_shown_with_its_message():
    result = run_ranks(WORKER, 2, "exits", timeout=LIMIT, check=False)
    assert result.returncode
    assert 'rank 1 exited while rank 0 waited for it in "gradients"' in result.output
    assert "the disk is full" in result.output


def test_a_killed_rank_is_named_on_both_hosts():
    result = run_on_two_hosts(WORKER, "is_killed", timeout=LIMIT, check=False)
    assert all(result.returncodes)
    assert "rank 1 died" in result.outputs[0]
    assert "code -9" in result.outputs[1]


def test_a_busy_rank_on_another_host_is_ended_and_shows_the_cause():
    result = run_on_two_hosts(WORKER, "raises_while_others_are_busy", timeout=LIMIT, check=False)
    assert all(result.returncodes)
    for output in result.outputs:
        assert re.search(r"(?s)rank 1 failed:.*in faulty_loader.*the first cause", output)


def test_a_rank_that_never_starts_is_named():
    result = run_ranks(WORKER, 2, "misses_a_rank_at_the_start", timeout=LIMIT, check=False)
    assert 'rank 0 waited 1 s for rank 1 in "gradients"' in result.output


def test_ctrl_c_ends_all_ranks():
    with started(WORKER, 2, "runs_forever") as job:
        deadline = time.monotonic() + LIMIT
        while job.running() and "running" not in job.read("workerlog.1") and time.monotonic() < deadline:
            time.sleep(0.05)
        assert len(job.survivors()) == 2
        job.process.send_signal(signal.SIGINT)
        assert finish([job], 2, timeout=30, check=False).returncode


def test_late_ranks_kill_nothing():
    assert_quiet(run_ranks(WORKER, 4, "is_late"))


@pytest.mark.parametrize(
    ("scenario", "nproc"),
    [("first_rank_leaves_first", 3), ("first_rank_leaves_last", 2), ("starts_in_static_mode", 2)],
)
def test_a_normal_job_is_quiet(scenario, nproc):
    assert_quiet(run_ranks(WORKER, nproc, scenario))


@pytest.mark.parametrize("order", ["before", "after"])
def test_paddles_own_groups_still_work(order):
    run_ranks(WORKER, 2, f"uses_paddles_groups:{order}")


def test_a_caller_without_the_token_is_turned_away():
    assert all("hung up" in log for log in run_ranks(WORKER, 2, "meets_a_stranger").logs)
