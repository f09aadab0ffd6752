"""Following one split dimension through a graph, to find all the ops and weights that share it."""

from collections import deque
from collections.abc import Mapping

from autostrategy.graph import Graph, Op, Shard, Value
from autostrategy.graph.analysis import downstream, from_batch
from autostrategy.graph.annotation import ANNOTATION
from autostrategy.graph.ops import Factor, FactorKind, operands, ports

from .layouts import PARTIAL, Layout, OpSharding, cut_at, cuts, solve
from .rules import divisible_factors, shardings_through


class Blocked(Exception):
    """The dimension cannot be split. `uneven` is the op at which it does not divide, if that is why."""

    def __init__(self, uneven: Op | None = None) -> None:
        self.uneven = uneven


class Choices:
    """A graph, and the ways and the weights' splits that have been chosen for it so far."""

    def __init__(self, graph: Graph, parts: int, asked: Mapping[Value | Op, int | None]) -> None:
        """`asked` has the axis, or None for whole, of annotation ops and of the weights that are not free."""
        self.graph, self.parts, self.asked = graph, parts, asked
        self.shardings: dict[Op, OpSharding] = {}
        self.weights: dict[Value, Shard] = {}
        self.batched = from_batch(graph)
        self.weighted = downstream(graph.ops, (v.value for v in graph.variables.values() if v.is_weight))
        self.order = {op: index for index, op in enumerate(graph.ops)}
        # The ops that multiply activations by a matrix of weights, each with the factor that it sums over.
        self.linear = {op: factor for op in graph.ops if (factor := self._contraction(op))}
        self.features = downstream(graph.ops, (op.result for op in self.linear))
        self.returned = {output.value for output in graph.outputs.values()}

    def _contraction(self, op: Op) -> Factor | None:
        matrices = [v for v in op.inputs if v in self.weighted and v not in self.batched and len(v.shape) > 1]
        if not matrices or self.batched.isdisjoint(op.inputs):
            return None
        for factor in divisible_factors(op):
            having = [port for port, dim in zip(ports(op), factor.dims) if dim]
            if factor.kind is FactorKind.SUMMED and set(matrices) & set(having) and self.batched.intersection(having):
                return factor
        return None

    def is_row(self, op: Op) -> bool:
        return op in self.linear and op in self.shardings and self.shardings[op].factor == self.linear[op]

    def read_as(self, op: Op, value: Value) -> set[Layout]:
        """The layouts in which `op` takes an operand. Empty if nothing has been chosen for it."""
        layouts = self.shardings[op].layouts if op in self.shardings else ()
        return {layout for operand, layout in zip(operands(op), layouts) if operand is value}

    def only_reader(self, value: Value) -> Op | None:
        readers = self.graph.users.get(value, ())
        return readers[0] if len(readers) == 1 and value not in self.returned else None

    def permits(self, subject: Value | Op, split: Shard) -> bool:
        chosen = self.weights.get(subject, split) if isinstance(subject, Value) else split
        return self.asked.get(subject, chosen.dim) == split.dim


class Region:
    """The ops and values along one dimension.

    It is followed to the producers of its values and, if `closed`, to their readers. A `patient` region lets an
    op that needs the dimension whole run replicated within it.
    """

    def __init__(self, choices: Choices, closed: bool, patient: bool) -> None:
        self._choices, self._closed, self._patient = choices, closed, patient
        self._shardings: dict[Op, OpSharding] = {}
        self._splits: dict[Value, Shard] = {}
        self._queue: deque[Value] = deque()
        self.columns: set[Op] = set()
        self._rows: set[Op] = set()

    def adopt(self, op: Op, sharding: OpSharding) -> None:
        choices = self._choices
        differs = any(
            known.factor != sharding.factor
            for known in (choices.shardings.get(op, sharding), self._shardings.get(op, sharding))
        )
        if differs and self._closed:
            raise Blocked
        if differs or (op in choices.shardings and not self._closed):
            return
        self._shardings[op] = sharding
        if op in choices.linear:
            self._count(op, sharding)
        for value, layout in zip(ports(op), sharding.layouts):
            if isinstance(layout, Shard):
                self.want(value, layout)

    def _count(self, op: Op, sharding: OpSharding) -> None:
        choices = self._choices
        split = (value for value, layout in zip(operands(op), sharding.layouts) if isinstance(layout, Shard))
        if sharding.factor == choices.linear[op]:
            self._rows.add(op)
        elif choices.batched.isdisjoint(split):
            self.columns.add(op)
        if self._has_column_behind_row():
            raise Blocked  # a residual stream: splitting it would move the sums to the wide side of each block

    def _has_column_behind_row(self) -> bool:
        order, producers = self._choices.order, self._choices.graph.producers
        first = min(map(order.__getitem__, self._rows), default=len(order))
        waiting = [op for op in self.columns if order[op] > first]
        seen = set(waiting)
        while waiting:
            sources = {producers[value] for value in waiting.pop().inputs if value in producers} - seen
            if not sources.isdisjoint(self._rows):
                return True
            seen |= sources
            waiting += (op for op in sources if order[op] > first)
        return False

    def want(self, value: Value, split: Shard) -> None:
        if value not in self._choices.weighted:
            return  # no gradient flows into it, so taking a slice is free
        known = self._splits.get(value, split)
        if known.dim != split.dim:
            raise Blocked
        merged = cut_at(split.dim, value.shape[split.dim], {*cuts(known), *cuts(split)})
        if self._splits.get(value) != merged:
            self._splits[value] = merged
            self._queue.append(value)

    def grow(self) -> None:
        choices, graph = self._choices, self._choices.graph
        while self._queue:
            value = self._queue.popleft()
            if value in graph.producers:
                self._to_producer(graph.producers[value], value)
            elif not choices.permits(value, self._splits[value]):
                raise Blocked
            # A position bias may be read by every block, and must not join their regions into one.
            if self._closed and value in choices.features:
                for op in graph.users.get(value, ()):
                    self._to_reader(op, value)

    def _shardings_from(self, op: Op, value: Value) -> list[OpSharding | None]:
        return shardings_through(op, ports(op).index(value), self._splits[value], self._choices.parts)

    def _to_producer(self, op: Op, value: Value) -> None:
        shardings = self._shardings_from(op, value)
        if sharding := next(filter(None, shardings), None):
            self.adopt(op, sharding)
        elif self._closed and value in self._choices.batched:
            alike = [source for source in op.inputs if source.shape == value.shape]
            if shardings or not alike or not self._patient:
                raise Blocked(op if shardings else None)
            for source in alike:
                self.want(source, self._splits[value])

    def _to_reader(self, op: Op, value: Value) -> None:
        if op.impl is ANNOTATION:
            if not self._choices.permits(op, self._splits[value]):
                raise Blocked
            return
        shardings = self._shardings_from(op, value)
        sharding = next(filter(None, shardings), None)
        if sharding and (op in self._choices.linear or PARTIAL not in sharding.layouts):
            self.adopt(op, sharding)
        elif not self._patient:
            raise Blocked(op if shardings and not sharding else None)

    def commit(self) -> None:
        choices = self._choices
        for op, sharding in self._shardings.items():
            assert sharding.factor is not None
            having = ((port, value) for port, value in enumerate(ports(op)) if sharding.factor.dims[port])
            known = {port: self._splits[value] for port, value in having if value in self._splits}
            # A way that was taken early lacks the sections that were found later.
            is_current = all(sharding.layouts[port] == split for port, split in known.items())
            choices.shardings[op] = (
                sharding if is_current else solve(op, sharding.factor, known, choices.parts) or sharding
            )
        for value, split in self._splits.items():
            if value in choices.graph.names:
                choices.weights.setdefault(value, split)
