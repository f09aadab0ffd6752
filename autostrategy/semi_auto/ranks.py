"""The ranks of the launch, with or without `init_parallel_env`."""

import logging
from functools import cache
from typing import Any

import paddle

from autostrategy.comm import Group, launched, world
from autostrategy.utils.terminal import printable


def get_rank(group: Any = None) -> int:
    """This process's rank in the job, or in one of Paddle's groups."""
    return launched()[0] if group is None else int(paddle.distributed.get_rank(group))


def get_world_size(group: Any = None) -> int:
    """The number of ranks in the job, or in one of Paddle's groups."""
    return launched()[1] if group is None else int(paddle.distributed.get_world_size(group))


def barrier(group: Any = None) -> None:
    """Wait for all ranks of the job, or of one of Paddle's groups."""
    if group is None:
        everyone().barrier("dist.barrier")
    else:
        paddle.distributed.barrier(group)


def everyone() -> Group:
    return world().group(tuple(range(world().size)))


@cache
def note(text: str) -> None:
    """Tell the user once, from rank 0, where there is no session to do it."""
    if get_rank() == 0:
        logging.getLogger("autostrategy").warning("autostrategy: %s", printable(text))
