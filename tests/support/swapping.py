"""Strategies that swap, and a disk that stops taking writes."""

import resource
from contextlib import contextmanager

from parity import MLP_TASK, adamw, sharded

from autostrategy import auto
from autostrategy.engine.batch import Batch


def swapped(folder, stage=3, param=None, optimizer=None, **sharding):
    """`param` and `optimizer` are more fields for that section, or False to leave it off."""
    sections = {"param": param if stage == 3 else False, "optimizer": optimizer}
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    offload = {name: nvme | (fields or {}) for name, fields in sections.items() if fields is not False}
    return sharded(stage, **{"grad_bucket_size_numel": 170} | sharding) | {"offload": offload}


def engine_for(strategy, task=MLP_TASK):
    model = task.build()
    return auto.Engine(model, task.loss, adamw(model), strategy=strategy)


def compiled(engine, batch):
    """Tracing writes files of its own, so it must come before the disk fills."""
    engine._session.prepare("train", Batch.of(*batch))
    return engine


@contextmanager
def full_disk(applies=True):
    """The kernel refuses this process's writes beyond the first bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if applies:
        resource.setrlimit(resource.RLIMIT_FSIZE, (256, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
