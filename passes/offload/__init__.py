"""Keeping weights and optimizer state off the device."""

from . import storage

__all__ = ["storage"]
