"""Choosing the strategy once the first batch is known."""
