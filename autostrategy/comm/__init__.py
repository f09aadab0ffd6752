"""Communication between the ranks of a job: collectives, point-to-point links and background threads."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autostrategy.comm.environment import launched
from autostrategy.comm.errors import PeerError

if TYPE_CHECKING:
    from autostrategy.comm.group import Group
    from autostrategy.comm.job import World, world
    from autostrategy.comm.p2p import P2PChannel
    from autostrategy.comm.thread import CommThread

__all__ = ["CommThread", "Group", "P2PChannel", "PeerError", "World", "launched", "world"]

# Loaded on first use, so that asking `launched()` does not cost an import of Paddle.
_MODULES = {"Group": "group", "CommThread": "thread", "P2PChannel": "p2p", "World": "job", "world": "job"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
