"""Context parallelism: each cp rank computes some positions of every sequence."""

from . import regather, splitting

__all__ = ["regather", "splitting"]
