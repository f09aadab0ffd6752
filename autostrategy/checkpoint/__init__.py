"""Checkpoints that any layout can load. docs/checkpoints.md describes the format.

Start at `save` and `load`. `manifest`, `shards`, `reader`, `rotation` and `weights_file` deal with files alone and
need no Paddle.
"""
