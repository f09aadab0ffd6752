"""Running a routine's steps over the tensors of one micro-batch."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.lower import executor
from autostrategy.backend.lower.templates import takes_seed
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.compiler.plan import Routine, Step
from autostrategy.errors import ModelError
from autostrategy.graph import Const, Feed, Graph, Op, Value
from autostrategy.runtime.checksums import CHECK_VALUES, Checksums
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.optim.update import Update
from autostrategy.runtime.state.buckets import BucketState
from autostrategy.runtime.state.training_state import State

_FAILURES = (ValueError, RuntimeError, IndexError, OSError)  # what Paddle's kernels raise


@dataclass
class ExecutionContext:
    """What a primitive is told of the work that it is part of."""

    state: State
    update: Update | None  # None outside training
    micro_batch: MicroBatch
    micro: int = 0
    is_last: bool = True  # micro-batch of the update
    share: float = 1.0  # of the samples that are averaged with this micro-batch
    rank_share: float = 1.0  # this dp rank's, of all samples
    arrays: Sequence[np.ndarray] = ()
    totals: Sequence[np.ndarray] = field(default_factory=list)

    @property
    def axes(self) -> MeshGroups:
        return self.state.axes

    def bucket_state(self, op: Op) -> BucketState:
        """This rank's buffers of the op's bucket."""
        return self.state.buckets[op.attrs["bucket"].number]

    def fed(self, feed: Feed, like: Value) -> Tensor:
        if feed.kind == "batch":
            return tensors.from_numpy(self.arrays[feed.number])
        if feed.kind == "total":
            return tensors.cast(tensors.from_numpy(self.totals[feed.number]), like.dtype)
        return tensors.full(like.shape, self._number(feed), like.dtype)

    def _number(self, feed: Feed) -> float:
        counters = self.state.counters
        if feed.kind == "share":
            return self.share
        if feed.kind == "loss_scale":
            return self.update.loss_scale if self.update and self.micro_batch.real else 0.0
        if feed.kind == "update":
            return counters.updates
        if feed.kind == "rank":
            return self.axes.index(*feed.axes)
        part = [self.axes.index(axis) for axis in feed.axes] or [0]
        words = (counters.seed, counters.updates, self.axes.data_rank, self.micro, *part, feed.number)
        # A run without updates, such as predict, has only its data to tell one batch from the next.
        batch = 0 if self.update else zlib.crc32(np.ascontiguousarray(self.arrays[0]).data)
        return int(np.random.SeedSequence((*words, batch)).generate_state(1)[0]) % (2**31 - 1) + 1  # 0: unseeded


class Frame(dict[Value, Tensor]):
    """The live tensors of one chunk and one micro-batch. Variables and feeds are looked up on first use."""

    def __init__(self, graph: Graph, ctx: ExecutionContext) -> None:
        self.graph, self.ctx = graph, ctx
        self.checksums = Checksums(graph) if os.environ.get(CHECK_VALUES) == "1" else None

    def __missing__(self, value: Value) -> Tensor:
        if value in self.graph.names:
            return self.ctx.state.value(self.graph.names[value])
        self[value] = self.ctx.fed(self.graph.feeds[value], value)
        return self[value]


_lowered: "WeakKeyDictionary[Routine, list[Callable[[Frame], Sequence[Tensor]]]]" = WeakKeyDictionary()


def run(routine: Routine, frame: Frame) -> None:
    if routine not in _lowered:
        _lowered[routine] = [_lower(step) for step in routine.steps]
    checksums = frame.checksums
    if checksums:
        checksums.record(frame, routine.takes)
    for step, call in zip(routine.steps, _lowered[routine]):
        if checksums:
            checksums.before(frame, step)
        frame.update(zip(step.outputs, call(frame)))
        if checksums:
            checksums.after(frame, step)
        for value in step.frees:
            del frame[value]
    if checksums:
        checksums.verify(frame, (*routine.gives, *routine.reports.values()), "it was handed on")


def run_primitive(op: Op, frame: Frame) -> Sequence[Tensor]:
    results = op.impl.run(frame.ctx, op, *[_argument(arg, frame) for arg in op.args])
    return results if isinstance(results, tuple | list) else (results,)


def _argument(arg: Any, frame: Frame) -> Any:
    if type(arg) is Value:
        return frame[arg]
    if type(arg) is Const:
        if isinstance(arg.value, tuple):
            return tensors.from_numpy(np.array(arg.value, arg.dtype))
        return tensors.full(arg.shape, arg.value, arg.dtype)
    return [_argument(item, frame) for item in arg] if type(arg) is tuple else arg


def _lower(step: Step) -> Callable[[Frame], Sequence[Tensor]]:
    first = step.ops[0]
    if first.primitive:
        return lambda frame: run_primitive(first, frame)
    program = executor.executable(step.ops, step.inputs, step.outputs)

    def call(frame: Frame) -> Sequence[Tensor]:
        inputs = [frame[value] for value in step.inputs]
        try:
            if first.seed is None or takes_seed(first):
                return program(inputs)
            with executor.seeded(frame[first.seed].item(0)):
                return program(inputs)
        except _FAILURES as error:
            raise _explained(step, frame, error) from error

    return call


def _explained(step: Step, frame: Frame, error: Exception) -> ModelError:
    """Paddle does not say which op of a program failed, so they run again one by one."""
    values = {value: frame[value] for value in step.inputs}
    for op in step.ops:
        inputs = list(dict.fromkeys(op.inputs))
        try:
            values.update(zip(op.results, executor.executable([op], inputs, op.results)([values[v] for v in inputs])))
        except _FAILURES:
            break
    text = str(error).rpartition("Error Message Summary:\n----------------------")[2].replace("In user code:", "")
    place = op.source or op.layer or "the model"
    operands = ", ".join(f"{value.dtype}{list(value.shape)}" for value in op.inputs)
    return ModelError(
        f"{place}: {op.kind} failed; check the types and values of the batch ({operands}): {text.strip()}"
    )
