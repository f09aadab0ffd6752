"""Compiling, training and measuring one of the tasks of `parity` under a strategy."""

import gc

from parity import engine_on, sgd

from autostrategy.backend import tensors
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun


def engine_for(task, strategy, optimizer=sgd, **options):
    model = task.build()
    return engine_on(task, model, optimizer(model), strategy, **options)


def dry(task, strategy, world_size=1, device=None):
    ((inputs, labels),) = task.batches([8])
    return DryRun(engine_for(task, strategy)._session, Batch.of(inputs, labels), world_size, 0, device)


def trained(task, strategy, optimizer=sgd, sizes=(8, 8), device=None):
    """The weights after an update on a batch of each size. `device` is the one that the passes compile for."""
    engine = engine_for(task, strategy, optimizer)
    if device:
        engine._session.compiler.context.device = device
    for inputs, labels in task.batches(sizes):
        engine.step(inputs, labels)
    return engine.state_dict()


def peak_of_update(task, strategy, samples=8):
    """The most that the allocator holds during the second update, beyond what it held before the model was built."""
    gc.collect()
    tensors.peak_bytes(reset=True)
    idle = tensors.peak_bytes()
    engine = engine_for(task, strategy)
    for inputs, labels in task.batches([samples] * 2):
        tensors.peak_bytes(reset=True)
        engine.step(inputs, labels)
    return tensors.peak_bytes() - idle
