"""The command line. Exit status: 0 for success, 1 for a failed run or comparison, 2 for bad input."""

import atexit
import errno
import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from autostrategy import __version__
from autostrategy.cli.common import BAD_INPUT, FAILED_RUN
from autostrategy.errors import CheckpointError, LaunchError, ModelError, StrategyError
from autostrategy.utils.terminal import printable

# Command name -> "module:function". `--help` imports them all, so they import Paddle inside the function.
COMMANDS = {
    "check": "autostrategy.cli.check:check",
    "convert": "autostrategy.cli.convert:convert",
    "dry-run": "autostrategy.cli.dry_run:dry_run",
    "train": "autostrategy.cli.train:train",
    "verify": "autostrategy.cli.verify:verify",
    "plan": "autostrategy.cli.plan:plan",
    "export": "autostrategy.cli.export:export",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command and exit with its status."""
    args = list(sys.argv[1:] if argv is None else argv)
    # Only the command that was asked for is imported, so that no other can slow `check` down.
    names = args[:1] if args and args[0] in COMMANDS else list(COMMANDS)
    if argv is None and names == ["check"]:
        # The process is short and nearly all imports; collecting garbage would add a quarter to its time.
        gc.disable()
        atexit.register(gc.freeze)
    script_args: list[str] = []
    if "--" in args and any(arg.partition("=")[0] == "--script" for arg in args[: args.index("--")]):
        args, script_args = args[: args.index("--")], args[args.index("--") + 1 :]
    try:
        _application(names)(args, prog_name="autostrategy", obj=script_args)
    except (StrategyError, ModelError, CheckpointError, LaunchError) as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
    except FloatingPointError as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(FAILED_RUN)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        print(printable(f"{error.filename}: too long for a file's name; give a shorter one"), file=sys.stderr)
        sys.exit(BAD_INPUT)


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Typer's own errors repeat the arguments. Their base class is not public in all of its versions."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = printable(error.message)
        raise


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors() if args else nullcontext():  # without arguments, the error is the help
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


def _application(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in names:
        module, function = COMMANDS[name].split(":")
        command = getattr(importlib.import_module(module), function)
        # Left to itself, the list of commands cuts their summaries off.
        app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"autostrategy {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train a one-device PaddlePaddle model across a device mesh from a strategy file."""
