"""A checkpoint's weights as one ordinary file, under the keys of the model's state_dict()."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from autostrategy.checkpoint import manifest, rotation, shards
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.errors import CheckpointError

Read = Callable[[Checkpoint, str], np.ndarray]


def _safetensors(checkpoint: Checkpoint, file: IO[bytes], read: Read) -> None:
    described = [(key, *checkpoint.describe(name)) for key, name in checkpoint.manifest["keys"].items()]
    for key, dtype, _ in described:
        if dtype not in shards.CODES:
            raise CheckpointError(f"{key} is {dtype}, which safetensors lacks; export to a .pdparams file")
    # Wide types go first, which keeps every tensor aligned for readers that map the file.
    described.sort(key=lambda item: -shards.storage(item[1]).itemsize)
    file.write(shards.header(described, {"format": "np"}))
    for key, _, _ in described:
        file.write(shards.raw(read(checkpoint, checkpoint.manifest["keys"][key])))


def _pdparams(checkpoint: Checkpoint, file: IO[bytes], read: Read) -> None:
    keys = checkpoint.manifest["keys"]
    arrays = {name: read(checkpoint, name) for name in set(keys.values())}
    pickle.dump({key: arrays[name] for key, name in keys.items()}, file, protocol=4)


_WRITERS = {".safetensors": _safetensors, ".pdparams": _pdparams}


def export(path: Path, out: Path, read: Read = Checkpoint.read) -> Checkpoint:
    """Returns the checkpoint that `path` turned out to mean."""
    if out.suffix not in _WRITERS:
        raise CheckpointError(f"{out}: the name must end in {' or '.join(_WRITERS)}, which chooses the format")
    try:
        checkpoint = Checkpoint(rotation.find(path))
        checkpoint.check_complete()
        out.parent.mkdir(parents=True, exist_ok=True)
        with manifest.replacing(out) as file:
            _WRITERS[out.suffix](checkpoint, file, read)
    except OSError as error:
        raise CheckpointError(f"cannot export {path} to {out}: {error}; check the paths and the free space") from None
    return checkpoint
