"""Carrying the training state over when the user has replaced or added parameters or layers."""

from dataclasses import replace

from autostrategy.backend import tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.state.optimizers import Optimizer, parameters_of
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import World
from autostrategy.runtime.state.sources import ModelSource, Source


def rescan(model: Model, optimizer: Optimizer | None) -> None:
    model.rescan(parameters_of(optimizer and optimizer.user))
    if optimizer:
        optimizer.rescan()


class RestructuredSource(ModelSource):
    """As in eager Paddle, moments stay with their parameter and not with its name. Every rank gets all of them."""

    def __init__(self, before: Source, model: Model, optimizer: Optimizer | None, world: World) -> None:
        old, moments = dict(model.weights), {}
        for name, weight in old.items():
            if (whole := before.whole(name)) is not None:
                weight.follow(tensors.cast(whole, weight.dtype))
            moments[name] = {slot: before.whole(name, slot) for slot in before.moments(name)}
        rescan(model, optimizer)
        by_identity = {id(weight.param): name for name, weight in model.weights.items()}
        names = {name: by_identity[id(weight.param)] for name, weight in old.items() if id(weight.param) in by_identity}
        self._moments = {new: moments[name] for name, new in names.items()}
        super().__init__(model, optimizer, world, before.counters.seed)
        powers = {names[name]: each for name, each in before.counters.powers.items() if name in names}
        self.counters = replace(before.counters, powers=powers)
        self.counters.stepped = frozenset(names[name] for name in before.counters.stepped if name in names)

    def moments(self, name: str) -> tuple[str, ...]:
        return tuple(self._moments.get(name, ()))

    def local(self, name: str, slot: str = "param") -> Tensor | None:
        return super().local(name) if slot == "param" else self._moments[name][slot]
