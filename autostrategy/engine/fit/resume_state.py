"""Where `fit` is in the data, and all else that it needs to go on from there."""

from dataclasses import dataclass, field, fields
from typing import Any

from autostrategy.backend.state import snapshots
from autostrategy.comm import Group
from autostrategy.engine.fit.evaluation import History
from autostrategy.engine.runner import Logs


@dataclass
class ResumeState:
    epoch: int = 0
    step: int = 0  # the batches of this epoch that are done
    batch_size: int | None = None
    stopped: bool = False  # by a callback, on a validation result
    logs: Logs = field(default_factory=dict)  # of the last batch
    loss_sum: float = 0.0  # over the samples of this epoch
    samples: int = 0
    history: list[Logs] = field(default_factory=list)  # of each finished epoch
    earlier: list[list[Logs]] = field(default_factory=list)  # the histories of earlier calls with this save_dir
    metrics: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    # Generators at the "start" of the epoch and "now": one entry if all ranks agree, else one for each.
    generators: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "ResumeState":
        return cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})

    def own_generators(self, group: Group, same_data: bool) -> dict[str, Any] | None:
        """On another number of ranks, those of rank 0 will do if all ranks have the same data."""
        if len(self.generators) == group.size:
            return self.generators[group.rank]
        return self.generators[0] if len(self.generators) == 1 or (self.generators and same_data) else None


def storable(logs: Logs) -> Logs:
    """Numbers stay; fetched arrays are left out."""
    return {name: {} if isinstance(value, dict) else snapshots.plain(value) for name, value in logs.items()}


def history_of(epochs: list[Logs]) -> History:
    history = History()
    for epoch, logs in enumerate(epochs):
        history.record(epoch, logs)
    return history
