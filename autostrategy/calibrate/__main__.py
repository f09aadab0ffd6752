"""Writes this machine's figures as JSON to the file that it is given."""

import json
import sys
from pathlib import Path

from autostrategy.utils import blas, host

_BUSY = 0.15


def main(path: Path) -> None:
    blas.tune()  # as for training, and before Paddle is loaded
    from autostrategy.backend import modes
    from autostrategy.calibrate import ops
    from autostrategy.comm import world
    from autostrategy.planner import microbenchmarks

    job = world()
    group = job.group(tuple(range(job.size)))
    with modes.eager():
        # On a GPU the probes are too small to show more than the cost of starting a kernel.
        found = ops.measure(group) if modes.device() == "cpu" else {}
        found["cluster"] = microbenchmarks.device(path.parent) | (
            {"within_host": microbenchmarks.link(group)} if job.size > 1 else {}
        )
    found["was_busy"] = max(group.exchange(host.kept_waiting(), "the load of the machine")) > _BUSY
    if job.rank == 0:
        path.write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
