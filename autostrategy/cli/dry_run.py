"""`autostrategy dry-run`"""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autostrategy import limits
from autostrategy.cli.common import ClusterName, Device, Overrides, fewest_ranks, load_strategy, within
from autostrategy.cli.subject import DEFAULT_MODEL, BatchSize, ModelName, Script, SeqLen, StrategyFile, Subject
from autostrategy.models import recipe

if TYPE_CHECKING:
    from autostrategy.engine.batch import Batch
    from autostrategy.engine.session import Session


def dry_run(
    context: typer.Context,
    file: StrategyFile,
    world_size: Annotated[
        int | None,
        typer.Option(
            min=1, callback=within(limits.RANKS), help="The number of ranks. [the fewest that the mesh needs]"
        ),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(min=0, help="The rank to show. [0, with estimates for the others]")
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show the lines that each pass changed.")] = False,
    pir: Annotated[bool, typer.Option("--pir", help="Show the PIR programs that Paddle's executor runs.")] = False,
    fold: Annotated[
        bool | None,
        typer.Option("--fold/--no-fold", help="Show repeated blocks once, or every line. [fold on a terminal]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the passes and estimates as one object.")] = False,
    html: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Also write a report, as one self-contained page.")
    ] = None,
    device: Device = None,
    cluster: ClusterName = None,
    model: ModelName = None,
    script: Script = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    overrides: Overrides = None,
) -> None:
    """Print the rewritten program, what each pass changed, and each rank's memory, traffic and bubble."""
    strategy = load_strategy(file, overrides, cluster=cluster)
    if as_json and (diff or pir):
        raise typer.BadParameter("it prints figures only; leave out --diff and --pir", param_hint="--json")
    if as_json and fold:
        raise typer.BadParameter("it prints figures only; leave out --fold", param_hint="--json")
    is_folded = sys.stdout.isatty() if fold is None else fold
    page = None if html is None else _destination(html, inputs=[file, script, cluster, model and recipe(model).name])

    def show(session: "Session", batch: "Batch") -> str:
        from autostrategy.engine import dry_run_text
        from autostrategy.engine.dry_run import DryRun

        run = DryRun(session, batch, world_size or fewest_ranks(strategy), rank, device)
        # Values are numbered as they are first shown, so the text comes first and is the same with or without a page.
        text = json.dumps(run.to_json(), indent=2) if as_json else dry_run_text.text(run, diff, pir, is_folded)
        if page is not None:
            from autostrategy.report import render

            name = script.name if script else model or DEFAULT_MODEL
            _write(page, render(run, f"{name} with {Path(file).name}"))
        return text

    print(Subject(model, script, context.obj, batch_size, seq_len).use(strategy, show))


def _destination(name: str, inputs: list[str | Path | None]) -> Path:
    """Checked now, as compiling may take minutes; and absolute, as the user's script may change directory."""
    path = Path(os.path.expanduser(name)).absolute()
    try:
        if path.is_dir() or name.endswith(os.sep):
            raise _refusal(path, "it names a folder")
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
        elif any(other and os.path.exists(other) and path.samefile(other) for other in inputs):
            raise _refusal(path, "this command reads it")
        elif not os.access(path, os.W_OK):
            raise _refusal(path, "it is read-only")
    except FileNotFoundError:
        raise _refusal(path, "there is no such folder") from None
    except OSError as error:
        raise _refusal(path, error.strerror) from None
    return path


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise _refusal(path, error.strerror) from None


def _refusal(path: Path, cause: str | None) -> typer.BadParameter:
    return typer.BadParameter(f"cannot write {path}: {cause}; choose another file", param_hint="--html")
