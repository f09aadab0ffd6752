"""Following a model's own `paddle.amp.auto_cast` while it is traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.amp.auto_cast import AMP_LEVEL, amp_state
from paddle.base import core

from autostrategy.backend import modes
from autostrategy.backend.capture import marks

NO_CAST = "no_auto_cast"


@contextmanager
def marking_disabled_regions() -> Iterator[None]:
    """Mark the ops that are built where the innermost `auto_cast` of the model is off.

    Paddle sets its op lists on entering and on leaving each one, also where it is used as a decorator.
    """
    set_lists, outside = core._set_amp_op_list, amp_state()
    region = ExitStack()

    def switch(*lists: Any) -> None:
        set_lists(*lists)
        if paddle.in_dynamic_mode():
            return
        region.close()
        state = amp_state()
        if state is outside:
            return
        if not state["enable"] or state["level"].upper() == "O0":
            region.enter_context(marks.marking(NO_CAST, ""))
        elif modes.device() == "cpu":  # where eager Paddle casts nothing, but its tracer would
            core._get_amp_attrs()._amp_level = AMP_LEVEL.O0

    core._set_amp_op_list = switch
    try:
        yield
    finally:
        core._set_amp_op_list = set_lists
