"""What `Engine` and the trainer of `parallelize` have in common."""

from typing import Any

import numpy as np

from autostrategy.backend import modes, tensors
from autostrategy.comm import launched
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.offload import Offloading
from autostrategy.engine.saving import Saving
from autostrategy.engine.session import Session
from autostrategy.strategy import Strategy


class EngineBase(Saving, Offloading):
    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def strategy(self) -> Strategy:
        """A copy of the strategy. To train under another, make a new engine."""
        return Strategy(self._session.strategy)

    @property
    def grad_norm(self) -> float | None:
        """The last update's global gradient norm, where clipping computed one."""
        return self._session.grad_norm

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights. Every rank must call it."""
        return self._session.state_dict()

    def _dry_run(self, batch: Batch, world_size: int | None, rank: int | None, device: str | None, **show: bool) -> str:
        size = launched()[1] if world_size is None else world_size
        return DryRun(self._session, batch, size, rank, device).text(**show)

    def _returned(self, array: np.ndarray) -> Any:
        if self._session.strategy.return_numpy:
            return array
        with modes.eager():
            return tensors.from_numpy(array)
