"""`autostrategy export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autostrategy.errors import CheckpointError
from autostrategy.graph.storage import EMA
from autostrategy.utils.terminal import printable


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or fit's save_dir for the newest in it.")
    ],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .safetensors or .pdparams file, or a folder for shards.")
    ],
    rename: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN=TEXT", help="Replace a regular expression in the keys.")
    ] = None,
    transpose: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Transpose the matrices whose keys match.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Convert floats, as to bfloat16. [as saved]")] = None,
    trainable_only: Annotated[bool, typer.Option("--trainable-only", help="Leave out what was not trained.")] = False,
    ema: Annotated[bool, typer.Option("--ema", help="Write the moving averages of the weights.")] = False,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Of the shards in a folder.")] = "5GB",
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=TEXT", help="An entry for each safetensors header.")
    ] = None,
    base: Annotated[
        list[Path] | None, typer.Option(help="Where the checkpoint's frozen weights are, if they have moved.")
    ] = None,
) -> None:
    """Write a checkpoint's weights, whole, as files that the model loads."""
    from autostrategy.checkpoint import weights_file
    from autostrategy.checkpoint.plain.writing import ExportOptions

    options = ExportOptions(
        rename=_pairs(rename, "--rename"),
        transpose=transpose,
        dtype=dtype,
        trainable_only=trainable_only,
        max_shard_size=max_shard_size,
        metadata=_pairs(metadata, "--metadata"),
    )
    found, tensors = weights_file.export(checkpoint, out, _average if ema else _weight, options, base or ())
    print(
        printable(
            f"{out}: {tensors} tensors from {found.folder}, after {found.manifest['counters']['updates']} updates"
        )
    )


def _pairs(given: list[str] | None, flag: str) -> dict[str, str]:
    """The last = divides, since a pattern may have one of its own."""
    if bad := [text for text in given or () if "=" not in text]:
        raise CheckpointError(f"{flag} {bad[0]} has no =; write it as {flag} LEFT=RIGHT")
    return {left: right for left, _, right in (text.rpartition("=") for text in given or ())}


def _weight(checkpoint: Any, name: str) -> Any:
    if checkpoint.manifest["counters"]["metadata"].keys().isdisjoint(("compression", "qat")):
        return checkpoint.read(name)
    from autostrategy.checkpoint.compressed import (
        effective_weight,  # only a compressed checkpoint needs Paddle
    )

    return effective_weight(checkpoint, name)


def _average(checkpoint: Any, name: str) -> Any:
    records = checkpoint.manifest["counters"]["metadata"]
    if EMA not in records:
        raise CheckpointError(f"{checkpoint.folder} has no averages; train with ema.enable, or leave out --ema")
    if not records.keys().isdisjoint(("compression", "qat")):
        raise CheckpointError(f"{checkpoint.folder} is compressed; load it, and export within engine.ema_weights()")
    slot = EMA if EMA in checkpoint.slots(name) else "param"
    return checkpoint.read(name, slot).astype(checkpoint.describe(name)[0])
