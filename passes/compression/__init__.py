"""Compression training: layer reduction, pruning and quantization."""

from . import activations, layers, weights

__all__ = ["activations", "layers", "weights"]
