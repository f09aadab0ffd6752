"""Ways to see what a strategy does. Each gives plain data to compare, and none of it is read back from a setting."""

import json
import logging
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from parity import MLP_TASK, Task, adamw, engine_on, features, sgd

from autostrategy import auto
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph.printer import Printer
from autostrategy.runtime.offload.swap_file import SwapFile


def nested(settings):
    """A strategy from dotted names, in which 0 stands for the one item of a list."""
    tree = {}
    for field, value in settings.items():
        *path, last = field.split(".")
        inner = tree
        for name, following in zip(path, [*path[1:], last]):
            inner = inner[0] if name == "0" else inner.setdefault(name, [{}] if following == "0" else {})
        inner[last] = value
    return tree


def engine_for(task, settings, optimizer=sgd):
    model = task.build()
    return engine_on(task, model, optimizer(model), nested(settings))


@contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("autostrategy").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("autostrategy").removeHandler(handler)


@dataclass(eq=False)
class Compiled:
    """Each stage's ops and its order of actions, the micro-batches, and the buffers of every bucket."""

    task: Task
    ranks: int = 1
    device: str = "cpu"
    samples: int = 8

    def __call__(self, settings):
        batch = Batch.of(*self.task.batches([self.samples])[0])
        run = DryRun(engine_for(self.task, settings, adamw)._session, batch, self.ranks, None, self.device)
        for note in run.notes:
            logging.getLogger("autostrategy").warning(note)
        graph, printer = run.plan(0).graph, Printer()
        # What follows "#" says where an op came from, and not what it does.
        ops = [(op.role, op.stage, printer.op(graph, op).split("#")[0].rstrip()) for op in graph.ops]
        return {
            "ops": ops,
            "types": [(value.shape, value.dtype) for op in graph.ops for value in op.results],
            "actions": graph.schedule.actions(len(run.micro_batches[0])),
            "micro-batches": [[micro_batch.size for micro_batch in row] for row in run.micro_batches],
            "buckets": [(bucket.members, bucket.numel, bucket.slots(graph.storage)) for bucket in graph.buckets],
        }


@dataclass(eq=False)
class Trained:
    """The losses of some updates, and the weights that they leave."""

    task: Task
    updates: int = 4

    def __call__(self, settings):
        engine = engine_for(self.task, settings)
        losses = [engine.step(*batch) for batch in self.task.batches([4] * self.updates)]
        return losses, {key: array.tobytes() for key, array in engine.state_dict().items()}


def skipped_updates(settings):
    """Which updates leave the weights alone, as a gradient overflowed."""
    engine, skipped = engine_for(LINEAR, settings), []
    for batch in LINEAR.batches([4]) * 8:
        before = engine.state_dict()["weight"]
        engine.step(*batch)
        skipped.append(np.array_equal(engine.state_dict()["weight"], before))
    return skipped


def swaps(settings):
    """The room that the swap files take before the first update, and that update's reads and writes."""
    engine, transfers = engine_for(WIDE, settings, adamw), []
    engine.prepare(InputSpec([2, 192], "float32"), InputSpec([2], "int64"), mode="train")
    files = [(path.parent.name, path.stat()) for path in Path().glob("*/*.swap")]
    # Not the count of blocks, as the file system may add one for its own records.
    room = sorted((folder, stat.st_size, 512 * stat.st_blocks >= stat.st_size) for folder, stat in files)

    def recorded(move):
        def record(file, offset, memory):
            in_background = threading.current_thread() is not threading.main_thread()
            transfers.append((move.__name__, offset, memory.nbytes, in_background))
            move(file, offset, memory)

        return record

    with mock.patch.multiple(SwapFile, read=recorded(SwapFile.read), write=recorded(SwapFile.write)):
        engine.step(*WIDE.batches([2])[0])
    engine._session.placed.offload_store.close()
    return room, sorted(transfers)


def log_of_training(settings):
    with logged() as lines:
        Trained(MLP_TASK, 2)(settings)
    return [re.sub(r"[\d.]+ ms", "", line) for line in lines]


def profile(settings):
    """The events that were counted, and those in the trace files."""
    engine = engine_for(LINEAR, settings)
    engine.step(*LINEAR.batches([2])[0])
    traces = {}
    for path in Path().glob("*.json"):
        traces[path.name] = len(json.loads(path.read_text())) > 0
        path.unlink()
    return sorted(engine.profiler.events), traces


def type_of_predictions(settings):
    x, _ = LINEAR.batches([2])[0]
    return type(engine_for(LINEAR, settings).run(feed={"input0": x}, mode="predict")["outputs"]["out0"])


def world_sizes(settings):
    """Those for which the strategy compiles."""
    sizes = []
    for ranks in (1, 2, 3):
        try:
            Compiled(LINEAR, ranks)(settings)
            sizes.append(ranks)
        except auto.StrategyError:
            pass
    return sizes


class Guarded(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inside, self.outside = nn.Linear(7, 7), nn.Linear(7, 5)

    def forward(self, x):
        with auto.amp_guard():
            hidden = self.inside(x)
        return self.outside(paddle.tanh(hidden))


LINEAR = Task(lambda: nn.Linear(7, 5), features(7))
WIDE = Task(lambda: nn.Sequential(nn.Linear(192, 192), nn.Linear(192, 192)), features(192))  # several tiles a weight
GUARDED = Task(Guarded, features(7))
DROPPING = Task(lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(7, 5)), features(7))
