"""File work that succeeds or fails on all ranks alike."""

from collections.abc import Callable
from typing import Any

from autostrategy.comm import Group
from autostrategy.errors import CheckpointError


def on_all(group: Group, what: str, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result, as JSON values. If a file fails one rank, all raise its error."""
    result = problem = None
    try:
        result = work()
    except CheckpointError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{what} failed on rank {group.rank}: {error}; check the path, its rights and the free space"
    # Hosts may know one folder by different paths, so the meeting is not named after it.
    outcomes = group.exchange([result, problem], "a checkpoint's files")
    for _, problem in outcomes:
        if problem is not None:
            raise CheckpointError(problem)
    return [result for result, _ in outcomes]


def on_first(group: Group, what: str, work: Callable[[], Any]) -> Any:
    """Rank 0 does the work, and all get its result or its error."""
    return on_all(group, what, work if group.rank == 0 else lambda: None)[0]
