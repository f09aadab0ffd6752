"""One batch on this rank: a loop over the schedule's actions, then the update."""

from collections.abc import Callable, Sequence

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.compiler.plan import Plan
from autostrategy.graph.mesh import DATA
from autostrategy.runtime import routines
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.optim.update import Update
from autostrategy.runtime.outputs import Outputs
from autostrategy.runtime.routines import Frame
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.trial import Trial
from autostrategy.schedule import Action


class Interpreter:
    def __init__(
        self,
        state: State,
        update: Update | None,
        micro_batches: Sequence[Sequence[MicroBatch]],
        plans: Sequence[Plan],
        arrays: Callable[[MicroBatch], list[np.ndarray]],
        trial: Trial | None = None,
    ) -> None:
        """`micro_batches` are those of every dp rank; `plans` has one plan for each of this rank's."""
        self._axes, self._profiler, self._plans = state.axes, state.profiler, plans
        self._training = update is not None
        self._schedule = plans[0].graph.schedule
        self._samples: dict[tuple[int, int], int] = {}
        for micro_batch in (micro_batch for row in micro_batches for micro_batch in row if micro_batch.real):
            self._samples[micro_batch.group] = self._samples.get(micro_batch.group, 0) + micro_batch.size
        own, total = micro_batches[self._axes.data_rank], sum(self._samples.values())
        rank_share = sum(micro_batch.size for micro_batch in own if micro_batch.real) / total
        self._contexts = [
            ExecutionContext(
                state,
                update,
                micro_batch,
                micro,
                micro == len(own) - 1,
                self._share(micro_batch),
                rank_share,
                arrays(micro_batch),
                trial=trial,
            )
            for micro, micro_batch in enumerate(own)
        ]
        self._outputs = Outputs(plans[0], self._axes, {group: n / total for group, n in self._samples.items()})
        self._frames: dict[tuple[int, int], Frame] = {}
        self._mail: dict[tuple[str, int, int], list[Tensor]] = {}  # by the role and chunk that will take it

    def _share(self, micro_batch: MicroBatch) -> float:
        return micro_batch.size / self._samples[micro_batch.group] if micro_batch.real else 1.0

    def forward_backward(self) -> None:
        """The schedule's actions, which outside training are forward passes alone."""
        self._count_totals()
        stage = self._axes.stage
        actions = self._schedule.actions(len(self._contexts), self._training)[stage]
        for action in actions:
            with self._profiler.traced(action.kind, chunk=action.chunk, micro_batch=action.micro, peer=action.peer):
                (self._compute if action.peer is None else self._transfer)(action)
        for peer in {action.peer for action in actions if action.peer is not None and "send" in action.kind}:
            self._axes.link(stage, peer).flush()

    def update(self) -> None:
        """The optimizer's ops, from the gradients that `forward_backward` left."""
        frame = Frame(self._plans[0].graph, self._contexts[-1])
        for op in self._plans[0].update(self._axes.stage):
            with self._profiler.traced(op.kind, bucket=op.attrs.get("bucket")):
                routines.run_primitive(op, frame)

    def outputs(self) -> dict[str, np.ndarray]:
        """Those of the whole batch. Every rank must ask."""
        return self._outputs.combined()

    def _compute(self, action: Action) -> None:
        role, chunk, micro, _ = action
        plan, ctx = self._plans[micro], self._contexts[micro]
        routine = plan.routine(role, chunk)
        if role == "forward":
            self._frames[chunk, micro] = Frame(plan.graph, ctx)
        frame = self._frames[chunk, micro]
        frame.update(zip(routine.takes, self._mail.pop((role, chunk, micro), ())))
        routines.run(routine, frame)
        if routine.gives:
            self._mail[role, _next(role, chunk), micro] = [frame[value] for value in routine.gives]
        if ctx.micro_batch.real and not (ctx.trial and ctx.trial.is_lost):
            for name, value in routine.reports.items():
                self._outputs.add(name, plan.graph.outputs[name], ctx.micro_batch, tensors.to_numpy(frame[value]))
        for value in routine.frees:
            del frame[value]
        if not self._training or role == ("weight" if self._schedule.splits else "backward"):
            del self._frames[chunk, micro]

    def _transfer(self, action: Action) -> None:
        (direction, role), stage = action.kind.split("_"), self._axes.stage
        routine = self._plans[action.micro].routine(role, action.chunk)
        target = _next(role, action.chunk) if direction == "send" else action.chunk
        key, what = (
            (role, target, action.micro),
            f"the {role} transfer of micro-batch {action.micro} to chunk {target}",
        )
        assert action.peer is not None
        if direction == "send" and routine.gives:
            link = self._axes.link(stage, action.peer)
            (link.send_later if self._schedule.overlap else link.send)(self._mail.pop(key), what)
        elif direction == "recv" and routine.takes:
            self._mail[key] = [tensors.empty(value.shape, value.dtype) for value in routine.takes]
            self._axes.link(action.peer, stage).recv(self._mail[key], what)

    def _count_totals(self) -> None:
        """Sum what the loss divides by, such as the live labels, over the micro-batches that are averaged."""
        prelude = self._plans[0].graph.prelude
        if prelude is None:
            return
        shapes = [output.value for output in prelude.outputs.values()]
        rows = {group: row for row, group in enumerate(sorted(self._samples))}
        sums = np.zeros((len(rows), sum(value.numel for value in shapes)))
        for plan, ctx in zip(self._plans, self._contexts):
            if ctx.micro_batch.real and plan.prelude and plan.graph.prelude:
                frame = Frame(plan.graph.prelude, ctx)
                routines.run(plan.prelude, frame)
                counted = [tensors.to_numpy(frame[value]).ravel() for value in plan.prelude.reports.values()]
                sums[rows[ctx.micro_batch.group]] += np.concatenate(counted)
        shared = tensors.from_numpy(sums)
        self._axes.group(DATA).all_reduce(shared, "the totals that the loss divides by")
        sums = tensors.to_numpy(shared)
        for ctx in self._contexts:
            parts = np.split(sums[rows.get(ctx.micro_batch.group, 0)], np.cumsum([value.numel for value in shapes]))
            ctx.totals = [part.reshape(value.shape) for part, value in zip(parts, shapes)]


def _next(role: str, chunk: int) -> int:
    return chunk + 1 if role == "forward" else chunk - 1
