"""A process that gets stuck in the way that its rank picks from the arguments, after writing its id to a folder."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

folder, ways = Path(sys.argv[1]), sys.argv[2:]
way = ways[int(os.environ.get("PADDLE_TRAINER_ID", 0)) % len(ways)]


def announce():
    (folder / f"{os.getpid()}.pid").touch()


if way == "late":  # still importing when its launcher dies
    launcher = os.getppid()
    announce()
    while os.getppid() == launcher:
        time.sleep(0.05)

import autostrategy  # noqa: E402, F401

if way == "collective":
    import paddle

    from autostrategy.comm import launched, world

    everyone = world().group(tuple(range(launched()[1])))
    announce()
    everyone.all_reduce(paddle.ones([4]), "gradients")
elif way == "native":  # no Python runs again, on any thread
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    announce()
    ctypes.PyDLL(None).sleep(120)
elif way == "stopped":
    announce()
    os.kill(os.getpid(), signal.SIGSTOP)
elif way == "handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / "handled").touch()))
elif way == "survivor":
    announce()
    while not (folder / "go on").exists():
        time.sleep(0.05)
    time.sleep(1)
    sys.exit((folder / "finished").touch())
announce()
time.sleep(120)
