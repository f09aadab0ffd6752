"""Several optimizers over different weights, as one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from autostrategy.backend.state.optimizers import Optimizer, ParamHyperparams, parameters_of
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError
from autostrategy.utils.terminal import show_name


def read_optimizer(given: Any, weights: Mapping[str, Weight], adopt: Callable[[Any], Weight | None]) -> Optimizer:
    if not isinstance(given, list | tuple):
        return Optimizer(given, weights, adopt)
    if not given or not all(not isinstance(each, list | tuple) and parameters_of(each) for each in given):
        raise ModelError("a list of optimizers needs at least one, and each needs its own `parameters=`")
    return OptimizerList([Optimizer(each, weights, adopt) for each in given])


class OptimizerList(Optimizer):
    """The learning rate and the schedule that it reports are the first member's."""

    def __init__(self, members: list[Optimizer]) -> None:
        self._members, self._likes = members, {}
        self.user, self.weights = [member.user for member in members], members[0].weights
        self.name, self.first_rate = " + ".join(member.name for member in members), members[0].first_rate
        self._merge()

    @property
    def members(self) -> list[Optimizer]:
        return self._members

    def _merge(self) -> None:
        merged: dict[str, ParamHyperparams] = {}
        for number, member in enumerate(self._members):
            if twice := next((name for name in member.hyperparams if name in merged), None):
                raise ModelError(
                    f"{show_name(twice)} is in optimizers {merged[twice].member} and {number} of the list; give each "
                    "parameter to one of them"
                )
            merged |= {name: _of_member(each, number, len(self._members)) for name, each in member.hyperparams.items()}
        self.hyperparams, self.is_opaque = merged, any(member.is_opaque for member in self._members)
        for name, like in self._likes.items():
            self.train_like(name, like)

    def _of(self, name: str) -> Optimizer:
        return self._members[self.hyperparams[name].member]

    def refresh(self) -> None:
        for member in self._members:
            member.refresh()
        self._merge()

    def rescan(self) -> None:
        for member in self._members:
            member.rescan()
        self._merge()

    def learning_rate(self) -> float:
        return self._members[0].learning_rate()

    @property
    def schedule(self) -> Any:
        return self._members[0].schedule

    def set_rate(self, rate: float) -> None:
        self._members[0].set_rate(rate)

    @property
    def takes_rows(self) -> bool:
        return any(member.takes_rows for member in self._members)

    def watch_exports(self, on_export: Callable[[], None]) -> None:
        for member in self._members:
            if not member.is_opaque:
                member.watch_exports(on_export)

    def was_loaded(self) -> bool:
        loaded = [member.was_loaded() for member in self._members]  # each must hear that it was asked
        return any(loaded)

    def accumulator(self, name: str, slot: str) -> Tensor | None:
        return None if name in self._likes else self._of(name).accumulator(name, slot)

    def own_state(self, name: str) -> dict[str, Tensor]:
        return self._of(name).own_state(name) if self._of(name).is_opaque else {}

    def has_own_state(self, name: str) -> bool:
        return self._of(name).is_opaque and self._of(name).has_own_state(name)

    def park(self, name: str, read: Callable[[], dict[str, Tensor]]) -> None:
        self._of(name).park(name, read)

    def set_own_state(self, name: str, states: Mapping[str, Tensor]) -> None:
        if self._of(name).is_opaque:
            self._of(name).set_own_state(name, states)

    def step(self, updates: Mapping[str, tuple[Tensor, Tensor]], rows: Mapping[str, np.ndarray]) -> None:
        for member in self._members:
            if member.is_opaque:
                member.step({name: each for name, each in updates.items() if self._of(name) is member}, rows)


@lru_cache(maxsize=256)  # this runs before every update, and most weights are alike
def _of_member(hyper: ParamHyperparams, number: int, members: int) -> ParamHyperparams:
    """Each optimizer clips by the norm of its own gradients."""
    clip = hyper.clip and replace(hyper.clip, group=hyper.clip.group * members + number)
    return replace(hyper, member=number, clip=clip)
