"""Keeping a forked process, such as a DataLoader's worker, from freeing what it inherits.

A program's executor joins its threads when it is freed, and a fork has none of them. So an engine that
waits for Python's collector would crash the first fork in which the collector runs.
"""

import gc
import os

_was_collecting: list[bool] = []


def _pause() -> None:
    _was_collecting.append(gc.isenabled())
    gc.disable()  # other handlers run in the child before ours


def _go_on() -> None:
    if _was_collecting.pop():
        gc.enable()


def _keep_inherited() -> None:
    gc.freeze()
    _go_on()


def keep_inherited_objects() -> None:
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_keep_inherited)
