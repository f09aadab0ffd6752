"""A region's calls of experts. It makes them one by one, but ranks must exchange the rows of all at once."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.backend import tensors
from autostrategy.backend.capture.examples import made_up
from autostrategy.backend.capture.experts.listed import ExpertList
from autostrategy.backend.capture.regions import autograd
from autostrategy.backend.capture.regions.region import Experts, Layers
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Value


def _flat(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 2 else rows.flatten(0, -2) if rows.ndim > 2 else rows.unsqueeze(0)


class Calls:
    """The rows that a region has given each expert. It gets zeros for them, until there are true results."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        self._numbers = {id(member): number for number, member in enumerate(experts.listed.members)}
        self._given: list[list[Tensor]] = [[] for _ in self._numbers]
        self._results: list[deque[tuple[Tensor, Tensor]]] | None = None

    def __contains__(self, layer: Any) -> bool:
        return id(layer) in self._numbers

    @property
    def weights(self) -> list[str]:
        """Of the experts that were called."""
        return [name for names, given in zip(self.experts.weights, self._given) if given for name in names]

    def result(self, layer: Any, rows: Tensor) -> Tensor | None:
        """None if the region has given other rows than the first time."""
        number, shape = self._numbers[id(layer)], [*rows.shape[:-1], self.experts.width]
        if self._results is None:
            self._given[number].append(_flat(rows).clone())  # the region may go on to change them
            return tensors.full(shape, 0, self.experts.dtype)
        if not self._results[number]:
            return None
        before, result = self._results[number].popleft()
        if before.shape != _flat(rows).shape or not same_values(before, _flat(rows)):
            return None
        return result if result.shape == shape else result.reshape(shape)

    def rows(self, like: Sequence[Any]) -> list[Tensor]:
        """One tensor for each expert. `like` has their types."""
        with paddle.enable_grad():
            return [
                paddle.concat(given)
                if len(given) > 1
                else given[0]
                if given
                else tensors.empty([0, each.shape[-1]], each.dtype)
                for given, each in zip(self._given, like)
            ]

    def answer(self, results: Sequence[Tensor]) -> None:
        """The calls that follow repeat the earlier ones, and get these."""
        with paddle.enable_grad():
            self._results = [
                deque(
                    zip(given, paddle.split(result, [rows.shape[0] for rows in given]) if len(given) > 1 else [result])
                )
                for given, result in zip(self._given, results)
            ]

    @property
    def is_answered(self) -> bool:
        return not any(self._results or ())


def same_values(a: Tensor, b: Tensor) -> bool:
    return tensors.to_numpy(a.detach()).tobytes() == tensors.to_numpy(b.detach()).tobytes()


class StandIns:
    """What a region gets from experts while it is traced: made-up rows, which depend on an anchor for each expert."""

    def __init__(self, listed: ExpertList, like: Value, model: Layers) -> None:
        owned = ((model.weight_of(param) for param in _parameters(member)) for member in listed.members)
        self.experts = Experts(
            listed, [[each.name for each in own if each] for own in owned], like.shape[-1], like.dtype
        )
        self.anchors = [tensors.full([], 0, "float32") for _ in listed.members]
        for anchor in self.anchors:
            anchor.stop_gradient = False
        with paddle.enable_grad():
            self._tie = paddle.add_n(self.anchors)
        self._given: list[Tensor] = []

    def accepts(self, listed: ExpertList, rows: Tensor | None) -> bool:
        """Not rows that follow from an earlier result, as those of layers in a row do."""
        if listed is not self.experts.listed or rows is None:
            return False
        if any((rows.shape[-1], rows.dtype) != (each.shape[-1], each.dtype) for each in self._given[:1]):
            return False
        return rows.stop_gradient or autograd.address(self._tie) not in autograd.upstream(rows)

    def result(self, layer: Any, rows: Tensor) -> Tensor:
        self._given.append(_flat(rows).clone())
        found = made_up(Value((*rows.shape[:-1], self.experts.width), "float32")) + self._tie
        return found.astype(self.experts.dtype)

    def rows(self) -> list[Tensor]:
        """An example for each expert, through which a gradient reaches all that any of them would."""
        with paddle.enable_grad():
            rows = paddle.concat([each[:1] for each in self._given if each.shape[0]] or self._given[:1])
            return [rows.clone() for _ in self.anchors]

    def fan_out(self, tokens: int) -> int:
        return max(sum(rows.shape[0] for rows in self._given) // max(tokens, 1), 1)


def _parameters(layer: Any) -> list[Any]:
    """The layer's own, and not those that it is being lent."""
    tables = (each._parameters for each in layer.sublayers(include_self=True))
    return [param for table in tables for param in getattr(table, "own", table).values()]
