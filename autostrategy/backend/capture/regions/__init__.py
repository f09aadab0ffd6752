"""Calls of the model's own Python that run eagerly, between compiled ops."""
