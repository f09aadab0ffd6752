"""Rounding and masking tensors. Training and the export share these."""
