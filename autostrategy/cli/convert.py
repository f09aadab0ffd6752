"""`autostrategy convert`."""

import sys
from typing import Annotated

import typer

from autostrategy.cli.common import Overrides, load_strategy
from autostrategy.utils.terminal import printable

_FORMATS = (
    "A config of DeepSpeed, Accelerate, gpt-neox, PaddleFleetX, PaddleNLP, PaddleFormers, ERNIEKit, PaddleClas, "
    "PaddleOCR or PaddleDetection."
)


def convert(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_FORMATS)],
    overrides: Overrides = None,
) -> None:
    """Print another tool's config as a strategy file. Notes go to standard error. Needs no Paddle."""
    strategy = load_strategy(file, overrides)
    print(strategy.to_yaml(), end="", flush=True)
    if not strategy.notes and not strategy.changed():
        print(f"note: {printable(file)}: sets nothing, so this is the default strategy", file=sys.stderr)
    for note in strategy.notes:
        print(f"note: {note}", file=sys.stderr)
