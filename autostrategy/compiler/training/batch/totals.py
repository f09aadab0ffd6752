"""Sums over the labels, such as the count of live ones, which are taken over the whole batch beforehand."""

from typing import Any

import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Feed, Graph, Op, Output, Value
from autostrategy.graph.analysis import dce
from autostrategy.graph.ir import map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.seeds import is_random


class Totals:
    """Builds the prelude: a small graph that reads no weight, and so can run before any micro-batch does."""

    def __init__(self, graph: Graph, main: Rewriter) -> None:
        self._graph, self._main = graph, main
        self.prelude = Rewriter(graph, main.origin)
        self._outputs: dict[str, Output] = {}
        self.known = {*graph.feeds, *(v.value for v in graph.variables.values() if not v.is_weight)}

    def admit(self, op: Op) -> bool:
        """Add `op` to the prelude if it reads the batch and constants alone."""
        if op.effect or is_random(op) or not self.known.issuperset(op.inputs):
            return False
        self.prelude.keep(op)
        self.known.update(op.results)
        return True

    def of(self, counted: Value) -> Value:
        """In the main graph, the sum over all micro-batches of a value of the prelude."""
        number = len(self._outputs)
        self._outputs[f"total{number}"] = Output(counted, "sum")
        return self._main.feed(Feed("total", number), counted.shape, counted.dtype)

    def blind(self, op: Op) -> Op | None:
        """`op` in the prelude, on zeros in place of activations: its sizes and counts are still right."""
        if has(op, Trait.SIZED_BY_VALUES):
            return None
        stand_ins = {value: self.shaped_like(value) for value in op.inputs}
        if None in stand_ins.values():
            return None
        outs = map_args(op.outs, Value.like)
        return self.prelude.keep(op.reading(stand_ins.__getitem__), outs=outs)

    def shaped_like(self, value: Value) -> Any:
        if value in self.known:
            return value
        if value.is_static:
            return self.prelude.call(paddle.zeros, value.shape, value.dtype) if value.is_float else None
        producer = self._graph.producers[value]
        copy = self.blind(producer)
        return copy and copy.results[producer.results.index(value)]

    def finish(self) -> Graph | None:
        return dce(self.prelude.finish(outputs=self._outputs)) if self._outputs else None
