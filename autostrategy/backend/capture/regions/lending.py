"""Letting the model's layers see the engine's tensors in place of their own weights, for the length of a call."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import paddle

from autostrategy.backend.capture.python_state import Place
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor

_TABLES = ("_parameters", "_buffers")


class _LentTable(MutableMapping[str, Any]):
    def __init__(self, own: MutableMapping[str, Any], lender: "Lender") -> None:
        self.own, self._lender = own, lender

    def __getitem__(self, key: str) -> Any:
        return self._lender.borrowed(self.own[key])

    def __setitem__(self, key: str, tensor: Any) -> None:
        if not self._lender.assign(self.own.get(key), tensor):
            self.own[key] = tensor

    def __delitem__(self, key: str) -> None:
        del self.own[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A copy of a layer gets the values that it is lent."""
        return {key: tensor if tensor is None else tensor.detach().clone() for key, tensor in self.items()}

    def __contains__(self, key: object) -> bool:
        return key in self.own

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)


class Lender:
    def __init__(
        self, layers: Iterable[Any], weight_of: Callable[[Any], Weight | None], supply: Callable[[Weight], Tensor]
    ) -> None:
        """`supply` is asked for a weight that is read and is not in `lent`."""
        self.lent: dict[str, Tensor] = {}
        self.is_paused = False
        self._layers, self._weight_of, self._supply = layers, weight_of, supply
        self._loose: dict[tuple[Place, Any], tuple[Any, Any]] = {}

    def lend(self, weight: Weight, tensor: Tensor) -> None:
        tensor.__dict__.update(vars(weight.param))  # such as the marks that a library puts on its parameters
        self.lent[weight.name] = tensor

    def borrowed(self, item: Any) -> Any:
        if self.is_paused or (weight := self._weight_of(item)) is None:
            return item
        if weight.name not in self.lent:
            self.lend(weight, self._supply(weight))
        return self.lent[weight.name]

    def assign(self, old: Any, new: Any) -> bool:
        """`layer.buffer = new` is a write to the buffer, if it fits."""
        if (weight := self._weight_of(old)) is None or not isinstance(new, paddle.Tensor):
            return False
        before = self.borrowed(old)
        if fits := (new.shape, new.dtype) == (before.shape, before.dtype):
            self.lent[weight.name] = new
        return bool(fits)

    def lend_loose(self, place: Place, key: Any) -> bool:
        """Lend the weights that a list, a closure or a global holds. Returns whether there are any."""
        if (place, key) not in self._loose and (own := place.read().get(key)) is not (lent := self._mapped(own)):
            self._loose[place, key] = own, lent
            place.put(key, lent)
        return (place, key) in self._loose

    def _mapped(self, nest: Any) -> Any:
        if type(nest) not in (list, tuple, dict):
            return self.borrowed(nest)
        old = list(nest.values() if isinstance(nest, dict) else nest)
        new = [self._mapped(item) for item in old]
        if all(a is b for a, b in zip(old, new)):
            return nest
        return dict(zip(nest, new)) if isinstance(nest, dict) else type(nest)(new)

    @contextmanager
    def lending(self) -> Iterator[None]:
        tables = [(vars(layer), key) for layer in self._layers for key in _TABLES if vars(layer)[key]]
        for namespace, key in tables:
            namespace[key] = _LentTable(namespace[key], self)
        try:
            yield
        finally:
            for namespace, key in tables:
                namespace[key] = namespace[key].own
            for (place, key), (own, lent) in self._loose.items():
                now = place.read().get(key)
                if now is lent or self.assign(own, now):
                    place.put(key, own)
            self._loose.clear()
