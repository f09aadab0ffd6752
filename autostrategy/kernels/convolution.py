"""Convolutions of [batch, channels, height, width] images, each by the method that suits its shapes and types."""

from __future__ import annotations

from typing import Any

import numpy as np

from autostrategy.kernels import onednn_convolution, unfolding, winograd
from autostrategy.kernels.blas import is_native
from autostrategy.kernels.windows import Window


def _method(x: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window, *factors: np.ndarray) -> Any:
    if is_native(*(factor.dtype for factor in factors)) and onednn_convolution.suits(x, w, y, window):
        return onednn_convolution
    return winograd if winograd.suits(x, w, y, window) else unfolding


def convolution(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    _method(x, w, out, window, x, w).convolution(out, x, w, window)


def convolution_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    _method(dx, w, dy, window, dy, w).convolution_input_grad(dx, dy, w, window)


def convolution_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    """dw = beta * dw + the gradient. With beta 0, `dw` is not read."""
    _method(x, dw, dy, window, x, dy).convolution_weight_grad(dw, x, dy, window, beta)
