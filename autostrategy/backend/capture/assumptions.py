"""What a traced graph takes for granted, and checking that before a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture import examples
from autostrategy.backend.capture.activity import Activity
from autostrategy.backend.capture.breaks import Stack
from autostrategy.backend.capture.ladder import KEEPS_FAILING, Cause, Ladder
from autostrategy.backend.capture.python_state import HOOKS, Change, Place, PythonState, changes_in
from autostrategy.backend.state import released
from autostrategy.graph import Graph
from autostrategy.graph.symbols import Binding


class Guard(NamedTuple):
    """Python has asked for a tensor's value, and was told `value`."""

    key: str
    stack: Stack
    value: bool | int
    graph: Graph | None  # computes the tensor, where the batch alone decides it
    is_of_batch: bool = False  # it does, but no rank need have all of the batch

    def holds(self, arrays: Sequence[np.ndarray], programs: set[Any], binding: Binding | None) -> bool:
        """By its graph. `programs` keeps what is built for the next call."""
        graph = self.graph
        assert graph is not None
        with modes.eager():
            known = {value: tensors.from_numpy(arrays[feed.number]) for value, feed in graph.feeds.items()}
            try:
                found = examples.run(graph.ops, known, graph.outputs["value"].value, programs, binding)
                return bool(type(self.value)(found.item()) == self.value)
            except examples.KERNEL_FAILURES:
                return False


@dataclass(eq=False)
class Assumptions:
    ladder: Ladder
    version: int
    guards: list[Guard]
    state: PythonState
    compiled: Activity
    unguarded: set[tuple[Place, Any]]  # regions write these, or the model follows them itself
    writes: list[Change]  # that the compiled code makes to Python's state
    caches: list[Change]  # and those of tensors, each with a function that computes them
    draws: bool = False  # a region takes numbers from Python's or NumPy's global generator
    busy: dict[str, Stack] = field(default_factory=dict)  # the lines at which every expert was taken to have tokens
    skippable: frozenset[str] = frozenset()  # the weights of experts that get no gradient unless they have tokens

    def __post_init__(self) -> None:
        self._programs: set[Any] = set()  # the executor keeps only those that somebody holds

    @property
    def is_outdated(self) -> bool:
        return self.version != self.ladder.version

    def changed(self) -> list[Change]:
        """The Python state that compiled code reads, and that is no longer as it was."""
        found = []
        for change in list(changes_in(self.state.places, {})):
            place, key = change.place, change.key
            is_ours = change.name in HOOKS and change.new is released.refuse_call
            if is_ours or (place, key) in self.unguarded or (place, None) in self.unguarded:
                continue
            if change.name in ("", *HOOKS) or (change.name != "training" and self.compiled.mentioning(change)):
                found.append(change)
        return found

    def branches_hold(self, arrays: Sequence[np.ndarray] | None, binding: Binding | None = None) -> bool:
        """Whether a micro-batch goes the traced way, as far as can be told before it runs."""
        for guard in self.guards:
            if guard.graph is None:
                if self.ladder.assumed.get(guard.key, guard.value) != guard.value:
                    return False
            elif arrays is not None and not guard.holds(arrays, self._programs, binding):
                return False
        return True

    def apply_writes(self) -> None:
        for change in self.writes:
            change.place.put(change.key, change.new)
        for change in self.caches:
            change.place.put(change.key, change.new())

    def give_up_state(self, changes: Sequence[Change]) -> None:
        """Run the code that reads these eagerly from now on."""
        for change in changes:
            for site in self.compiled.sites_mentioning(change):
                line = site.rpartition(":")[0]
                self.ladder.widen([site], Cause(line, f"it reads {change.name}, which changes with every update"))

    def give_up_branches(self, others: Sequence["Assumptions"]) -> None:
        """Run the calls eagerly in which other graphs of the model have gone another way."""
        values = {(guard.key, guard.value) for other in others for guard in other.guards}
        for guard in self.guards:
            if any(key == guard.key and value != guard.value for key, value in values):
                self.ladder.widen(guard.stack.sites, Cause(guard.stack.line, KEEPS_FAILING))
                return
