"""What a plan is compiled for."""

from typing import NamedTuple

from autostrategy.backend.capture.specs import Doubt, Spec


class Request(NamedTuple):
    mode: str  # "train", "eval" or "predict"
    specs: tuple[Spec, ...]  # of one micro-batch
    is_micro_batch: bool = False  # of a batch that has others
    outputs: bool = False  # whether the model's outputs are wanted, beside the loss and the fetches

    def sized(self, samples: int) -> "Request":
        specs = (s._replace(shape=(samples, *s.shape[1:])) if s.has_rows else s for s in self.specs)
        return self._replace(specs=tuple(specs))

    def undoubted(self) -> "Request":
        """Once the batch is divided, batches that differ only in their doubts share a plan."""
        return self._replace(specs=tuple(s._replace(doubt=Doubt.NONE) if s.doubt else s for s in self.specs))

    @property
    def samples(self) -> int:
        return next((spec.shape[0] for spec in self.specs if spec.has_rows), 1)
