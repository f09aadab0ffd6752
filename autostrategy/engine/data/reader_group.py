"""The ranks that need the same batches, and so can divide the reading."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autostrategy.comm import Group
from autostrategy.engine.batch import Batch
from autostrategy.engine.data import rows, samples
from autostrategy.engine.session import Session


class ReaderGroup:
    def __init__(self, session: Session, may_keep_rows: bool) -> None:
        """Without `may_keep_rows`, the user sees the batches, so each must arrive whole."""
        self._session, self.may_keep_rows, self.note = session, may_keep_rows, session.note
        self.everyone = session.axes.group("world")

    @property
    def data_parallel(self) -> Group:
        return self._session.axes.group("dp")

    @property
    def has_shares(self) -> bool:
        """The planner needs a whole batch, and may then choose another mesh."""
        return self._session.is_mesh_final and self._session.axes.mesh.dp > 1

    def assignment(self, count: int, probe: bool) -> rows.Assignment | None:
        return rows.assignment(self._session.axes, count, probe) if self.has_shares else None

    def exchange(self, report: Any) -> list[Any]:
        return self.everyone.exchange(report, "the reading of a batch")

    def arrays_from(self, rank: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        own = arrays if self.everyone.rank == rank else ()
        return self.everyone.gather_arrays(own, "the broadcast of a batch")[rank]

    def from_rank(self, rank: int, batch: Batch) -> Batch:
        own = batch.arrays if self.everyone.rank == rank else ()
        return batch.holding(samples.gathered_columns(self.everyone, own, "the broadcast of a batch")[rank])
