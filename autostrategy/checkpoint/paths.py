"""The paths that users give to save, load and fit."""

import os
from pathlib import Path

from autostrategy.errors import CheckpointError


def as_path(path: object, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"{argument} is {path!r}; pass a name such as 'output/model'")
    return Path(path).expanduser()
