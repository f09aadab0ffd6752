"""Paddle's own optimizer kernels, on any range of a flat buffer."""

from collections.abc import Mapping

import paddle
from paddle import _C_ops

from autostrategy.backend import tensors
from autostrategy.backend.state.optimizers import Rule
from autostrategy.backend.tensors import Tensor


def sum_of_squares(tensor: Tensor) -> Tensor:
    return _C_ops.squared_l2_norm(tensor).reshape([])


def update(
    rule: Rule,
    param: Tensor,
    grad: Tensor,
    moments: Mapping[str, Tensor],
    rate: float,
    powers: tuple[float, float],
) -> None:
    """One step in place, from a gradient that is already clipped and regularised."""
    dtype = tensors.dtype_name(param.dtype)
    lr = tensors.full([1], rate, dtype)
    if rule.kind == "sgd":
        _C_ops.sgd_(param, lr, grad, None, False)
    elif rule.kind == "momentum":
        _C_ops.momentum_(param, grad, moments["velocity"], lr, None, rule.beta1, rule.nesterov, "", 0.0, False, 1.0)
    else:
        first, second = (_C_ops.full([1], power, param.dtype, paddle.CPUPlace()) for power in powers)
        state = (moments["moment1"], moments["moment2"], moments.get("moment2_max"), first, second)
        betas = (rule.beta1, rule.beta2, rule.epsilon)
        decay = (1.0, rule.decay, rule.decay != 0)
        _C_ops.adamw_(param, grad, lr, *state, None, None, *betas, *decay, False, 1000, False, False, rule.amsgrad)
