"""Finding the ops of each expert: all that lies between the first and the last use of its weights.

Nothing is assumed of the routing. It stays as the model has it, around the experts.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autostrategy.graph.analysis import downstream, from_batch
from autostrategy.graph.experts import families
from autostrategy.graph.experts.families import Family
from autostrategy.graph.experts.rows import Lead, keeps_rows_apart, with_lead
from autostrategy.graph.ir import Graph, Op, Value, map_args
from autostrategy.graph.name_patterns import within
from autostrategy.graph.primitives.experts import CHOSEN, FIRST_EXPERT, ROUTED
from autostrategy.graph.primitives.python import EAGER_REGION

ROUTERS = ("topk", "argmax", "argsort", "multinomial")


class Expert(NamedTuple):
    ops: tuple[Op, ...]  # on rows
    restating: tuple[Op, ...]  # what they read that the batch does not reach, such as the cast of a weight
    lead: Lead
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    slices: dict[Value, str]  # of stacked weights, each with its stack's name


class Mixture(NamedTuple):
    family: Family
    experts: list[Expert]  # one for all, where `indices` say which takes each row
    indices: Value | None = None


@dataclass
class Findings:
    families: list[Family] = field(default_factory=list)  # the weights of experts, even those in none of the mixtures
    mixtures: list[Mixture] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)  # by the name of what looked like experts


class _Obstacle(Exception):
    pass


class _Sequence(Exception):
    """The layers follow one another, as a transformer's blocks do."""


def find_experts(graph: Graph) -> Findings:
    """Like layers side by side count without a router only if the model has no others."""
    search, routed, others = _Search(graph), Findings(), Findings()
    search.annotated(routed)
    taken = {name for family in routed.families for name in family.stacks}
    # Inner lists first: the layers that hold mixtures are numbered too.
    for family in (*families.stacks(graph), *sorted(families.lists(graph), key=lambda each: -len(each.name))):
        if not taken.isdisjoint(names_in(family)):
            continue
        try:
            family, mixtures = search.mixtures(family)
        except _Sequence:
            continue
        except _Obstacle as obstacle:
            routed.obstacles[family.name], mixtures = str(obstacle), []
        is_routed = search.is_routed(family, mixtures)
        if mixtures or (family.stacks and is_routed):
            findings = routed if is_routed else others
            findings.families.append(family)
            findings.mixtures += mixtures
            taken.update(names_in(family))
    others.obstacles = routed.obstacles
    return routed if routed.families else others


def names_in(family: Family) -> list[str]:
    return [*family.stacks, *(name for column in family.columns for name in column)]


def _place(op: Op) -> str:
    return f"{op.kind} in {op.source or op.layer or 'the model'}"


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._varying = graph, from_batch(graph)
        self._order = {op: index for index, op in enumerate(graph.ops)}
        self._returned = {output.value for output in graph.outputs.values()}
        self._read = self._returned | graph.users.keys()
        self._routers = {op.layer for op in graph.ops if op.kind in ROUTERS or op.impl is EAGER_REGION}

    def is_routed(self, family: Family, mixtures: Sequence[Mixture]) -> bool:
        if any(-1 in mixture.experts[0].lead for mixture in mixtures):
            return True
        return any(not family.owner or within(layer, [family.owner]) for layer in self._routers)

    def annotated(self, findings: Findings) -> None:
        graph, firsts = self._graph, defaultdict[str, set[Op]](set)
        for op in (op for op in graph.ops if FIRST_EXPERT in op.marks):
            firsts[op.marks[ROUTED]].add(op)
        stack_of = {
            value: name
            for name, variable in (graph.variables.items() if firsts else ())
            if variable.is_weight and variable.value.shape
            for _, value in families.slices(graph, variable.value)
        }
        for chosen in (op for op in graph.ops if op.impl is CHOSEN):
            ops, place = firsts[chosen.marks[ROUTED]], chosen.source or chosen.layer or "the model"
            slices = {
                op.result: stack_of.get(op.result, "")
                for op in sorted(ops, key=self._order.__getitem__)
                if op.kind == "slice"
            }
            family = Family(place, "", chosen.attrs["experts"], stacks=tuple(dict.fromkeys(slices.values())))
            try:
                if not slices or "" in family.stacks:
                    raise _Obstacle("a stack is computed, or masked by compression, and is no parameter of the model")
                experts = self._experts(slices, slices, is_strict=True)
                if any(expert.lead != chosen.args[1].shape[:-1] for expert in experts):
                    raise _Obstacle("the function changes the shape of its rows")
            except _Obstacle as obstacle:
                findings.obstacles[place] = str(obstacle)
                continue
            findings.families.append(family)
            findings.mixtures += (Mixture(family, [expert], chosen.args[1]) for expert in experts)

    def mixtures(self, family: Family) -> tuple[Family, list[Mixture]]:
        """The family, with just the weights that have turned out to be the experts' own, and each call of it."""
        graph, slices = self._graph, [dict[Value, str]() for _ in range(family.size)]
        for name in family.stacks:
            found = list(families.slices(graph, graph.variables[name].value))
            for index, value in found if len(dict(found)) == family.size else ():
                slices[index][value] = name
        if family.stacks and not slices[0]:
            return self._matrices(family), []
        seeds = [
            [*own, *(graph.variables[column[n]].value for column in family.columns)] for n, own in enumerate(slices)
        ]
        parts = [self._experts(each, own) for each, own in zip(seeds, slices)]
        if len(set(map(len, parts))) > 1:
            raise _Obstacle("some of them are called more often than others")
        calls = [list(experts) for experts in zip(*parts)]
        if any(map(self._follow_each_other, calls)):
            raise _Sequence
        columns = dict.fromkeys((*family.columns, *(column for experts in calls for column in self._columns(experts))))
        family = family._replace(columns=tuple(columns), stacks=tuple(dict.fromkeys(slices[0].values())))
        if len(set(names := names_in(family))) < len(names):
            raise _Obstacle("they use their weights in different ways")
        return family, [Mixture(family, experts) for experts in calls]

    def _matrices(self, family: Family) -> Family:
        """A router's weight may have a row for each expert too, so others count only in a layer without a router."""
        variables, layer = self._graph.variables, family.stacks[0].rpartition(".")[0]
        is_apart = not any(op.layer == layer and op.kind in ROUTERS for op in self._graph.ops)
        return family._replace(stacks=tuple(n for n in family.stacks if is_apart or len(variables[n].value.shape) > 2))

    def _experts(self, weights: Collection[Value], slices: dict[Value, str], is_strict: bool = False) -> list[Expert]:
        """One for each place where these weights are used. Unless it `is_strict`, other ops may read them too."""
        users, readers = self._graph.users, self._readers(weights)
        last = max(map(self._order.__getitem__, readers), default=0)
        waiting, seen = sorted(map(self._order.__getitem__, readers)), set(readers)
        leads: dict[Value, Lead] = {}
        members: list[Op] = []
        while waiting:
            op = self._graph.ops[heapq.heappop(waiting)]
            rows = [value for value in op.inputs if value in self._varying]
            lead = next((leads[value] for value in rows if value in leads), rows[0].shape[:-1])
            if all(leads.get(v, lead) == lead for v in rows) and keeps_rows_apart(op, lead, self._varying, self._read):
                members.append(op)
                leads.update(dict.fromkeys(op.results, lead))
                for user in {u for value in op.results for u in users.get(value, ()) if self._order[u] < last} - seen:
                    seen.add(user)
                    heapq.heappush(waiting, self._order[user])
        if (stray := readers.difference(members)) and (is_strict or not members):
            if (op := min(stray, key=self._order.__getitem__)).impl is EAGER_REGION:
                raise _Obstacle(f"the eager region at {op.source} does not call each on one tensor of rows alone")
            raise _Obstacle(f"{_place(op)} does not treat each token by itself")
        return [self._expert(ops, leads[ops[0].result], slices) for ops in _connected(members, readers)]

    def _readers(self, weights: Collection[Value]) -> set[Op]:
        """The ops in which these weights, or what is computed from them alone, meet the batch."""
        waiting, seen, readers = list(weights), set[Op](), set[Op]()
        while waiting:
            for op in set(self._graph.users.get(waiting.pop(), ())) - seen:
                seen.add(op)
                if self._varying.isdisjoint(op.inputs):
                    waiting += op.results
                else:
                    readers.add(op)
        return readers

    def _expert(self, ops: list[Op], lead: Lead, slices: dict[Value, str]) -> Expert:
        graph, own, made = self._graph, set(ops), {value for op in ops for value in op.results}
        given = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        waiting, restating = [value for value in given if value not in self._varying], set[Op]()
        while waiting:
            maker = None if (value := waiting.pop()) in slices else graph.producers.get(value)
            if maker and not maker.effect and maker not in restating:
                restating.add(maker)
                waiting += maker.inputs
        results = (value for op in ops for value in op.results)
        outputs = (v for v in results if v in self._returned or not own.issuperset(graph.users.get(v, ())))
        inputs = (value for value in given if value in self._varying)
        before = sorted(restating, key=self._order.__getitem__)
        return Expert(tuple(ops), tuple(before), lead, tuple(inputs), tuple(outputs), slices)

    def _follow_each_other(self, experts: Sequence[Expert]) -> bool:
        places = [self._order[op] for expert in experts for op in (expert.ops[0], expert.ops[-1])]
        later = downstream(self._graph.ops[min(places) : max(places)], (v for each in experts for v in each.outputs))
        return any(not later.isdisjoint(expert.inputs) for expert in experts)

    def _columns(self, experts: Sequence[Expert]) -> Iterator[tuple[str, ...]]:
        """The weights that differ from one expert to the next, place by place."""
        outlines, names = zip(*map(self._outline, experts))
        for expert, outline in zip(experts, outlines):
            if outline != outlines[0]:
                op = next(
                    (op for op, a, b in zip((*expert.restating, *expert.ops), outline, outlines[0]) if a != b),
                    expert.ops[-1],
                )
                raise _Obstacle(f"they differ from each other, as at {_place(op)}, or only some of them are trained")
        return (column for column in zip(*names) if len(set(column)) > 1)

    def _outline(self, expert: Expert) -> tuple[list[Hashable], list[str]]:
        """What is equal for experts that compute alike, and the weights that this one reads."""
        graph, lead = self._graph, expert.lead
        numbers: dict[Value, int] = {}
        weights: list[str] = []

        def described(value: Value) -> Hashable:
            if variable := graph.variables.get(graph.names.get(value, "")):
                weights.extend([graph.names[value]] * variable.is_weight)
                return value.shape, value.dtype, variable.is_weight, variable.trainable
            if value in graph.feeds and value not in self._varying:
                return graph.feeds[value].kind
            shape = with_lead(value, lead, (-1,) * len(lead)).shape if value in self._varying else value.shape
            return numbers.setdefault(value, len(numbers)), expert.slices.get(value), shape, value.dtype

        ops = [
            (op.kind, op.impl, map_args((*op.args, op.seed, *op.outs), described))
            for op in (*expert.restating, *expert.ops)
        ]
        return [*ops, map_args(expert.outputs, described)], weights


def _connected(members: Sequence[Op], readers: set[Op]) -> list[list[Op]]:
    """The members that lead to one of the readers, in groups that hand each other nothing."""
    groups: dict[Op, list[Op]] = {}
    wanted: dict[Value, list[Op]] = defaultdict(list)
    for op in reversed(members):
        later = {id(groups[user]): groups[user] for value in op.results for user in wanted[value]}
        if later or op in readers:
            group = [op, *(each for others in later.values() for each in others)]
            groups.update(dict.fromkeys(group, group))
            for value in op.inputs:
                wanted[value].append(op)
    found: dict[int, list[Op]] = defaultdict(list)
    for op in (op for op in members if op in groups):
        found[id(groups[op])].append(op)
    return list(found.values())
