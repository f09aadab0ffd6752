"""Counting and timing what a rank does."""
