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

# It waits for the first update. Like sys.argv it is the whole process's, since a script may train on any thread.
_watcher: Callable[[Session, Batch], None] | None = None


def is_watched() -> bool:
    """Whether a command is running the script only to get at its model."""
    return _watcher is not None


def own_strategy(strategy: object) -> object:
    """The strategy that a script passes, or none where a command brings its own."""
    return None if is_watched() else strategy


def before_update(session: Session, batch: Batch) -> None:
    """Does not return in a watched script."""
    if _watcher is not None:
        _watcher(session, batch)


class _Done(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


def at_first_update(script: Path, args: Sequence[str], action: Callable[[Session, Batch], T]) -> T:
    """Run `script` as `python` would, and call `action` in place of its first update.

    What the script prints goes to standard error, and leaves standard output to the command.
    """
    global _watcher
    if not script.is_file():
        raise ModelError(f"{script}: no such script; give the path of a Python file that trains with autostrategy")
    outcome: dict[str, Any] = {}
    stdout, argv, path = sys.stdout, sys.argv, list(sys.path)

    def watch(session: Session, batch: Batch) -> None:
        global _watcher
        _watcher = None
        try:
            with redirect_stdout(stdout):
                outcome["result"] = action(session, batch)
        except Exception as error:
            outcome["error"] = error
        raise _Done

    _watcher, sys.argv = watch, [str(script), *args]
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
        _watcher, sys.argv, sys.path[:] = None, argv, path
    if "error" in outcome:
        raise outcome["error"]
    if not outcome:
        raise ModelError(
            f"{script} ended without an update through autostrategy; it must call an Engine's fit or step, or the "
            "run of auto.parallelize"
        )
    return outcome["result"]
