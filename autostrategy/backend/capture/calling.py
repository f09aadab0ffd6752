"""Calling the user's model and loss on a batch."""

from collections.abc import Sequence
from typing import Any

from autostrategy.backend.capture.pytree import leaves, loss_arguments, loss_in, own_loss
from autostrategy.backend.capture.specs import Spec


class Caller:
    """Plain Python, which works on symbolic and on eager tensors alike."""

    def __init__(self, model: Any, loss: Any = None, is_trained: bool = False) -> None:
        self.model, self.loss, self._is_trained = model, loss, is_trained

    @property
    def roots(self) -> dict[str, Any]:
        """The user's layers and functions, by the prefix of their weights' names."""
        return {"": self.model, "loss": self.loss}

    def __call__(self, mode: str, specs: Sequence[Spec], tensors: Sequence[Any]) -> dict[str, Any]:
        """The graph's outputs by name. `tensors` follow `feed_types(specs)`."""
        inputs = sum(not spec.is_label for spec in specs)
        result = self.model(*tensors[:inputs])
        outputs = {f"output{index}": leaf for index, leaf in enumerate(leaves(result))}
        if self.loss is not None and mode != "predict":
            outputs["loss"] = loss_in(self.loss(*loss_arguments(result), *tensors[inputs:]))
        elif mode == "train":
            outputs["loss"] = loss_in(result)
        elif mode == "eval":
            outputs.update(("loss", loss) for loss in own_loss(result, self._is_trained))
        return outputs
