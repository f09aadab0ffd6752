"""A graph that takes only one micro-batch's number of samples, and so has no twin: its rows are guessed."""

import math
from collections.abc import Callable
from typing import Any

from autostrategy.compiler.batch.propagation import Decision, Propagation, Way
from autostrategy.compiler.batch.twins import Twins
from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.ir import map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.primitives.batch import Rows


class Guessed(Twins):
    """Stands for the whole batch's graph too. `divisions` are the ops that seem to divide by the batch size."""

    def __init__(self, graph: Graph, samples: int) -> None:
        super().__init__(graph, samples, graph, samples)
        self.rows = {value: Rows(0, (1,)) for value in graph.feeds if value.shape[:1] == (samples,)}
        for op in graph.ops:
            if not self.rows.keys().isdisjoint(op.inputs):
                self.rows.update({value: Rows(0, (1,)) for value in op.results if _keeps_rows(op, value)})
        self.divisions = [op for op in graph.ops if self._divides(op)]

    def _divides(self, op: Op) -> bool:
        if op.kind not in ("scale", "divide") or not isinstance(op.args[1], Const) or op.attrs.get("bias"):
            return False
        total = self.graph.producers.get(op.args[0])
        if total is None or total.kind != "sum" or total.args[0] not in self.rows or self.samples == 1:
            return False
        factor, shape = op.args[1].value ** (1 if op.kind == "scale" else -1), total.args[0].shape  # type: ignore[operator]
        return any(math.isclose(factor * math.prod(shape[: n + 1]), 1, rel_tol=1e-5) for n in range(len(shape)))

    def resized(self, op: Op, samples: int, read: Callable[[Value], Any], quantities: bool = False) -> Op:
        return op.reading(read).replace(outs=map_args(op.outs, Value.like))


class GuessedPropagation(Propagation):
    """Nothing can run on the whole batch. `inexact` lists the ops that should."""

    def __init__(self, guessed: Guessed) -> None:
        super().__init__(guessed)
        self.rows, self._guessed = guessed.rows, guessed
        self.inexact: list[Op] = []

    def decide(self, op: Op) -> Decision:
        operands = {value: self.rows[value] for value in op.inputs if value in self.rows}
        if not operands:
            return Decision(Way.WHOLE)
        if op.results and op.result not in self.rows:
            is_divided = any(user in self._guessed.divisions for user in self._guessed.graph.users.get(op.result, ()))
            if has(op, Trait.AVERAGES) or (has(op, Trait.SUMS) and is_divided):
                return Decision(Way.MEAN, operands)
            if has(op, Trait.SUMS):
                return Decision(Way.SUM, operands)
            self.inexact.append(op)
        return Decision(Way.LOCAL, operands)


def _keeps_rows(op: Op, result: Value) -> bool:
    if not result.shape or (op.kind.startswith("batch_norm") and result is not op.result):
        return False
    if op.kind in ("sum", "mean") and isinstance(op.args[1], Const):
        axes = op.args[1].value
        return isinstance(axes, tuple) and bool(axes) and 0 not in {a % len(op.args[0].shape) for a in axes}
    return True
