"""One batch on this rank: rounds of the schedule's actions, then the update."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.compiler.plan import Plan
from autostrategy.compiler.rounds import Round
from autostrategy.graph import Op, Value
from autostrategy.graph.mesh import PIPELINE
from autostrategy.graph.primitives.batch import POST, SCALE_GRADIENTS
from autostrategy.graph.primitives.buckets import AVERAGE_BUFFERS
from autostrategy.graph.primitives.optimizer import GRADIENT_NORMS
from autostrategy.runtime import routines
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.optim.update import Update
from autostrategy.runtime.outputs import Outputs
from autostrategy.runtime.routines import Frame
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.trial import Trial
from autostrategy.runtime.whole_batch import GroupId, WholeBatch
from autostrategy.schedule import Action


class Arrays(NamedTuple):
    """The feeds of a micro-batch, and of a whole group of them."""

    own: Callable[[MicroBatch], list[np.ndarray]]
    whole: Callable[[GroupId], list[np.ndarray]]


class Interpreter:
    def __init__(
        self,
        state: State,
        update: Update | None,
        micro_batches: Sequence[Sequence[MicroBatch]],
        plans: Sequence[Plan],
        arrays: Arrays,
        trial: Trial | None = None,
        by_samples: bool = True,
    ) -> None:
        """`micro_batches` are those of every dp rank; `plans` has one plan for each of this rank's.

        Unless they are weighted `by_samples`, the micro-batches of a group count alike.
        """
        self._axes, self._profiler, self._update = state.axes, state.profiler, update
        self._schedule, self._whole = plans[0].graph.schedule, WholeBatch(state.axes, trial)
        own, samples, counts, offsets = micro_batches[self._axes.data_rank], Counter[GroupId](), Counter[GroupId](), []
        for rank, row in enumerate(micro_batches):
            for micro_batch in row:
                offsets += [samples[micro_batch.group] * micro_batch.real] * (rank == self._axes.data_rank)
                samples[micro_batch.group] += micro_batch.size * micro_batch.real
                counts[micro_batch.group] += micro_batch.real
        rank_share = sum(micro_batch.size for micro_batch in own if micro_batch.real) / samples.total()
        self._all: list[tuple[Plan, ExecutionContext]] = []
        for micro, (plan, each, offset) in enumerate(zip(plans, own, offsets)):
            share = 1.0 if not each.real else each.size / each.whole if by_samples else 1 / counts[each.group]
            place = micro, micro == len(own) - 1, share, rank_share
            ctx = ExecutionContext(state, update, each, self._whole, *place, arrays.own(each), arrays.whole, offset)
            self._all.append((plan, replace(ctx, trial=trial, binding=plan.binding)))
        self._outputs = Outputs(plans[0], self._axes, {group: n / samples.total() for group, n in samples.items()})
        self._running, self._reports, self._training = self._all, True, False  # of the current round
        self._frames: dict[tuple[int, int], Frame] = {}
        self._mail: dict[tuple[str, int, int], list[Tensor]] = {}  # by the role and chunk that will take it
        self._left: Sequence[Op] = plans[0].update(self._axes.stage)
        self._last_frame = Frame(plans[0].graph, self._all[-1][1])

    def forward_backward(self) -> None:
        """The schedule's actions, which outside training are forward passes alone."""
        rounds: dict[int, list[tuple[Round, Plan, ExecutionContext]]] = {}
        for plan, ctx in self._all:
            own = plan.rounds or [(Round(plan.graph, is_main=True, is_whole=False), plan)]
            main = next(index for index, (each, _) in enumerate(own) if each.is_main)
            for index, each in enumerate(own):
                rounds.setdefault(index - main, []).append((*each, ctx))
        for _, members in sorted(rounds.items()):
            self._round(members)
        self._whole.commit()
        plan = self._all[0][0]
        if self._update and plan.rounds and any(op.impl is SCALE_GRADIENTS for op in plan.rounds[-1][0].graph.ops):
            stages = self._axes.group(PIPELINE).exchange(self._update.correction, "the divisor of the loss")
            self._update.correction = next((each for each in stages if each != 1), 1.0)

    def _round(self, members: Sequence[tuple[Round, Plan, ExecutionContext]]) -> None:
        first, plan, ctx = members[0]
        is_once = first.is_whole and len(self._outputs.groups) == 1
        self._running, self._reports = [(plan, ctx) for _, plan, ctx in members], not (is_once and self._axes.data_rank)
        if is_once:
            self._running = [(plan, replace(ctx, micro_batch=ctx.micro_batch._replace(real=True), share=1.0))]
        self._training = self._update is not None and (first.is_main or any(each[0].graph.training for each in members))
        stage = self._axes.stage
        actions = self._schedule.actions(len(self._running), self._training)[stage]
        for action in actions:
            with self._profiler.traced(action.kind, chunk=action.chunk, micro_batch=action.micro, peer=action.peer):
                (self._compute if action.peer is None else self._transfer)(action)
        for peer in {action.peer for action in actions if action.peer is not None and "send" in action.kind}:
            self._axes.link(stage, peer).flush()
        for group, (plan, ctx) in {ctx.micro_batch.group: (plan, ctx) for plan, ctx in self._running}.items():
            posts = (op for op in plan.graph.ops if op.impl is POST and self._schedule.owner(op.stage) == stage)
            if ops := [ctx.sized(op.attrs["_of"]) for op in posts]:
                self._whole.join(ops, group, is_alike=is_once)

    def reduce(self) -> None:
        """Of the ops of the update, run now those that join the ranks' gradients and buffers."""
        norms = next(index for index, op in enumerate(self._left) if op.kind == GRADIENT_NORMS.kind)
        self._run([op for index, op in enumerate(self._left) if index < norms or op.impl is AVERAGE_BUFFERS])

    def update(self) -> None:
        """The optimizer's ops, from the gradients that `forward_backward` left."""
        self._run(self._left)

    def _run(self, ops: Sequence[Op]) -> None:
        self._outputs.start()  # so that the loss is read back with the gradients' norms
        taken = set(ops)
        self._left = [op for op in self._left if op not in taken]
        for op in ops:
            with self._profiler.traced(op.kind, bucket=op.attrs.get("bucket")):
                routines.run_primitive(op, self._last_frame)

    def outputs(self) -> dict[str, np.ndarray]:
        """Those of the whole batch. Every rank must ask."""
        return self._outputs.combined()

    def _compute(self, action: Action) -> None:
        role, chunk, micro, _ = action
        plan, ctx = self._running[micro]
        routine = plan.routine(role, chunk)
        if role == "forward":
            self._frames[chunk, micro] = Frame(plan.graph, ctx)
        frame = self._frames[chunk, micro]
        frame.update(zip(routine.takes, self._mail.pop((role, chunk, micro), ())))
        routines.run(routine, frame)
        if routine.gives:
            self._mail[role, _next(role, chunk), micro] = [frame[value] for value in routine.gives]
        if ctx.micro_batch.real and self._reports and not ctx.is_lost:
            for name, value in routine.reports.items():
                self._outputs.add(name, plan.graph.outputs[name], ctx.micro_batch, frame[value])
        for value in routine.frees:
            del frame[value]
        if not self._training or role == ("weight" if self._schedule.splits else "backward"):
            del self._frames[chunk, micro]

    def _transfer(self, action: Action) -> None:
        (direction, role), stage = action.kind.split("_"), self._axes.stage
        plan, ctx = self._running[action.micro]
        routine = plan.routine(role, action.chunk)
        target = _next(role, action.chunk) if direction == "send" else action.chunk
        key, what = (
            (role, target, action.micro),
            f"the {role} transfer of micro-batch {action.micro} to chunk {target}",
        )
        assert action.peer is not None
        if direction == "send" and routine.gives:
            link, mail = self._axes.link(stage, action.peer), self._mail.pop(key)
            send = link.send_later if self._schedule.overlap else link.send
            if sizes := [n for value, tensor in zip(routine.gives, mail) if not value.is_static for n in tensor.shape]:
                send([tensors.from_numpy(np.array(sizes, "int64"))], f"the sizes in {what}")
            send(list(map(tensors.on_device, mail)), what)
        elif direction == "recv" and routine.takes:
            link = self._axes.link(action.peer, stage)
            shapes = _shapes(ctx.sized(routine.takes), lambda sizes: link.recv([sizes], f"the sizes in {what}"))
            link.recv(mail := [tensors.empty(shape, value.dtype) for shape, value in zip(shapes, routine.takes)], what)
            self._mail[key] = [tensors.on_host(t) if value.on_host else t for t, value in zip(mail, routine.takes)]


def _shapes(values: Sequence[Value], receive: Callable[[Tensor], None]) -> list[Sequence[int]]:
    """Those that depend on the data come ahead of their tensors."""
    found: list[int] = []
    if count := sum(len(value.shape) for value in values if not value.is_static):
        receive(sent := tensors.empty([count], "int64"))
        found = tensors.to_numpy(sent).tolist()
    sizes = iter(found)
    return [value.shape if value.is_static else list(islice(sizes, len(value.shape))) for value in values]


def _next(role: str, chunk: int) -> int:
    return chunk + 1 if role == "forward" else chunk - 1
