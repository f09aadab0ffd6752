"""`launch`, which wraps Paddle's launcher for the command line."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import psutil
import pytest
from launching import WORKERS

from autostrategy.launch.local import INTERRUPTED, TIMED_OUT, launch

WORKER = str(WORKERS / "comm_faults.py")


def test_a_module_runs_and_only_rank_0_is_heard(capfd):
    variables = {"PYTHONPATH": str(WORKERS)}
    assert launch(["-m", "comm_faults", "succeeds", "--rank", "a b", "--", "--log"], 2, timeout=60, env=variables) == 0
    assert capfd.readouterr() == ("rank 0 of 2 --rank a b -- --log\n", "")


@pytest.mark.parametrize("scenario", ["raises", "raises_before_joining"])
def test_the_first_cause_is_shown_once(capfd, scenario):
    assert launch([WORKER, scenario], 2, timeout=60) == 1
    output = "".join(capfd.readouterr())
    assert "rank 1" in output and output.count("KeyError: 'the first cause'") == 1
    assert "LAUNCH" not in output and "C++" not in output


def test_the_status_of_the_failed_rank_is_returned():
    code = "import os, sys, time; sys.exit(2) if os.environ['PADDLE_TRAINER_ID'] == '1' else time.sleep(60)"
    assert launch(["-c", code], 2, timeout=60) == 2


def test_a_timeout_ends_even_ranks_that_ignore_signals(capfd):
    code = "import os, signal, time; signal.signal(15, signal.SIG_IGN); print(os.getpid()); time.sleep(60)"
    assert launch(["-c", code], 1, timeout=6) == TIMED_OUT
    output = capfd.readouterr()
    assert "6 s" in output.err
    assert not any(map(is_running, output.out.split()))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, INTERRUPTED), (signal.SIGTERM, 143)])
def test_progress_reaches_a_terminal_and_a_signal_ends_the_ranks(number, status):
    rank = "import os, time; print(os.getpid(), os.environ['AUTOSTRATEGY_TERMINAL'], end='\\r'); time.sleep(60)"
    code = (
        "import signal, sys; from autostrategy.launch.local import launch; "
        f"signal.signal(2, signal.default_int_handler); sys.exit(launch(['-c', {rank!r}], 2, timeout=50))"
    )
    screen, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", code], stdout=terminal) as process:
        shown = b""
        while not shown.endswith(b"\r") and select.select([screen], [], [], 40)[0]:
            shown += os.read(screen, 1000)
        process.send_signal(number)
        assert process.wait(30) == status
    os.close(screen)
    os.close(terminal)
    assert re.fullmatch(rb"\d+ 1\r", shown)
    assert not is_running(int(shown.split()[0]))


def test_a_rank_leaves_nothing_unclosed(capfd):
    assert launch(["-W", "default", "-c", "import autostrategy; print('done')"], 1, timeout=100) == 0
    assert capfd.readouterr().out == "done\n"


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
