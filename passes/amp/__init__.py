"""Mixed precision: casts by op lists, low-precision weights, and emulation where the device lacks the kernels."""

from . import emulation, masters, precision

__all__ = ["emulation", "masters", "precision"]
