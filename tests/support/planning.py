"""Clusters whose figures make the best strategy plain, and a search over one of the tasks of `parity`."""

import json
import tempfile
from functools import cache
from pathlib import Path

from runs import engine_for

from autostrategy.engine.autotune import choose
from autostrategy.engine.batch import Batch
from autostrategy.planner.machine import cost_model_for

_folder = tempfile.TemporaryDirectory()


@cache
def cluster(bandwidth=10**12, latency=0, **fields):
    """Devices so slow that only products count."""
    link = {"bandwidth": bandwidth, "latency": latency}
    figures = {"device": "cpu", "memory": "1GiB", "flops": 1e8, "memory_bandwidth": 10**12, "efficiency": 1}
    figures |= {"op_latency": 0, "within_host": link, "between_hosts": link, **fields}
    path = Path(tempfile.mkdtemp(dir=_folder.name)) / "test.json"
    path.write_text(json.dumps(figures))
    return str(path)


def searched(task, world_size, strategy=None, samples=8, on=None, memory=None):
    """The search, and its candidates with the best first."""
    engine = engine_for(task, {**(strategy or {}), "planner": {"cluster": on or cluster(), "memory": memory}})
    batch = Batch.of(*task.batches([samples])[0])
    search = choose.search(engine._session, batch, world_size, cost_model_for(engine.strategy, world_size))
    return search, search.run()
