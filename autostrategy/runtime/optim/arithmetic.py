"""The arithmetic of an update on one range of a weight, with Paddle's kernels."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.state import optimizer_kernels
from autostrategy.backend.state.optimizers import ParamHyperparams
from autostrategy.backend.tensors import Tensor
from autostrategy.graph.dtypes import widened

Powers = tuple[float, float]


@lru_cache(64)  # most weights are alike
def advanced(power1: float, power2: float, beta1: float, beta2: float) -> Powers:
    """Those of the next update, rounded as Paddle's own float32 accumulators are."""
    first, second = np.array([power1, power2], "float32") * np.array([beta1, beta2], "float32")
    return float(first), float(second)


def wide(tensor: Tensor) -> Tensor:
    return tensors.cast(tensor, widened(tensors.dtype_name(tensor.dtype)))


def clipped(hyper: ParamHyperparams, grad: Tensor, scale: float) -> Tensor:
    """`scale` undoes the loss scale and clips by norm."""
    grad = wide(grad) if scale == 1 else wide(grad) * scale
    if hyper.clip and hyper.clip.kind == "value":
        return paddle.clip(grad, hyper.clip.low, hyper.clip.limit)
    return grad


def regularized(hyper: ParamHyperparams, param: Tensor, grad: Tensor, scale: float) -> Tensor:
    grad = clipped(hyper, grad, scale)
    if hyper.l1:
        grad = grad + paddle.sign(param) * hyper.l1
    if hyper.rescale != 1:
        grad = grad * hyper.rescale
    return grad + param * hyper.l2 if hyper.l2 else grad


def lamb_moments(hyper: ParamHyperparams, grad: Tensor, moments: Mapping[str, Tensor]) -> None:
    moments["moment1"].scale_(hyper.beta1).add_(grad * (1 - hyper.beta1))
    moments["moment2"].scale_(hyper.beta2).add_(grad * grad * (1 - hyper.beta2))


def lamb_direction(hyper: ParamHyperparams, param: Tensor, moments: Mapping[str, Tensor], powers: Powers) -> Tensor:
    root = paddle.sqrt(moments["moment2"] / (1 - powers[1]))
    return moments["moment1"] / (1 - powers[0]) / (root + hyper.epsilon) + param * hyper.decay


class Arithmetic:
    """A fusion replaces this with a subclass."""

    def sums_of_squares(self, parts: list[Tensor]) -> list[Any]:
        """Numbers, or on an accelerator tensors, which nobody waits for yet."""
        sums = [optimizer_kernels.sum_of_squares(wide(part)).astype("float64") for part in parts]
        return paddle.stack(sums).tolist() if modes.device() == "cpu" else sums

    def assign(self, target: Tensor, values: Tensor) -> None:
        """Round masters into their weights."""
        tensors.assign(target, values)

    def update(
        self,
        hyper: ParamHyperparams,
        param: Tensor,
        grad: Tensor,
        moments: Mapping[str, Tensor],
        scale: float,
        rate: float,
        powers: Powers,
    ) -> None:
        """In place. For Lamb the moments are up to date, and `rate` includes the trust ratio."""
        if hyper.kind == "lamb":
            param.subtract_(lamb_direction(hyper, param, moments, powers) * rate)
        else:
            optimizer_kernels.update(hyper, param, regularized(hyper, param, grad, scale), moments, rate, powers)
