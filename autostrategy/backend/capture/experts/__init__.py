"""Tracing a mixture so that the graph has all of its experts, whichever the example's tokens choose."""
