"""Checkpoints that any layout can load. docs/checkpoints.md describes the format.

Start at `save`, `load` and `export`. `manifest`, `shards`, `bases`, `reader`, `rotation`, `weights_file` and `plain`
deal with files alone and need no Paddle.
"""
