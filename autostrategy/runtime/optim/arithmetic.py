"""The arithmetic of an update on one range of a weight, with Paddle's kernels."""

from collections.abc import Mapping

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.state import optimizer_kernels
from autostrategy.backend.state.optimizers import Rule
from autostrategy.backend.tensors import Tensor
from autostrategy.graph.dtypes import widened

Powers = tuple[float, float]


def advanced(powers: Powers, rule: Rule) -> Powers:
    """Those of the next update, rounded as Paddle's own float32 accumulators are."""
    first, second = np.array(powers, "float32") * np.array([rule.beta1, rule.beta2], "float32")
    return float(first), float(second)


def wide(tensor: Tensor) -> Tensor:
    return tensors.cast(tensor, widened(tensors.dtype_name(tensor.dtype)))


def clipped(rule: Rule, grad: Tensor, scale: float) -> Tensor:
    """`scale` undoes the loss scale and clips by norm."""
    grad = wide(grad) if scale == 1 else wide(grad) * scale
    if rule.clip and rule.clip.kind == "value":
        return paddle.clip(grad, rule.clip.low, rule.clip.limit)
    return grad


def regularised(rule: Rule, param: Tensor, grad: Tensor, scale: float) -> Tensor:
    grad = clipped(rule, grad, scale)
    if rule.l1:
        grad = grad + paddle.sign(param) * rule.l1
    if rule.rescale != 1:
        grad = grad * rule.rescale
    return grad + param * rule.l2 if rule.l2 else grad


def lamb_moments(rule: Rule, grad: Tensor, moments: Mapping[str, Tensor]) -> None:
    moments["moment1"].scale_(rule.beta1).add_(grad * (1 - rule.beta1))
    moments["moment2"].scale_(rule.beta2).add_(grad * grad * (1 - rule.beta2))


def lamb_direction(rule: Rule, param: Tensor, moments: Mapping[str, Tensor], powers: Powers) -> Tensor:
    root = paddle.sqrt(moments["moment2"] / (1 - powers[1]))
    return moments["moment1"] / (1 - powers[0]) / (root + rule.epsilon) + param * rule.decay


class Arithmetic:
    """A fusion replaces this with a subclass."""

    def sums_of_squares(self, parts: list[Tensor]) -> list[float]:
        return paddle.stack([optimizer_kernels.sum_of_squares(wide(part)).astype("float64") for part in parts]).tolist()

    def update(
        self,
        rule: Rule,
        param: Tensor,
        grad: Tensor,
        moments: Mapping[str, Tensor],
        scale: float,
        rate: float,
        powers: Powers,
    ) -> None:
        """In place. For Lamb the moments are up to date, and `rate` includes the trust ratio."""
        if rule.kind == "lamb":
            param.subtract_(lamb_direction(rule, param, moments, powers) * rate)
        else:
            optimizer_kernels.update(rule, param, regularised(rule, param, grad, scale), moments, rate, powers)
