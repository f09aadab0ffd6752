"""Which of the experts' weights a rank holds, and gathering the others for an op that needs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.compiler.pass_manager import Context
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Shard, Value, Variable
from autostrategy.graph.experts.families import Family
from autostrategy.graph.mesh import EXPERT
from autostrategy.graph.primitives import collectives

_BY_EXPERT = Shard(0, (), EXPERT)


class Placement(NamedTuple):
    """What the first graph settles for all."""

    peers: dict[str, tuple[str, ...]]  # for each weight of a listed expert, those in its place on every ep rank
    stacks: frozenset[str]

    @classmethod
    def of(cls, families: Sequence[Family], graph: Graph, context: Context) -> "Placement":
        ranks, peers = context.mesh.ep, dict[str, tuple[str, ...]]()
        for family in families:
            if family.size % ranks:
                raise StrategyError(
                    f"{context.where('mesh.ep')}: {ranks} does not divide the {family.size} experts of {family.name}; "
                    "choose a divisor"
                )
            own = family.size // ranks
            peers |= {name: column[n % own :: own] for column in family.columns for n, name in enumerate(column)}
        for names in dict.fromkeys(peers.values()):
            _check_alike(names, graph, context)
        return cls(peers, frozenset(name for family in families for name in family.stacks))

    def has(self, family: Family, ranks: int) -> bool:
        own = family.size // ranks
        places = ((name, column[n % own :: own]) for column in family.columns for n, name in enumerate(column))
        is_even = not family.size % ranks
        return is_even and self.stacks.issuperset(family.stacks) and all(self.peers.get(n) == p for n, p in places)


def _check_alike(names: Sequence[str], graph: Graph, context: Context) -> None:
    hyperparams = context.optimizer.hyperparams if context.optimizer else {}
    kinds = [graph.variables[name].trainable and (hyperparams[name].kind, hyperparams[name].moments) for name in names]
    if other := next((name for name, kind in zip(names, kinds) if kind != kinds[0]), None):
        raise StrategyError(
            f"{context.where('mesh.ep')}: {names[0]} and {other} take the same place on their ranks, but are not "
            "trained alike; freeze the same weights in every expert, and give all one optimizer"
        )


class Weights:
    """`variables` are the rank's."""

    def __init__(self, rewriter: Rewriter, placement: Placement, context: Context) -> None:
        self._rewriter, self._placement, self._ranks = rewriter, placement, context.mesh.ep
        graph, self._rank = rewriter.graph, context.expert_rank
        self.variables: dict[str, Variable] = {}
        for name, variable in graph.variables.items():
            value = variable.value
            if name in placement.stacks:
                shape = (value.shape[0] // self._ranks, *value.shape[1:])
                variable = replace(
                    variable, value=value.like(shape=shape, sharding=value.sharding.with_shard(_BY_EXPERT))
                )
            elif peers := placement.peers.get(name):
                name = peers[self._rank]
                variable = replace(graph.variables.get(name) or replace(variable, value=value.like()), peers=peers)
            self.variables.setdefault(name, variable)
        self.spread = {
            v: name for v, name in graph.names.items() if name in placement.stacks or name in placement.peers
        }
        self._slices: dict[str, Sequence[Value]] = {}
        self._gathered: dict[Value, Sequence[Value]] = {}

    def begin_mixture(self) -> None:
        """Another call of the same experts may lie on another stage."""
        self._slices.clear()

    def slices(self, name: str) -> Sequence[Value]:
        """Of a stack, one for each of the rank's experts."""
        if name not in self._slices:
            self._slices[name] = self._unbound(self.variables[name].value)
        return self._slices[name]

    def _unbound(self, stack: Value) -> Sequence[Value]:
        return self._rewriter.splice(op_builder.call(paddle.unbind, (stack,), {}), [stack])

    def whole(self, value: Value) -> Value:
        """What an op outside the experts reads for `value`."""
        if (name := self.spread.get(value)) is None:
            return value
        peers = self._placement.peers.get(name, (name,))
        own = self.variables[peers[self._rank % len(peers)]].value
        if own not in self._gathered:
            self._gathered[own] = [self._joined(own, value.like())] if len(peers) == 1 else self._of_peers(own)
        return self._gathered[own][peers.index(name)]

    def _joined(self, part: Value, whole: Value) -> Value:
        return collectives.reshard(self._rewriter, collectives.GATHER_TO_SHARE, part, whole, EXPERT)

    def _of_peers(self, own: Value) -> Sequence[Value]:
        like = own.like(shape=(1, *own.shape), sharding=own.sharding.with_shard(_BY_EXPERT))
        (part,) = self._rewriter.splice(op_builder.call(paddle.reshape, (own, like.shape), {}), [own], like=[like])
        return self._unbound(self._joined(part, own.like(shape=(self._ranks, *own.shape))))
