"""Running a user's script up to its first update, to get at its model, loss, optimizer and batch."""

import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError

T = TypeVar("T")


class _Done(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


def at_first_update(script: Path, args: Sequence[str], action: Callable[[Session, Batch], T]) -> T:
    """Run `script` as `python` would, and call `action` in place of its first update.

    What the script prints goes to standard error, and leaves standard output to the command.
    """
    if not script.is_file():
        raise ModelError(f"{script}: no such script; give the path of a Python file that trains with autostrategy")
    outcome: dict[str, Any] = {}
    stdout, argv, path = sys.stdout, sys.argv, list(sys.path)

    def watch(session: Session, batch: Batch) -> None:
        Session.watcher = None
        try:
            with redirect_stdout(stdout):
                outcome["result"] = action(session, batch)
        except Exception as error:
            outcome["error"] = error
        raise _Done

    Session.watcher, sys.argv = watch, [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except _Done:
        pass
    except SystemExit as stop:
        if stop.code and not outcome:
            raise
    finally:
        Session.watcher, sys.argv, sys.path[:] = None, argv, path
    if "error" in outcome:
        raise outcome["error"]
    if not outcome:
        raise ModelError(
            f"{script} ended without an update through autostrategy; it must call an Engine's fit or step, or the "
            "run of auto.parallelize"
        )
    return outcome["result"]
