"""Tracing `auto.experts` on stacked weights once, for all experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from autostrategy.backend.capture import marks
from autostrategy.backend.capture.breaks import GraphBreak
from autostrategy.graph import Op, Value
from autostrategy.graph.analysis import downstream
from autostrategy.graph.experts.rows import is_by_row
from autostrategy.graph.ir import map_args
from autostrategy.graph.primitives.experts import CHOSEN, FIRST_EXPERT, ROUTED

_NOT_BY_ROW = "the function of auto.experts may relate its rows, or does more than compute from them"
_programs: list[Any] = []


@contextmanager
def spreading(program: Any) -> Iterator[None]:
    """Within, a model is traced into `program` for ranks that spread its experts."""
    _programs.append(program)
    try:
        yield
    finally:
        _programs.pop()


def is_spreading() -> bool:
    return bool(_programs) and _programs[-1].is_symbolic


def traced(function: Callable[..., Any], rows: Any, indices: Any, stacks: Sequence[Any]) -> Any:
    """`rows` are a matrix, and `indices` have a row for each."""
    program, size = _programs[-1], stacks[0].shape[0]
    given, chosen = program.lifted(rows), program.lifted(indices)
    with marks.marking(ROUTED, str(marks.last_op_id())):
        with marks.marking(FIRST_EXPERT, ""):
            firsts = [stack[0] for stack in stacks]
        found, ops = _called(function, rows, firsts)
        # Nothing reads this second call. It shows whether the number of rows has got into the ops.
        _, others = _called(function, paddle.concat([rows, rows]), firsts)
        if not is_by_row(ops, given, found) or _outline(ops) != _outline(others):
            raise GraphBreak(_NOT_BY_ROW)
        program.emit(CHOSEN, [found, chosen], [result := found.like()], "", experts=size)
    results = program.declared(result, None, found in program.lifter.carrying)
    last = next(op for op in reversed(ops) if found in op.results)
    if downstream(ops, map(program.lifted, firsts)).difference(downstream(ops, [given])).isdisjoint(last.inputs):
        # What follows the last weight runs where the tokens are, also on those that no expert has taken.
        return paddle.where((indices >= 0) & (indices < size), results, paddle.zeros_like(results))
    return results


def _called(function: Callable[..., Any], rows: Any, weights: Sequence[Any]) -> tuple[Value, list[Op]]:
    program = _programs[-1]
    program.flush()
    first = len(program.lifter.ops)
    result = program.lifted(function(rows, *weights))
    if program.lifter.writes_since(first) or first == len(program.lifter.ops):
        raise GraphBreak(_NOT_BY_ROW)
    return result, program.lifter.ops[first:]


def _outline(ops: Sequence[Op]) -> list[Any]:
    return [(op.kind, op.impl, map_args(op.args, lambda _: None)) for op in ops]
