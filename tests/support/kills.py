"""Killing a fork of this process at a chosen line."""

import mmap
import os
import signal
import sys
import threading


def killed_at(point, work, *modules):
    """Run `work` in a fork that kills itself at that new line of `modules`, in any thread. Whether it did."""
    return _in_fork(work, modules, lambda count: count > point and os.kill(os.getpid(), signal.SIGKILL))


def lines_run(work, *modules):
    """How many points `killed_at` has to choose from."""
    with mmap.mmap(-1, 4) as shared:
        _in_fork(work, modules, lambda count: shared.__setitem__(slice(4), count.to_bytes(4, "little")))
        return int.from_bytes(shared[:], "little")


def _in_fork(work, modules, at_line):
    files, seen = {module.__file__ for module in modules}, set()

    def trace(frame, event, _):
        if frame.f_code.co_filename in files:
            seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno))
            at_line(len(seen))
            return trace

    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            threading.settrace(trace)
            sys.settrace(trace)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
