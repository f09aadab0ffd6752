"""A training script whose last rank is killed mid-epoch the first time that it is started."""

import os
import signal
import sys
from pathlib import Path

from parity import sharded
from saved import AfterUpdate, Samples, engine_for, warm_adamw

from autostrategy.comm import launched

folder = Path(sys.argv[1])


def die_once(engine):
    if launched()[0] == 1 and not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


engine = engine_for(optimizer=warm_adamw, strategy=sharded(2))
engine.fit(
    Samples(11), batch_size=4, epochs=3, save_dir=folder, save_steps=2, keep=1, callbacks=AfterUpdate(5, die_once)
)
