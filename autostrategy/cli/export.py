"""`autostrategy export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autostrategy.utils.terminal import printable


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or fit's save_dir for the newest in it.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .safetensors or .pdparams file.")],
) -> None:
    """Write a checkpoint's weights, whole, as a file that the model loads."""
    from autostrategy.checkpoint import weights_file

    found = weights_file.export(checkpoint, out, _weight)
    tensors, updates = len(found.manifest["keys"]), found.manifest["counters"]["updates"]
    print(printable(f"{out}: {tensors} tensors from {found.folder}, after {updates} updates"))


def _weight(checkpoint: Any, name: str) -> Any:
    if checkpoint.manifest["counters"]["metadata"].keys().isdisjoint(("compression", "qat")):
        return checkpoint.read(name)
    from autostrategy.checkpoint.compressed import (
        effective_weight,  # only a compressed checkpoint needs Paddle
    )

    return effective_weight(checkpoint, name)
