"""Keeping the ranks in step when guards and eager regions let each batch choose its plans."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from autostrategy.backend.capture.assumptions import Assumptions
from autostrategy.backend.capture.ladder import Miss, View
from autostrategy.backend.state import snapshots
from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.plan import Plan
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.ir import STORE
from autostrategy.graph.mesh import (
    DATA,
    DATA_CONTEXT,
    EXPERT,
    EXPERT_DATA,
    EXPERT_REPLICA,
    EXPERT_SHARD,
    REPLICA,
    SHARD,
    WORLD,
)
from autostrategy.graph.primitives.batch import RANK_SUM, joins_batch
from autostrategy.graph.primitives.python import CONDITIONAL, may_miss, regions_of
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.trial import Trial

_WHAT = "the comparison of the branches that the model took"
_ACROSS_DP = (DATA, DATA_CONTEXT, SHARD, REPLICA, EXPERT_DATA, EXPERT_SHARD, EXPERT_REPLICA)


class _Traits(NamedTuple):
    digest: str  # of what all micro-batches share, but for sizes
    summed: list[tuple[int, ...]]  # the shapes of the outputs that they add up
    has_branches: bool
    may_miss: bool
    meetings: Any  # where they need something of each other


_traits: "WeakKeyDictionary[Graph, _Traits]" = WeakKeyDictionary()


def _digest(facts: Any) -> str:
    return hashlib.sha1(repr(facts).encode()).hexdigest()


def _traits_of(plan: Plan) -> _Traits:
    if (graph := plan.graph) not in _traits:
        # Ranks have different experts, each under its own name.
        first = {name: graph.peers(name)[0] for name in graph.variables}
        collectives = (op for op in graph.ops if op.mesh_axis == EXPERT or (op.bucket and op.mesh_axis in _ACROSS_DP))
        summed = {name: out.value.shape for name, out in graph.outputs.items() if out.combine in ("sum", "mean")}
        shared = (
            sorted((first[n], CONDITIONAL in each.marks) for n, each in graph.variables.items() if each.trainable),
            sorted({first[op.into] for op in graph.ops if op.into}),
            [(op.kind, op.role, op.stage, str(op.bucket)) for op in collectives],
            sorted({graph.names[op.args[0]] for op in graph.ops if op.impl is STORE}),
            [(name, name in summed or output.combine) for name, output in graph.outputs.items()],
        )
        joins = [
            (op.kind, op.role, op.stage, op.once, op.attrs["_number"], op.result.shape, op.result.dtype)
            for op in graph.ops
            if (joins_batch(op) or op.impl is RANK_SUM) and op.attrs["axis"]
        ]
        fed = sorted(feed.number for feed in graph.feeds.values() if feed.whole and feed.kind == "batch")
        misses, meetings = may_miss(graph), (joins, fed, len(plan.rounds)) if joins or fed else ()
        branches = misses or bool(graph.assumes and graph.assumes.guards)
        _traits[graph] = _Traits(_digest(shared), list(summed.values()), branches, misses, meetings)
    return plan.sized(_traits[graph])


class Agreement:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(self, compiler: Compiler, axes: MeshGroups, plans: Sequence[Plan], is_placed: bool) -> None:
        """`is_placed` says whether this rank's state lies as the plans expect it."""
        self._compiler, self._axes, self._plans = compiler, axes, list(dict.fromkeys(plans))
        self._assumes: Assumptions = plans[0].graph.assumes
        traits = {plan: _traits_of(plan) for plan in self._plans}
        digests = {_digest((each.digest, each.summed)) for each in traits.values()}
        _, _, branches, misses, _ = zip(*traits.values())
        is_stale = (
            any(plan.graph.buckets is not compiler.layout.buckets for plan in self._plans) if compiler.layout else True
        )
        meetings = _digest([traits[plan].meetings for plan in plans])
        ranks = self._exchange([sorted(digests), any(branches), any(misses), is_placed, is_stale, meetings])
        self._meet = all(rank[5] == meetings for rank in ranks)
        self._differ = any(rank[1] for rank in ranks) and len({digest for rank in ranks for digest in rank[0]}) > 1
        self.may_miss = any(rank[2] for rank in ranks)
        self._is_uneven = len({rank[3] for rank in ranks}) > 1 or any(rank[4] for rank in ranks)

    def _exchange(self, value: Any) -> list[Any]:
        return self._axes.group(WORLD).exchange(value, _WHAT)

    def can_run(self) -> bool:
        """If not, the next plans will be closer to it."""
        if (self._differ or not self._meet) and not self._learn_from_others():
            self._reconcile()
        if self._differ or not self._meet or self._is_uneven:
            self._compiler.forget_layout()
            return False
        return True

    def _learn_from_others(self) -> bool:
        """Ranks that lack each other's samples may have traced the whole batch differently."""
        ladder = self._assumes and self._assumes.ladder
        if ladder and ladder.view is View.WHOLE and ladder.merge(self._exchange(ladder.shared())):
            return True
        if not self._meet and not self._differ:
            raise ModelError(
                "the loss needs tensors of the whole batch, but the ranks' batches differ in shape or take other "
                "branches; pad all ranks' batches alike, or set whole_batch_loss: false"
            )
        return False

    def _reconcile(self) -> None:
        own = [
            [
                {region.site: region.cause for region in regions_of(plan.graph)},
                {guard.key: (guard.value, guard.stack) for guard in plan.graph.assumes.guards},
            ]
            for plan in self._plans
        ]
        regions, guards = zip(*(each for rank in self._exchange(own) for each in rank))
        if not self._assumes.ladder.reconcile(regions, guards):
            raise ModelError(
                "parts of the batch make the model return different results or write different buffers, so they cannot "
                "be put together; return the same names and shapes for every batch, or leave the batch undivided"
            )

    def idle(self, trial: Trial) -> frozenset[str]:
        """The weights that have yet to get their first gradient on any rank."""
        graph = self._plans[0].graph
        marked = (name for name, each in graph.variables.items() if CONDITIONAL in each.marks)
        waiting = {peer for name in marked for peer in graph.peers(name)} - self._compiler.stepped
        ranks = self._exchange([sorted(waiting), sorted(waiting & trial.with_gradient)])
        return frozenset.intersection(*(frozenset(waited) - set(reached) for waited, reached in ranks))

    def held(self, trial: Trial, batch: int, may_widen: bool) -> bool:
        """Whether the batch has fitted its plans everywhere. If not, all that it did is undone."""
        trial.close()
        ranks = self._exchange([trial.misses, trial.error and str(trial.error)])
        misses = [Miss(*miss) for rank, _ in ranks for miss in rank]
        error = next((text for _, text in ranks if text), None)
        if not misses and not error:
            self._align_generators()
            return True
        trial.undo()
        if not misses:
            raise trial.error or ModelError(error)
        ladder, before = self._assumes.ladder, self._assumes.ladder.version
        ladder.learn(misses, batch, may_widen)
        if ladder.version != before and self._compiler.plans.is_split:
            self._compiler.forget_layout()  # a new region may not fit the cuts and the splits
        return False

    def _align_generators(self) -> None:
        """Ranks that read one dataset must go on with the same random numbers, whichever stage has drawn some."""
        graph, axes = self._plans[0].graph, self._axes
        stages = [graph.schedule.owner(ops[0].stage) for region, ops in regions_of(graph).items() if region.is_stateful]
        own = snapshots.generators() if self._assumes.draws and axes.stage == stages[0] else None
        drawn = [(rank, states) for rank, states in self._exchange([axes.data_rank, own]) if states]
        source = 0 if self._compiler.strategy.split_data else axes.data_rank
        if states := next((states for rank, states in drawn if rank == source), None):
            snapshots.set_generators(states)
