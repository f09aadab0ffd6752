"""Quantization-aware training."""

from . import training

__all__ = ["training"]
