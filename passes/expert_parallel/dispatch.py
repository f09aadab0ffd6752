"""Putting this rank's experts, between two all-to-alls, in the place of a mixture's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Primitive, Value
from autostrategy.graph.analysis import dce
from autostrategy.graph.annotation import EXPERT_OP
from autostrategy.graph.experts import Expert, Mixture
from autostrategy.graph.experts.rows import with_lead
from autostrategy.graph.ir import map_args
from autostrategy.graph.mesh import EXPERT
from autostrategy.graph.primitives.python import CONDITIONAL, token

from .exchange import ALL_TO_ALL, COUNT_CHOICES, COUNT_ROWS, NOTE_USED

MIXTURE = Primitive("mixture", lambda ctx, op: ())  # only within this pass


def collapsed(graph: Graph, mixtures: Sequence[Mixture]) -> Graph:
    """With one op for each mixture. What the model does with an expert's result waits until all have theirs."""
    order = {op: index for index, op in enumerate(graph.ops)}
    replaced: dict[Op, list[Op]] = {}
    for mixture in mixtures:
        experts = mixture.experts
        ops = [op for expert in experts for op in expert.ops]
        chosen = [mixture.indices] if mixture.indices else []
        fixed = (v for each in experts for op in (*each.restating, *each.ops) for v in op.inputs)
        shared = [v for v in dict.fromkeys(fixed) if v in graph.producers and graph.producers[v].effect]
        args = (*(value for each in experts for value in each.inputs), *chosen, *shared)
        outs, last = tuple(v for each in experts for v in each.outputs), max(ops, key=order.__getitem__)
        replaced |= {op: [] for op in ops}
        attrs = {"_mixture": mixture}
        replaced[last] = [last.replace(kind=MIXTURE.kind, impl=MIXTURE, args=args, outs=outs, attrs=attrs, seed=None)]
    ops = [new for op in graph.ops for new in replaced.get(op, [op])]
    kept = dce(graph.replace(ops=tuple(_in_order(ops, {*graph.feeds, *graph.names}))))
    return kept.replace(feeds=graph.feeds)


def _in_order(ops: Iterable[Op], defined: set[Value]) -> Iterator[Op]:
    waiting: list[Op] = []
    for op in ops:
        queue, waiting = ([*waiting, op], []) if op.impl is MIXTURE else ([op], waiting)
        while queue:
            each = queue.pop(0)
            if not defined.issuperset(each.inputs):
                waiting.append(each)
                continue
            defined.update(each.results)
            yield each
            if each.impl is MIXTURE:
                queue, waiting = [*waiting, *queue], []
    yield from waiting


class Dispatch:
    """`slices(name)` gives this rank's experts' parts of a stack. A rank is expected to have `rows` for each expert."""

    def __init__(
        self, rewriter: Rewriter, mixture: Mixture, own: range, slices: Callable[[str], Sequence[Value]], rows: int
    ) -> None:
        self._rewriter, self._slices, self._mixture = rewriter, slices, mixture
        experts, size = mixture.experts, mixture.family.size
        first, local = experts[0], [experts[index % len(experts)] for index in own]
        scopes = zip(*(op.scope for expert in experts for op in expert.ops))
        scope = tuple(calls[0] for calls in takewhile(lambda calls: len(set(calls)) == 1, scopes))
        self._at_mixture = lambda: rewriter.at(first.ops[0], scope=scope)
        self._lead = (1,) * (len(first.lead) - 1) + (-1,)
        at_home, arriving = rows, rows * size // len(own)
        self._at_mixture()
        routes = self._routes()
        bound: list[dict[Value, Value]] = [{} for _ in local]
        for place in range(len(first.inputs)):
            given = tuple(rewriter.current(expert.inputs[place]) for expert in experts)
            outs = tuple(with_lead(expert.inputs[place], expert.lead, self._lead) for expert in local)
            self._exchange(given, routes, outs, "experts", (arriving, at_home))
            for known, expert, value in zip(bound, local, outs):
                known[expert.inputs[place]] = value
        for slot, (known, expert) in enumerate(zip(bound, local)):
            self._run(expert, slot, known)
        self._at_mixture()
        for place in range(len(first.outputs)):
            given = tuple(known[expert.outputs[place]] for known, expert in zip(bound, local))
            self._exchange(given, routes, tuple(e.outputs[place] for e in experts), "tokens", (at_home, arriving))

    def _routes(self) -> Value:
        rewriter, (family, experts, indices) = self._rewriter, self._mixture
        attrs: dict[str, Any] = {"axis": EXPERT, "experts": family.size}
        if indices is not None:
            return rewriter.emit(COUNT_CHOICES, [rewriter.current(indices)], [token("int32")], **attrs).result
        given = tuple(rewriter.current(expert.inputs[0]) for expert in experts)
        routes = rewriter.emit(COUNT_ROWS, [given], [token("int32")], **attrs, _depth=len(self._lead)).result
        variables = rewriter.graph.variables
        columns = [column for column in family.columns if CONDITIONAL in variables[column[0]].marks]
        if columns and rewriter.graph.training:
            rewriter.emit(NOTE_USED, [routes], _weights=list(zip(*columns)))
        return routes

    def _exchange(self, given: Any, routes: Value, outs: Any, to: str, rows: tuple[int, int]) -> None:
        attrs = {"_spare": 1.0, "_rows": rows, "_expected": rows[0]}
        self._rewriter.emit(ALL_TO_ALL, [given, routes], [outs], axis=EXPERT, to=to, **attrs)

    def _run(self, expert: Expert, slot: int, known: dict[Value, Value]) -> None:
        rewriter = self._rewriter

        def read(value: Value) -> Value:
            if value not in known and value in expert.slices:
                known[value] = self._like(self._slices(expert.slices[value])[slot], value)
            return known.get(value) or rewriter.current(value)

        for op in (*expert.restating, *expert.ops):
            rewriter.at(place := op if op in expert.ops else expert.ops[0])
            outs = (
                map_args(op.outs, lambda v: with_lead(v, expert.lead, self._lead))
                if op is place
                else map_args(op.outs, Value.like)
            )
            new = op.reading(read).replace(outs=outs, scope=place.scope, marks={**place.marks, EXPERT_OP: ""})
            known.update(zip(op.results, rewriter.keep(new, seed=self._seed(op, slot)).results))

    def _like(self, own: Value, model: Value) -> Value:
        own = own if own.shape == model.shape else self._rewriter.call(paddle.reshape, own, model.shape)
        return own if own.dtype == model.dtype else self._rewriter.call(paddle.cast, own, model.dtype)

    def _seed(self, op: Op, slot: int) -> Value | None:
        """Experts that are copies of one must not draw alike."""
        if op.seed is None:
            return None
        feed = self._rewriter.graph.feeds[op.seed]
        feed = feed._replace(number=feed.number + (slot << 20), whole=False)
        return self._rewriter.feed(feed, op.seed.shape, op.seed.dtype)
