"""Weights in the files that other tools read and write: safetensors, pdparams and indexes of either. No Paddle."""
