"""Data parallelism and gradient merge: making a graph compute a micro-batch's share of the whole batch's loss."""

from autostrategy.compiler.training.batch import decompose, seeds, sparse, split, statistics

__all__ = ["decompose", "seeds", "sparse", "split", "statistics"]
