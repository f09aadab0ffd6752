"""A model's graph over weights of its own, so that training it leaves the model as it is."""

from collections.abc import Sequence

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.capture.ladder import View
from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.released import Editor
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Graph


class _Copy(Weight):
    needs_twin = True

    def __init__(self, original: Weight) -> None:
        super().__init__(original.name, original.param, original.is_parameter)
        self.shape, self.can_return, self._original = original.shape, original.can_return, original
        self._tensor: Tensor = None

    @property
    def frozen(self) -> bool:
        return self._original.frozen

    def read(self) -> Tensor | None:
        if self._tensor is None and self._original.is_absent:
            # It was released, or it is lazy and must draw its own numbers later. Others take as long to train.
            values = np.resize(np.random.default_rng(0).uniform(-0.02, 0.02, 4099).astype(np.float32), self.shape)
            self._tensor = tensors.cast(tensors.from_numpy(values), self.dtype)
        elif self._tensor is None and (tensor := self._original.read()) is not None:
            self._tensor = tensor.clone()
        return self._tensor

    def follow(self, tensor: Tensor) -> None:
        self._tensor = tensor.reshape(self.shape)

    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        self._tensor = None


class ModelCopy(Model):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.declares_sizes = model.declares_sizes
        self._model, self.keys, self.dropped = model, dict(model.keys), dict(model.dropped)
        self.weights = {name: _Copy(weight) for name, weight in model.weights.items()}

    def trace(
        self, mode: str, specs: Sequence[Spec], example: Sequence[np.ndarray] | None = None, view: View = View.OWN
    ) -> Graph:
        return self._model.trace(mode, specs, example, view)

    def lessons(self, mode: str) -> int:
        return self._model.lessons(mode)

    def gathering_line(self, mode: str) -> str:
        return self._model.gathering_line(mode)
