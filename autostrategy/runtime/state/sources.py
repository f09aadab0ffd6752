"""Where training state comes from: the model at the start, later a running layout or a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import World

_STEPPED = "stepped_weights"

PartReader = Callable[[Mapping[int, np.ndarray]], Tensor]  # given the positions to take along some dimensions


@dataclass
class Counters:
    """The state that is not tensors. It is the same on every rank."""

    seed: int = 0
    updates: int = 0  # skipped ones too
    powers: dict[str, tuple[float, float]] = field(default_factory=dict)  # each weight's beta1^t and beta2^t
    loss_scale: float | None = None
    good_updates: int = 0
    bad_updates: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values that passes keep, each under its own name

    @property
    def stepped(self) -> frozenset[str]:
        """The weights that have had a gradient."""
        return frozenset(self.metadata.get(_STEPPED, ()))

    @stepped.setter
    def stepped(self, names: frozenset[str]) -> None:
        self.metadata[_STEPPED] = sorted(names)


class Source(ABC):
    """Gives whole tensors one at a time, so that no rank ever needs the whole model."""

    counters: Counters

    @abstractmethod
    def moments(self, name: str) -> tuple[str, ...]:
        """The slots of optimizer state that it has for a weight."""

    @abstractmethod
    def whole(self, name: str, slot: str = "param") -> Tensor | None:
        """A weight at its full precision, or one of its moments. Every rank must ask, in the same order."""

    def part_reader(self, name: str) -> PartReader | None:
        """What reads a part of a weight without the rest of it, and without other ranks, if this source can."""
        return None


class Unplaced(Source):
    """State that is not spread over the ranks yet, so rank 0 can read all of it alone."""

    @abstractmethod
    def contents(self) -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
        """The name, slot, dtype and shape of every tensor, in the order in which weights are initialized."""

    @abstractmethod
    def local(self, name: str, slot: str = "param") -> Tensor | None:
        """As `whole`, but without a word to other ranks."""


class ModelSource(Unplaced):
    """Rank 0's model, and whatever state the user's optimizer has already."""

    def __init__(self, model: Model, optimizer: Optimizer | None, world: World, seed: int) -> None:
        self._model, self._optimizer = model, optimizer
        self._group = world.group(tuple(range(world.size)))
        self.counters = Counters(seed=self._group.exchange(seed, "the choice of a seed")[0])
        for name in optimizer.hyperparams if optimizer else ():
            first, second = (self._accumulator(name, slot) for slot in ("beta1_pow", "beta2_pow"))
            if first is not None and second is not None:
                self.counters.powers[name] = (first.item(0), second.item(0))

    def _accumulator(self, name: str, slot: str) -> Tensor | None:
        return self._optimizer.accumulator(name, slot) if self._optimizer else None

    def moments(self, name: str) -> tuple[str, ...]:
        hyper = self._optimizer.hyperparams.get(name) if self._optimizer else None
        return tuple(slot for slot in (hyper.moments if hyper else ()) if self._accumulator(name, slot) is not None)

    def contents(self) -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
        for name, weight in self._model.weights.items():
            if weight.is_parameter:  # it may be lazy, so it is not read yet
                yield name, "param", weight.dtype, weight.shape
            for slot in self.moments(name) if weight.is_parameter else ("param",):
                if (tensor := self.local(name, slot)) is not None:
                    yield name, slot, tensors.dtype_name(tensor.dtype), tuple(tensor.shape)

    def local(self, name: str, slot: str = "param") -> Tensor | None:
        return self._model.weights[name].read() if slot == "param" else tensors.alias(self._accumulator(name, slot))

    def whole(self, name: str, slot: str = "param") -> Tensor | None:
        tensor = tensors.on_device(self.local(name, slot))  # libraries leave some buffers on the host
        if tensor is not None and slot == "param":
            self._group.broadcast(tensor, 0, f"the broadcast of {name}")
        return tensor
