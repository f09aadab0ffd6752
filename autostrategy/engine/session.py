"""One model under one strategy: compiling, placing the state, and running batches."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from autostrategy.annotations.mesh import is_in_use
from autostrategy.annotations.seed import manual_seed
from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.calling import WRITE
from autostrategy.backend.capture.model import Model
from autostrategy.backend.lower import executor
from autostrategy.backend.state.optimizer_list import read_optimizer
from autostrategy.comm import Group, World, launched, world
from autostrategy.compiler.batch.divider import RedivideError
from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.micro_batches import MicroBatch, even
from autostrategy.compiler.pass_manager import Pass
from autostrategy.compiler.plan import Plan
from autostrategy.compiler.settings import mesh_for
from autostrategy.engine import rank_checks
from autostrategy.engine.agreement import Agreement
from autostrategy.engine.annotated import AnnotatedMesh, MeshChange, with_sharding
from autostrategy.engine.batch import Batch
from autostrategy.engine.whole_feeds import feeds_of_group, gathered, leaves_fed
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.runtime.interpreter import Arrays, Interpreter
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.optim import opaque
from autostrategy.runtime.optim.update import Update
from autostrategy.runtime.profiler.events import Profiler
from autostrategy.runtime.profiler.trace import Trace
from autostrategy.runtime.state.restructured import RestructuredSource, rescan
from autostrategy.runtime.state.sources import ModelSource, Source
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.state.writes import refuse_lost
from autostrategy.runtime.stateful_pass import StatefulPass, hooks
from autostrategy.runtime.trial import Trial
from autostrategy.strategy import Strategy
from autostrategy.utils.terminal import printable

_HALF_UPDATED = "the weights are half updated, so they can be neither used nor saved; load a checkpoint to go on"

_MOST_ATTEMPTS = 100  # at one batch
_NOT_IN_OPTIMIZER = (
    "the optimizer's state_dict() lacks the moments, which the engine keeps; to go on from them later, use the "
    "engine's save() and load()"
)
_log = logging.getLogger("autostrategy")
_log.addHandler(logging.lastResort or logging.StreamHandler())
_log.propagate = False  # Paddle gives the root logger a handler with a noisy format


_used_optimizers: WeakSet[Any] = WeakSet()


def _first_rows(batch: Batch, samples: int) -> list[np.ndarray]:
    return batch.rows(0, MicroBatch(0, samples, False, (0, 0)))


class OpenBatch(NamedTuple):
    """A batch between its backward pass and its update."""

    interpreter: Interpreter
    state: State
    update: Update | None
    scope: ExitStack  # the batch's span in the trace, and the deferral of swap files' failures


class Session:
    def __init__(
        self, model: Model, optimizer: Any, strategy: Any, passes: Sequence[Pass] = (), job: World | None = None
    ) -> None:
        """Without a `job` it runs on the ranks of the launch."""
        self.model, self.passes, self._job = model, tuple(passes), job
        self.traces: dict[Hashable, Graph] | None = None  # for sessions of a model that cannot change meanwhile
        self.is_quiet = False
        self._told: set[str] = set()
        given = with_sharding(Strategy(strategy), optimizer, self.note)
        # Until the first trace has shown the annotations in forward, or the planner has chosen.
        self.annotated: AnnotatedMesh | None = AnnotatedMesh(given, model)
        self.strategy = self.annotated.completed(given)
        self._held_notes: list[str] = []
        self.optimizer = None if optimizer is None else read_optimizer(optimizer, model.weights, model.adopt)
        self.grad_norm: float | None = None
        self.wants_grad_norm = False  # also where nothing clips by it
        self.samples = 0  # in the last batch, over all ranks
        self.skipped = False  # whether the last update overflowed
        self._plan: Plan | None = None
        self.profiler = Profiler(self.strategy.profiler.enable, self.strategy.profiler.trace_path is not None)
        self._source: Source | None = None
        self._has_trained = False
        self._batches = 0
        self._open: OpenBatch | None = None
        self.waiting: OpenBatch | None = None  # the last one of `backward`, until its gradients are used or cleared
        self.is_lent = False  # within whole_weights()
        self.averaged: ExitStack | None = None  # within ema_weights(), what brings the training state back

    def note(self, text: str) -> None:
        if text not in self._told and not self.is_quiet and launched()[0] == 0:
            _log.warning("autostrategy: %s", printable(text))
        self._told.add(text)

    @cached_property
    def compiler(self) -> Compiler:
        job, subject = self.axes.world, (self.model, self.optimizer, self.strategy)
        return Compiler(*subject, job.size, modes.device(), self._note_for_mesh, self.passes, self.traces, job.rank)

    def _note_for_mesh(self, text: str) -> None:
        """What the compiler says may not hold on the mesh that the first trace asks for."""
        if self.annotated and self.axes.world.size > 1:
            self._held_notes.append(text)
        else:
            self.note(text)

    @property
    def plan(self) -> Plan | None:
        """The last one that ran, with numbers for its sizes."""
        return self._plan and self._plan.concrete

    @property
    def job(self) -> World:
        return self._job or world()

    def join(self) -> Group:
        """The group of all ranks, which are checked to have come for the same job."""
        self.job.timeout = self.strategy.timeout
        everyone = self.job.group(tuple(range(self.job.size)))
        rank_checks.same_setup(everyone, self.strategy, self.model, self.optimizer)
        return everyone

    @property
    def is_settled(self) -> bool:
        """Whether the strategy leaves nothing to the planner or to tuning."""
        return self.strategy.auto_mode != "full" and not self.strategy.tuning.enable

    @property
    def is_mesh_final(self) -> bool:
        """Whether the first batch will leave the mesh as it is, as far as can be told before it is traced."""
        return self.is_settled and not (self.annotated and is_in_use())

    def use_strategy(self, strategy: Strategy) -> None:
        """Go on under the strategy that the planner, tuning or the annotations have chosen."""
        self.strategy, self.annotated, self._held_notes = strategy, None, []
        for name in ("axes", "compiler"):
            vars(self).pop(name, None)

    @cached_property
    def axes(self) -> MeshGroups:
        """Joins the job. The axes of the mesh itself; those of the state also know the shard groups."""
        size = self.join().size
        if self.annotated:
            self.annotated.check_ranks(size)
        return MeshGroups(self.job, mesh_for(self.strategy, size))

    @cached_property
    def _trace(self) -> Trace | None:
        config = self.strategy.profiler
        if not config.enable or config.trace_path is None:
            return None
        return Trace(config.trace_path, self.strategy.where("profiler.trace_path"), self.axes.group("world"))

    @property
    def placed(self) -> State | None:
        """The state, once a batch or a load has placed it."""
        return self._source if isinstance(self._source, State) else None

    @property
    def updates(self) -> int:
        with modes.eager():
            return self.source.counters.updates

    @property
    def source(self) -> Source:
        """The training state, wherever it is now. After an update that broke off, only `restore` brings it back."""
        if self.placed and self.placed.half_updated:
            raise RuntimeError(f"the last update broke off: {_HALF_UPDATED}")
        if self._source is None:
            seed = next(s for s in (self.strategy.seed, manual_seed(), executor.initial_seed()) if s is not None)
            self._source = ModelSource(self.model, self.optimizer, self.axes.world, seed)
        return self._source

    def restore(self, source: Source) -> None:
        """Go on from other state."""
        self._drop_open_batch()
        self.waiting = None
        if self.placed and self.placed.half_updated:
            self.placed.offload_store.close()  # the disk may have no room for both
        if self.optimizer:
            self.optimizer.was_loaded()  # what it was given is superseded
        self.compiler.follow_optimizer()
        self._source = source
        if self.compiler.layout is not None:
            self.state()

    def swap_source(self, source: Source) -> None:
        """Read other weights for a while. The caller keeps the training state, and swaps it back."""
        self._source = source

    def refuse_within_blocks(self, action: str) -> None:
        if self.is_lent or self.averaged:
            block = "whole_weights" if self.is_lent else "ema_weights"
            raise ModelError(f"the engine cannot {action} within `with engine.{block}():`; do it after the block")

    def state(self) -> State:
        """The state, placed as the compiled plans expect it."""
        layout, source = self.compiler.layout, self.source
        assert layout is not None
        if not isinstance(source, State) or source.layout is not layout:
            self.catch_up()
            axes = MeshGroups(self.axes.world, layout.storage.axes_in(self.axes.mesh))
            rank_checks.same_graph(axes.group("world"), layout)
            self._source = source = State(layout, self.model, axes, source, self.profiler)
            if self.optimizer and not self.averaged:
                opaque.hand_over(source, self.optimizer)
        return source

    def _shares(self, batch: Batch) -> list[int]:
        if self.strategy.split_data:
            return even(batch.samples, self.axes.mesh.dp)
        return self.axes.group("dp").exchange(batch.samples, "the sizes of the ranks' shares")

    def trace_with(self, batch: Batch) -> None:
        """Let traces follow this batch's values. One that only gives shapes leaves them to the batch before."""
        if self._source is None or self.axes.world.size == 1:  # one rank alone may ask for a dry run
            self._follow_structure()
        if any(any(array.strides) for array in batch.arrays):
            self.model.examples = partial(_first_rows, batch)

    def prepare(self, mode: str, batch: Batch, outputs: bool = False) -> tuple[list[list[MicroBatch]], list[Plan]]:
        """Every dp rank's micro-batches, and a plan for each of this rank's."""
        if self._source is None:
            self._follow_structure()
        if self.annotated is None:
            return self._prepared(mode, batch, outputs)
        self.compiler.on_trace = partial(self._check_mesh, batch.is_whole)
        try:
            return self._prepared(mode, batch, outputs)
        except MeshChange as change:
            self.use_strategy(change.strategy)
        finally:
            self._tell_held_notes()
        if self._source is not None:
            self.compiler.follow_stepped(self._source.counters.stepped)
        return self._prepared(mode, batch, outputs)

    def _check_mesh(self, is_batch_whole: bool, graph: Graph) -> None:
        """Once the ranks have read their own parts of the data the mesh stays, and the passes refuse what misfits."""
        if self.annotated and is_batch_whole and self.strategy.split_data and not self.strategy.dataset.enable:
            self.annotated.check_trace(self.strategy, self.axes.world.size, graph)
        self.annotated = None
        self._tell_held_notes()

    def _tell_held_notes(self) -> None:
        while self._held_notes:
            self.note(self._held_notes.pop(0))

    def _prepared(self, mode: str, batch: Batch, outputs: bool) -> tuple[list[list[MicroBatch]], list[Plan]]:
        shares = self._shares(batch)
        self.samples = sum(shares)
        self.model.examples = partial(_first_rows, batch)
        if self.compiler.batch_split.divides(shares):
            batch.check_rows()
        with suppress(RedivideError):
            return self._compiled(mode, batch, shares, outputs)
        return self._compiled(mode, batch, shares, outputs)

    def _compiled(
        self, mode: str, batch: Batch, shares: Sequence[int], outputs: bool
    ) -> tuple[list[list[MicroBatch]], list[Plan]]:
        request, micro_batches = self.compiler.request(mode, batch.specs, shares, outputs)
        own, rows = micro_batches[self.axes.data_rank], self._rows(batch, micro_batches)
        if request.split is None:
            self._plan = self.compiler.plan(request, arrays=rows(own[0]))
            return micro_batches, [self._plan]
        if self.compiler.layout is None and request.of(own[0]) != request:
            self.compiler.plan(request)  # every rank compiles the largest micro-batch first, to place the weights alike
        plans = [self.compiler.plan(request.of(each), arrays=rows(each)) for each in own]
        self._plan = plans[0]
        return micro_batches, plans

    def _arrays(self, batch: Batch, micro_batches: list[list[MicroBatch]], plans: Sequence[Plan]) -> Arrays:
        """Every rank must call it, as one may lack samples that its plans read."""
        whole = batch
        if self.axes.mesh.dp > 1 and not (self.strategy.split_data and batch.is_whole):
            feeds = (feed for plan in plans for feed in plan.graph.feeds.values())
            leaves = leaves_fed(batch, {feed.number for feed in feeds if feed.kind == "batch" and feed.whole})
            if is_undivided := micro_batches[0][0].size == self.samples and not batch.is_whole:
                leaves = list(range(len(batch.arrays)))
            whole = gathered(batch, leaves, self.axes.group("dp"), self.samples)
            batch = whole if is_undivided else batch
        return Arrays(self._rows(batch, micro_batches), cache(partial(feeds_of_group, whole, micro_batches)))

    def _rows(self, batch: Batch, micro_batches: list[list[MicroBatch]]) -> Callable[[MicroBatch], list[np.ndarray]]:
        if len(micro_batches) * len(micro_batches[0]) == 1:
            return lambda _: batch.feeds
        before = micro_batches[: self.axes.data_rank] if self.strategy.split_data else []
        return partial(batch.rows, sum(micro_batch.size for row in before for micro_batch in row if micro_batch.real))

    def run(self, mode: str, batch: Batch, outputs: bool = False) -> dict[str, np.ndarray]:
        """One batch, with an update in "train" mode. Returns the graph's outputs for the whole batch."""
        self.forward_backward(batch, mode, outputs)
        return self.update()

    def forward_backward(self, batch: Batch, mode: str = "train", outputs: bool = False) -> None:
        """Compute a batch's gradients, in place of any that no update has used. Other modes only run forward."""
        if mode == "train":
            self.refuse_within_blocks("train")
            if self.waiting:
                raise ModelError("the gradients of backward() are still waiting; call update() or clear_grad() first")
        self._drop_open_batch()
        with modes.eager():
            if mode == "train" and not self._has_trained:
                self._has_trained = True
                self._note_what_is_left_behind()
            rank_checks.same_batch(self.axes, batch, is_global=self.strategy.split_data and batch.is_whole)
            self.catch_up()
            self.check_model_has_values()
            self._batches += 1
            if not any(self._attempt(batch, mode, outputs) for _ in range(_MOST_ATTEMPTS)):
                raise ModelError(
                    "the model takes a branch on a tensor that differs between parts of the batch, or from run to run; "
                    "set eager_regions to true, or use paddle.where"
                )

    def _attempt(self, batch: Batch, mode: str, outputs: bool) -> bool:
        """Run the batch under the plans that seem to fit it. If they do not, nothing has changed."""
        self.compiler.follow_stepped(self.source.counters.stepped)
        micro_batches, plans = self.prepare(mode, batch, outputs)
        is_placed = self.placed is not None and self.placed.layout is self.compiler.layout
        agreement = Agreement(self.compiler, self.axes, plans, is_placed)
        if not agreement.can_run():
            return False
        _, state = self._trace, self.state()  # a bad trace_path is refused before any work
        state.reload(None if mode == "train" else "param")
        state.round_masters()
        self._take_loaded_moments(state)
        for hook in hooks(self.compiler, StatefulPass.before_batch):
            hook(state, self.compiler.context)
        update = Update(state, self.optimizer, self.note) if mode == "train" and self.optimizer else None
        trial = Trial(state, plans) if agreement.may_miss else None
        with ExitStack() as scope:
            scope.enter_context(state.offload_store.deferring())
            scope.enter_context(self.profiler.traced(mode, updates=state.counters.updates))
            arrays, by_samples = self._arrays(batch, micro_batches, plans), self.strategy.whole_batch_loss
            interpreter = Interpreter(state, update, micro_batches, plans, arrays, trial, by_samples)
            interpreter.forward_backward()
            if trial and not agreement.held(trial, self._batches, self.strategy.eager_regions):
                for bucket_state in state.buckets.values():
                    bucket_state.wait()
                return False
            if trial and update:
                update.idle = agreement.idle(trial)
            if assumes := plans[0].graph.assumes:
                assumes.apply_writes()
            self._write_weights(plans[0], interpreter, state)
            self._open = OpenBatch(interpreter, state, update, scope.pop_all())
        return True

    def _write_weights(self, plan: Plan, interpreter: Interpreter, state: State) -> None:
        """What forward writes to a trainable weight, such as a bound on its norm, takes the way of any other write."""
        if names := [name for name in plan.graph.outputs if name.startswith(WRITE)]:
            arrays = interpreter.outputs()
            for name in names:
                weight = self.model.weights[name.removeprefix(WRITE)]
                weight.param.set_value(tensors.cast(tensors.from_numpy(arrays[name]), weight.dtype))
            state.catch_up()
            state.writes.compare()

    def take_batch(self) -> OpenBatch:
        """That of `forward_backward`, which the caller then ends."""
        if self._open is None:
            raise RuntimeError("there are no gradients to apply; each update needs a forward_backward before it")
        batch, self._open = self._open, None
        return batch

    def update(self) -> dict[str, np.ndarray]:
        """End the batch of `forward_backward`: apply its gradients, if it has any, and return its outputs."""
        return self.finish(self.take_batch())

    def finish(self, batch: OpenBatch) -> dict[str, np.ndarray]:
        interpreter, state, update, scope = batch
        with modes.eager():
            with scope:
                interpreter.update()
                results = interpreter.outputs()
            state.check_swaps(_HALF_UPDATED if update else "the batch has no result")
            if update is not None:
                update.finish()
                for hook in hooks(self.compiler, StatefulPass.after_update):
                    hook(state, self.compiler.context, update.skipped)
                state.writes.settle()
                self.grad_norm, self.skipped = update.grad_norm, update.skipped
                if self.grad_norm is None and self.wants_grad_norm:
                    self.grad_norm = update.total_norm
            if self._trace is not None:
                self._extend(self._trace)
            return results

    def _drop_open_batch(self) -> None:
        if self._open is not None:
            self._open.scope.close()
            self._open = None

    def catch_up(self) -> None:
        """Take over what the user has written since the last batch. Every rank must call it."""
        if self.is_lent:
            self.refuse_within_blocks("be used")
        self._follow_structure()
        if self.placed and not self.placed.half_updated:
            with modes.eager():
                self.placed.catch_up()
                self.placed.writes.compare()
                self._take_loaded_moments(self.placed)

    def check_model_has_values(self) -> None:
        """Every rank must call it, as another engine's pipeline has released other weights on each."""
        if type(self.source) is ModelSource:
            lost = [name for name, weight in self.model.weights.items() if weight.is_lost][:1]
            ranks = self.axes.group("world").exchange(lost, "the check of the model's weights")
            refuse_lost(name for names in ranks for name in names)

    def _follow_structure(self) -> None:
        if self.model.follow_assignments():
            return
        self._drop_open_batch()
        with modes.eager():
            if self._source is None:
                rescan(self.model, self.optimizer)
            else:
                if self.placed:
                    self.placed.catch_up()
                if self.placed and self.optimizer:
                    opaque.hand_over(self.placed, self.optimizer, to_all=True)
                self._source = RestructuredSource(self.source, self.model, self.optimizer, self.axes.world)
        vars(self).pop("compiler", None)

    def _take_loaded_moments(self, state: State) -> None:
        if self.optimizer and self.optimizer.was_loaded():
            self.optimizer.refresh()
            state.take_moments(ModelSource(self.model, self.optimizer, self.axes.world, state.counters.seed))

    def _note_what_is_left_behind(self) -> None:
        if self.optimizer is None:
            return
        hyperparams = self.optimizer.hyperparams
        is_fresh = self.source.counters.updates == 0 and any(hyper.moments for hyper in hyperparams.values())
        users = [member.user for member in self.optimizer.members]
        if is_fresh and not _used_optimizers.isdisjoint(users):
            self.note(
                f"this {self.optimizer.name} has its moments in an earlier engine, and starts here without them; "
                "to carry them over, save() from that engine and load() into this one"
            )
        _used_optimizers.update(users)
        if any(hyper.moments for hyper in hyperparams.values()):
            # Not a method, or the optimizer would keep this session alive.
            self.optimizer.watch_exports(cache(partial(_log.warning, "autostrategy: %s", _NOT_IN_OPTIMIZER)))

    def _extend(self, trace: Trace) -> None:
        try:
            trace.extend(self.profiler.take_spans())
        except OSError as error:
            self.note(f"profiler.trace_path: the trace is incomplete, and training goes on: {error}")

    def whole(self, name: str) -> np.ndarray:
        with modes.eager():
            array = tensors.to_numpy(self.source.whole(name))
            for hook in hooks(self.compiler, StatefulPass.shown):
                array = hook(name, array, self.source)
            return array

    def state_dict(self) -> dict[str, np.ndarray]:
        self.catch_up()
        self.check_model_has_values()
        names = set(self.compiler.model.keys.values())  # its passes may drop weights
        arrays = {name: self.whole(name) for name in list(self.model.weights) if name in names}
        return {key: arrays[name] for key, name in self.model.keys.items()}
