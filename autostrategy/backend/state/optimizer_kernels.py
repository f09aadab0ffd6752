"""Paddle's own optimizer kernels, on any range of a flat buffer."""

from collections.abc import Mapping

import paddle
from paddle import _C_ops

from autostrategy.backend import tensors
from autostrategy.backend.state.optimizers import ParamHyperparams
from autostrategy.backend.tensors import Tensor


def sum_of_squares(tensor: Tensor) -> Tensor:
    return _C_ops.squared_l2_norm(tensor).reshape([])


def update(
    hyper: ParamHyperparams,
    param: Tensor,
    grad: Tensor,
    moments: Mapping[str, Tensor],
    rate: float,
    powers: tuple[float, float],
) -> None:
    """One step in place, from a gradient that is already clipped and regularized."""
    dtype = tensors.dtype_name(param.dtype)
    lr = tensors.full([1], rate, dtype)
    if hyper.kind == "sgd":
        _C_ops.sgd_(param, lr, grad, None, False)
    elif hyper.kind == "momentum":
        _C_ops.momentum_(param, grad, moments["velocity"], lr, None, hyper.beta1, hyper.nesterov, "", 0.0, False, 1.0)
    else:
        first, second = (_C_ops.full([1], power, param.dtype, paddle.CPUPlace()) for power in powers)
        state = (moments["moment1"], moments["moment2"], moments.get("moment2_max"), first, second)
        betas = (hyper.beta1, hyper.beta2, hyper.epsilon)
        decay = (1.0, hyper.decay, hyper.decay != 0)
        _C_ops.adamw_(param, grad, lr, *state, None, None, *betas, *decay, False, 1000, False, False, hyper.amsgrad)
