"""The forward graph as a line of ops, and the places at which that line can be cut."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate, pairwise

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import flops, from_batch
from autostrategy.graph.bounds import bounded


class Chain:
    """Ops that are better computed again than sent *float*: each stage that reads one gets its own copy.

    The others are `ops`. Place i is the gap before ops[i].
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.forward = [op for op in graph.ops if op.role == "forward"]
        self._origins = {v.value: frozenset([name]) for name, v in graph.variables.items() if v.is_weight}
        self.floating = self._find_floating()
        anchored = [op for op in self.forward if op not in self.floating]
        self.weights = {op: self._weights_of(op) for op in anchored}
        self.keys = self._keys(anchored)
        self.ops = self._by_first_weight(anchored)
        self._index = {op: index for index, op in enumerate(self.ops)}
        glued = self._spanning((first, last, 1) for first, last in self._inseparable())
        self.places = [place for place in range(1, len(self.ops)) if not glued[place]]

    def _weights_of(self, op: Op) -> frozenset[str]:
        return frozenset().union(*(self._origins.get(value, ()) for value in op.inputs))

    def _find_floating(self) -> set[Op]:
        """Ops that read no weight, such as masks, and those that restate a weight, such as its cast."""
        graph, batch = self.graph, from_batch(self.graph)
        outputs = {output.value for output in graph.outputs.values()}
        at_hand = {*graph.feeds, *graph.names}
        candidates = []
        for op in self.forward:
            if op.effect or not at_hand.issuperset(op.inputs) or not outputs.isdisjoint(op.results):
                continue
            weights = self._weights_of(op)
            if not weights or (batch.isdisjoint(op.inputs) and not flops(op)):
                candidates.append(op)
                at_hand.update(op.results)
                self._origins.update(dict.fromkeys(op.results, weights))
        floating: set[Op] = set()
        read: set[Value] = set()
        for op in reversed(candidates):
            # What sums a weight up, such as a penalty, stays with the weight: its result is the smaller to move.
            size = max((graph.variables[name].value.numel for name in self._weights_of(op)), default=0)
            if sum(value.numel for value in op.results) >= size or not read.isdisjoint(op.results):
                floating.add(op)
                read.update(op.inputs)
        for value in (value for op in candidates if op not in floating for value in op.results):
            del self._origins[value]
        return floating

    def _keys(self, ops: list[Op]) -> dict[Op, Hashable]:
        """Names under which other graphs of the same model have the same ops."""
        seen: Counter[Hashable] = Counter()
        keys: dict[Op, Hashable] = {}
        for op in ops:
            name = (op.layer, op.source, op.kind, self.weights[op])
            keys[op] = (name, seen[name])
            seen[name] += 1
        return keys

    def _buffers(self, op: Op) -> list[str]:
        names = (self.graph.names.get(value) for value in op.inputs if op.effect)
        return [name for name in names if name and not self.graph.variables[name].is_weight]

    def _by_first_weight(self, ops: list[Op]) -> list[Op]:
        """Each op as early as its inputs and its weights' first use allow.

        Two calls of one encoder then run side by side, and a cut divides its layers rather than its calls.
        """
        first: dict[str, int] = {}
        level: dict[Op, int] = {}
        for index, op in enumerate(ops):
            reached = [first.setdefault(name, index) for name in (*self.weights[op], *self._buffers(op))]
            level[op] = max([*reached, *(level[source] for source in self.sources(op))], default=index)
        return sorted(ops, key=level.__getitem__)

    def sources(self, op: Op) -> Iterator[Op]:
        """The ops of the line whose results `op` reads."""
        producers = (self.graph.producers.get(value) for value in op.inputs)
        return (producer for producer in producers if producer in self.weights)

    def _lives(self) -> Iterator[tuple[Value, int, int]]:
        last = {value: index for index, op in enumerate(self.ops) for value in op.inputs}
        return ((v, index, last[v]) for index, op in enumerate(self.ops) for v in op.results if v in last)

    def _uses(self, names: Iterable[Iterable[str]]) -> Iterable[tuple[int, int]]:
        """From the names that each op reads, the first and the last op for each name."""
        spans: dict[str, tuple[int, int]] = {}
        for index, read in enumerate(names):
            spans.update({name: (spans[name][0] if name in spans else index, index) for name in read})
        return spans.values()

    def _inseparable(self) -> Iterator[tuple[int, int]]:
        """Python's objects cannot be sent, and a buffer is read where it is written."""
        yield from ((first, last) for value, first, last in self._lives() if value.on_host and not value.is_static)
        yield from self._uses(map(self._buffers, self.ops))

    def _spanning(self, spans: Iterable[tuple[int, int, int]]) -> list[int]:
        """For each place, the summed sizes of the (first op, last op, size) that it would cut."""
        change = [0] * (len(self.ops) + 1)
        for first, last, size in spans:
            change[first + 1] += size
            change[last + 1] -= size
        return list(accumulate(change))

    def widths(self) -> list[int]:
        """The bytes that a cut at each place would send."""
        pairs = zip(self.graph.ops, bounded(self.graph).ops)
        sizes = {value: largest.nbytes for op, priced in pairs for value, largest in zip(op.results, priced.results)}
        return self._spanning((first, last, sizes[value]) for value, first, last in self._lives())

    def ties(self) -> list[int]:
        """How many weights a cut at each place would leave on both sides."""
        return self._spanning((first, last, 1) for first, last in self._uses(map(self.weights.__getitem__, self.ops)))

    def start(self, ops: Iterable[Op]) -> int | None:
        """The place before a group of forward ops, unless all of them float."""
        return min((self._index[op] for op in ops if op in self._index), default=None)

    def between(self, cuts: Iterable[int]) -> list[list[Op]]:
        return [self.ops[start:stop] for start, stop in pairwise([0, *cuts, len(self.ops)]) if start < stop]
