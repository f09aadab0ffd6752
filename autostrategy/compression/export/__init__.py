"""A smaller model with the same outputs: dead features are cut, and quantized weights become integers."""

from autostrategy.compression.export.shrinking import Grid, Shrunk, shrink
from autostrategy.compression.export.summary import table

__all__ = ["Grid", "Shrunk", "shrink", "table"]
