"""Annotations on the ops of the program being built. They reach passes as `Op.marks`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base.libpaddle import pir

from autostrategy.backend.lower.templates import MARKS


def _block() -> Any:
    return pir.get_current_insertion_point().block()


def last_op_id() -> int:
    """Ids count up, so every op that is built from now on has a higher one."""
    block = _block()
    return -1 if block.empty() else int(block.back().id())


def newest_first(block: Any) -> Iterator[Any]:
    """Listing `block.ops` for each marked region would take time quadratic in the model's depth."""
    current = pir.get_current_insertion_point()
    pir.set_insertion_point_to_block_end(block)
    cursor = pir.get_current_insertion_point()
    pir.set_insertion_point(current)
    while not block.empty():
        yield (op := cursor.prev())
        if op.id() == block.front().id():
            return


def mark(op: Any, key: str, text: str) -> None:
    """Of two marks with one key, the one that was made later, and so is further out, counts."""
    earlier = list(op.attrs()[MARKS]) if op.has_attr(MARKS) else []
    op.set_str_array_attr(MARKS, [*earlier, f"{key}={text}"])


def marks_of(op: Any) -> dict[str, str]:
    return dict(item.split("=", 1) for item in op.attrs()[MARKS]) if op.has_attr(MARKS) else {}


def mark_weight(param: Any, key: str, text: str) -> None:
    """Mark a parameter, eager or static. It reaches passes as `Variable.marks`."""
    if isinstance(param, paddle.pir.Value):
        mark(param.get_defining_op(), key, text)
    else:
        setattr(param, MARKS, getattr(param, MARKS, {}) | {key: text})


def eager_marks(tensor: Any) -> dict[str, str]:
    """Those of `mark_weight`, which are known without a trace."""
    return getattr(tensor, MARKS, {}) if isinstance(tensor, paddle.Tensor) else {}


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)


def weight_marks(param: Any, source: Any) -> dict[str, str]:
    """`source` is the value that stands for `param` in a program."""
    return getattr(param, MARKS, {}) | marks_of(source.get_defining_op())


@contextmanager
def marking(key: str, text: str) -> Iterator[None]:
    """Mark the ops that are built within. Does nothing in eager mode, where none are."""
    if paddle.in_dynamic_mode():
        yield
        return
    before = last_op_id()
    yield
    for op in newest_first(_block()):
        if op.id() <= before or op.name() == "builtin.parameter":
            break
        mark(op, key, text)


def marked_copy(tensor: Any, key: str, text: str) -> Any:
    """`tensor` after an `assign` op that bears the mark."""
    if paddle.in_dynamic_mode():
        return tensor
    copy = paddle.assign(tensor)
    mark(copy.get_defining_op(), key, text)
    return copy
