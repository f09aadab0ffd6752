"""Tracing `auto.experts` on stacked weights once, for all experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from autostrategy.backend.capture import marks
from autostrategy.graph.primitives.experts import CHOSEN, FIRST_EXPERT, ROUTED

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
    program = _programs[-1]
    with marks.marking(ROUTED, str(marks.last_op_id())):
        chosen = program.lifted(paddle.unsqueeze(indices, -1))  # first, as the tokens are sent by it
        with marks.marking(FIRST_EXPERT, ""):
            firsts = [stack[0] for stack in stacks]
        found = program.lifted(function(rows, *firsts))
        program.emit(CHOSEN, [found, chosen], [result := found.like()], "", experts=stacks[0].shape[0])
    return program.declared(result, None, found in program.lifter.carrying)
