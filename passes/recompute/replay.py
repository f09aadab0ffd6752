"""Running a segment's ops again, just before backward first reads their results."""

from collections.abc import Mapping

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.ir import REPLAYED, map_args


class Replay:
    """`graph` is the result. In it, `segments` gives the index of each op of a segment and of each copy."""

    def __init__(self, rewriter: Rewriter, segments: Mapping[Op, int], kept: set[Op]) -> None:
        self._rewriter, self._before = rewriter, rewriter.graph
        self.segments = dict(segments)
        self._order = {op: index for index, op in enumerate(self._before.ops)}
        self.dropped = {value for op in segments if op not in kept for value in op.results if self._is_inner(value)}
        self._again: dict[Value, Value] = {}
        for op in rewriter:
            if op.role != "forward" and not self.dropped.isdisjoint(op.inputs):
                self._compute(op)
                op = op.reading(self._current)
            rewriter.keep(op)
        self.graph: Graph = rewriter.finish()

    @property
    def is_idle(self) -> bool:
        return not self._again

    def _is_inner(self, value: Value) -> bool:
        """What leaves its segment or its stage is a checkpoint."""
        producer = self._before.producers[value]
        return all(
            user.stage == producer.stage
            and (user.role != "forward" or self.segments.get(user) == self.segments[producer])
            for user in self._before.users.get(value, ())
        )

    def _current(self, value: Value) -> Value:
        return self._again.get(value, value)

    def _compute(self, reader: Op) -> None:
        needed: set[Op] = set()
        waiting = list(reader.inputs)
        while waiting:
            value = waiting.pop()
            if value in self.dropped and value not in self._again and self._before.producers[value] not in needed:
                needed.add(self._before.producers[value])
                waiting += self._before.producers[value].inputs
        for op in sorted(needed, key=self._order.__getitem__):
            # Also for a weight gradient, which may wait: an input gradient further on may read the same copy.
            outs, marks = map_args(op.outs, Value.like), {**op.marks, REPLAYED: str(self.segments[op])}
            copy = self._rewriter.keep(
                op.reading(self._current), outs=outs, marks=marks, role="backward", site=op.result
            )
            self._again.update((old, new) for old, new in zip(op.results, copy.results) if old in self.dropped)
            self.segments[copy] = self.segments[op]
