"""A pass that keeps state of its own up to date while training runs."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.pass_manager import Context, Pass
from autostrategy.runtime.state.sources import Source
from autostrategy.runtime.state.training_state import State

P = ParamSpec("P")
T = TypeVar("T")


class StatefulPass(Pass):
    """Every rank calls these methods, so they may communicate."""

    def before_batch(self, state: State, context: Context) -> None:
        """In every mode, once the batch's graphs are compiled."""

    def after_update(self, state: State, context: Context, skipped: bool) -> None:
        """The counters include the update already."""

    def shown(self, name: str, array: np.ndarray, source: Source) -> np.ndarray:
        """A whole weight as state_dict() gives it. No graph may have been compiled yet."""
        return array


def hooks(compiler: Compiler, method: Callable[Concatenate[StatefulPass, P], T]) -> list[Callable[P, T]]:
    """One of the methods above, of each pass that has it. A plain `Pass` may define them too."""
    return [getattr(item, method.__name__) for item in compiler.manager.passes if hasattr(item, method.__name__)]
