"""Keeping weights and optimizer state off the device, and the profiler that counts their movements."""

from . import profiling, storage

__all__ = ["profiling", "storage"]
