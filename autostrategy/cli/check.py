"""`autostrategy check`."""

import sys
from typing import Annotated

import typer

from autostrategy.cli.common import BAD_INPUT, Overrides, load_strategy
from autostrategy.errors import StrategyError
from autostrategy.utils.terminal import printable


def check(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Strategy files, presets or configs to convert.")
    ],
    overrides: Overrides = None,
) -> None:
    """Validate strategy files. Needs no Paddle."""
    from autostrategy.strategy.sources import EMPTY

    failed = False
    for file in files:
        try:
            notes = load_strategy(file, overrides).notes
        except StrategyError as error:
            print(error, file=sys.stderr)
            failed = True
        else:
            print(f"{printable(file)}: ok", flush=True)
            if notes and notes[0].endswith(EMPTY):
                print(f"{printable(file)}: {EMPTY}", file=sys.stderr)
            elif notes:
                print(f"{printable(file)}: converted with notes, which `autostrategy convert` prints", file=sys.stderr)
    if failed:
        raise typer.Exit(BAD_INPUT)
