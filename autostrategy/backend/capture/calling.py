"""Calling the user's model and loss on a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from autostrategy.backend.capture.breaks import GraphBreak
from autostrategy.backend.capture.nests import rebuilt
from autostrategy.backend.capture.parameters import Parameters
from autostrategy.backend.capture.pytree import loss_arguments, loss_in, own_loss, tensors_in, terms_in
from autostrategy.backend.capture.specs import Spec

TERM = "term:"  # before the name of a loss's term, among a graph's outputs
WRITE = "write:"  # before that of a trainable weight to which the model writes


class _Predicted(BaseException):
    """Ends `compute_loss` once the model has answered, since a batch to predict on need have no labels."""


class _Watched:
    """Stands for the model in `compute_loss`, and keeps what it returns."""

    def __init__(self, model: Any, results: list[Any], stops: bool) -> None:
        vars(self).update(_model=model, _results=results, _stops=stops)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._results.append(self._model(*args, **kwargs))
        if self._stops:
            raise _Predicted
        return self._results[-1]


class Caller:
    """Plain Python, which works on symbolic and on eager tensors alike."""

    def __init__(
        self, model: Any, loss: Any = None, is_trained: bool = False, compute_loss: Any = None, metrics: bool = False
    ) -> None:
        """With `metrics`, the model's outputs are wanted beside those of `compute_loss`."""
        self.model, self.loss, self.compute_loss = model, loss, compute_loss
        self._is_trained, self._has_metrics = is_trained, metrics

    @property
    def roots(self) -> dict[str, Any]:
        """The user's layers and functions, by the prefix of their weights' names."""
        return {"": self.model, "loss": self.loss if self.compute_loss is None else self.compute_loss}

    def __call__(self, mode: str, specs: Sequence[Spec], tensors: Sequence[Any]) -> dict[str, Any]:
        """The graph's outputs by name. `tensors` follow `feed_types(specs)`."""
        args, kwargs, labels = rebuilt(specs, tensors)
        if self.compute_loss is not None:
            result, losses = self._computed(mode, args[0])
            if _any_is(paddle.pir.Value, tensors) and _any_is(paddle.Tensor, tensors_in(result)):
                # compute_loss ran as an eager region, and that hands on only what it returns.
                raise GraphBreak("the model's outputs are taken from within compute_loss")
        else:
            result = losses = self.model(*args, **(kwargs or {}))
            if self.loss is not None and mode != "predict":
                losses = self.loss(*self._loss_arguments(result, labels))
        found: dict[str, Any] = {}
        if mode == "train" or (mode == "eval" and self.roots["loss"] is not None):
            found["loss"] = loss_in(losses)
        elif mode == "eval":
            found.update(("loss", loss) for loss in own_loss(result, self._is_trained))
        if found:
            found |= {f"{TERM}{name}": term for name, term in terms_in(losses).items()}
        outputs = tensors_in(result)
        if any(spec.path for spec in specs):  # metrics want the logits of a model that returns (loss, logits)
            losses = [each for name, each in found.items() if name == "loss" or not each.ndim]
            outputs = [each for each in outputs if not any(each is loss for loss in losses)]
        return {f"output{index}": output for index, output in enumerate(outputs)} | found

    def _computed(self, mode: str, batch: Any) -> tuple[Any, Any]:
        """What the model returned first, and what `compute_loss` did."""
        if mode != "predict" and not self._has_metrics:
            return None, self.compute_loss(self.model, batch)
        results: list[Any] = []
        try:
            losses = self.compute_loss(_Watched(self.model, results, stops=mode == "predict"), batch)
        except _Predicted:
            losses = None
        return results[0] if results else losses, losses

    def _loss_arguments(self, result: Any, labels: Sequence[Any]) -> list[Any]:
        """The outputs and the labels one by one, or else in the lists that the loss has parameters for."""
        spread, parameters = loss_arguments(result), Parameters(self.loss)
        ways = [[*spread, *labels], [result, *labels]]
        if len(labels) > 1:
            ways += [[*spread, labels], [result, labels]]
        if len(labels) == 1 and isinstance(labels[0], Mapping):
            ways.append([*spread, *labels[0].values()])
        return next((way for way in ways if parameters.accept(len(way))), ways[0])


def _any_is(kind: type, tensors: Sequence[Any]) -> bool:
    return any(issubclass(type(tensor), kind) for tensor in tensors)
