"""A checkpoint's weights as ordinary files, under the keys of the model's state_dict()."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from autostrategy.checkpoint import rotation
from autostrategy.checkpoint.bases import refuse_to_replace
from autostrategy.checkpoint.plain.writing import Export, ExportOptions
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.errors import CheckpointError

Read = Callable[[Checkpoint, str], np.ndarray]


def export(
    path: Path,
    out: Path,
    read: Read = Checkpoint.read,
    options: ExportOptions | None = None,
    bases: Sequence[Path] = (),
) -> tuple[Checkpoint, int]:
    """Returns the checkpoint that `path` turned out to mean, and the number of tensors that were written."""
    options = options or ExportOptions()
    try:
        checkpoint = Checkpoint(rotation.find(path), bases=bases)
        checkpoint.check_complete()
        keys, trained = checkpoint.manifest["keys"], checkpoint.manifest.get("trained")
        if options.trainable_only and trained is None:
            raise CheckpointError(
                f"{checkpoint.folder} does not record which weights were trained; load it, and call "
                "engine.export(..., trainable_only=True)"
            )
        described = {name: checkpoint.describe(name) for name in keys.values()}
        planned = Export(out, keys, described, set(trained or ()).__contains__, options)
        refuse_to_replace(planned.replaced(), checkpoint.base_files)
        planned.write(read(checkpoint, name) for name in planned.names)
    except OSError as error:
        raise CheckpointError(f"cannot export {path} to {out}: {error}; check the paths and the free space") from None
    return checkpoint, len(planned.items)
