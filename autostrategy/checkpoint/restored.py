"""A checkpoint as the source of a session's state."""

from collections.abc import Iterator

from autostrategy.backend import tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.state import residence
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.backend.state.weights import EagerWeight
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.storage import EMA
from autostrategy.runtime.state.sources import Counters, ModelSource, PartReader, Source, Unplaced


class Restored(Unplaced):
    """Tensors are read when they are asked for. A pass may add weights later, so none is matched up before."""

    def __init__(
        self, checkpoint: Checkpoint, model: Model, optimizer: Optimizer | None, counters: Counters, rest: Source
    ) -> None:
        """`rest` has the weights that the checkpoint lacks. Without `optimizer` there are no moments."""
        self.counters = counters
        self._checkpoint, self._model, self._optimizer, self._rest = checkpoint, model, optimizer, rest
        self._in_model: set[str] = set()
        self._lazy: set[str] = set()  # they take no memory, unless the user writes to them after the load

    def fill_model(self) -> None:
        """Give the model its weights now, where that takes no more memory. Training starts from its copies."""
        for name, weight in self._model.weights.items():
            if fits(self._checkpoint, self._model, name) and residence.is_resident(weight):
                whole = self.local(name)
                weight.follow(tensors.cast(whole, weight.dtype))
                if self._dtype(name) == weight.dtype:
                    self._in_model.add(name)
            elif isinstance(weight, EagerWeight) and not residence.is_resident(weight):
                self._lazy.add(name)

    def _has(self, name: str) -> bool:
        return name not in self._model.weights or fits(self._checkpoint, self._model, name)

    def origin(self, name: str) -> Source:
        """The source that has a weight's values."""
        if self._has(name):
            return self
        return self._rest.origin(name) if isinstance(self._rest, Restored) else self._rest

    def _dtype(self, name: str, slot: str = "param") -> str:
        stored = self._checkpoint.describe(name, slot)[0]
        if slot != "param" or name not in self._model.weights:
            return stored
        weight = self._model.weights[name]
        is_master = weight.is_parameter and weight.dtype in LOW_PRECISION and stored == "float32"
        return stored if is_master else weight.dtype

    def moments(self, name: str) -> tuple[str, ...]:
        hyper = self._optimizer.hyperparams.get(name) if self._optimizer else None
        wanted = (*(hyper.moments if hyper else ()), *[EMA] * (EMA in self.counters.metadata))
        return tuple(slot for slot in wanted if self._has(name) and slot in self._checkpoint.slots(name))

    def contents(self) -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
        assert isinstance(self._rest, Unplaced)
        yield from (item for item in self._rest.contents() if item[1] == "param" and not self._has(item[0]))
        for name in filter(self._has, self._checkpoint.names):
            for slot in ("param", *self.moments(name)):
                yield name, slot, self._dtype(name, slot), self._checkpoint.describe(name, slot)[1]

    def _is_in_model(self, name: str) -> bool:
        return name in self._in_model or (name in self._lazy and residence.is_resident(self._model.weights[name]))

    def part_reader(self, name: str) -> PartReader | None:
        if self._is_in_model(name):
            return None
        if not self._has(name):
            return self._rest.part_reader(name)
        if (stored := self._checkpoint.elsewhere.get(name)) is None:
            return None
        return lambda index: tensors.cast(tensors.from_numpy(stored.read(index)), self._dtype(name))

    def local(self, name: str, slot: str = "param") -> Tensor | None:
        if slot == "param" and self._is_in_model(name):
            return self._model.weights[name].read()
        if not self._has(name):
            assert isinstance(self._rest, Unplaced)
            return self._rest.local(name)
        return tensors.cast(tensors.from_numpy(self._checkpoint.read(name, slot)), self._dtype(name, slot))

    def whole(self, name: str, slot: str = "param") -> Tensor | None:
        return self.local(name, slot) if self._has(name) else self._rest.whole(name)


def undrawn(source: Source, model: Model) -> list[str]:
    """The lazy weights that have no values yet, and draw them from the global generators when they are read."""
    return [
        name
        for name, weight in model.weights.items()
        if weight.is_parameter and not residence.is_resident(weight)
        if isinstance(source.origin(name) if isinstance(source, Restored) else source, ModelSource)
    ]


def fits(checkpoint: Checkpoint, model: Model, name: str) -> bool:
    return bool(checkpoint.slots(name)) and checkpoint.describe(name)[1] == model.weights[name].shape
