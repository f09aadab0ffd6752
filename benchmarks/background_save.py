"""How long a save in the background holds training up, as a share of a blocking save.

    python benchmarks/background_save.py [--mib 128] [--rounds 5] [--folder PATH]

AdamW's moments triple the weights' bytes. Each time is the median of the rounds. It exits with status 1 if the share
is over a fifth. The thread that writes also takes processor time from training where no core is idle.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time

import numpy as np
import paddle

from autostrategy import auto

WIDTH, LIMIT = 512, 0.2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=128, help="of weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure [the temporary one]")
    options = parser.parse_args()
    logging.getLogger("autostrategy").setLevel(logging.ERROR)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(options.mib)))
    engine = auto.Engine(model, paddle.nn.MSELoss(), paddle.optimizer.AdamW(1e-4, parameters=model.parameters()))
    x = np.ones((2, WIDTH), "float32")
    engine.step(x, x)
    times = {False: [], True: []}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for background in options.rounds * [False, True]:
            start = time.perf_counter()
            pending = engine.save(folder, background=background)
            times[background].append(time.perf_counter() - start)
            if pending:
                pending.wait()
    blocking, stall = map(statistics.median, times.values())
    print(f"blocking {blocking:.3f} s, in the background {stall:.3f} s (first {times[True][0]:.3f} s)")
    print(f"share {stall / blocking:.2f}")
    return int(stall > LIMIT * blocking)


if __name__ == "__main__":
    sys.exit(main())
