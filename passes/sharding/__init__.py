"""ZeRO: optimizer state, gradients and parameters divided over the data-parallel ranks."""

from . import gathers, storage

__all__ = ["gathers", "storage"]
