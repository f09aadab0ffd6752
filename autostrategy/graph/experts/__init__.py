"""Finding the experts of a mixture in a graph."""

from autostrategy.graph.experts.mixtures import Expert, Findings, Mixture, find_experts, names_in

__all__ = ["Expert", "Findings", "Mixture", "find_experts", "names_in"]
