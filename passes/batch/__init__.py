"""Data parallelism and gradient merge: making a graph compute its piece of the whole batch's loss."""

from . import seeds, sparse, spellings, weighting

__all__ = ["seeds", "sparse", "spellings", "weighting"]
