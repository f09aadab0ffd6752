"""The arrays of the whole batch, for the ops that every micro-batch runs on all samples."""

from collections.abc import Collection, Sequence

import numpy as np

from autostrategy.backend.capture.specs import Kind
from autostrategy.comm import Group
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.engine.batch import Batch
from autostrategy.errors import ModelError


def leaves_fed(batch: Batch, numbers: Collection[int]) -> list[int]:
    """The leaves from which the feeds of these numbers come."""
    plain = [index for index, spec in enumerate(batch.specs) if spec.kind in (Kind.ARRAY, Kind.ENCODED)]
    ragged = [index for index, spec in enumerate(batch.specs) if spec.kind is Kind.RAGGED]
    found = [plain[number] for number in sorted(numbers) if number < len(plain)]
    return found + ragged * (len(found) < len(numbers))


def gathered(batch: Batch, leaves: Collection[int], ranks: Group, samples: int) -> Batch:
    """From each rank's share. The other leaves have the whole batch's length, but not its values."""
    arrays = []
    for index, (name, array, spec) in enumerate(zip(batch.names, batch.arrays, batch.specs)):
        if spec.has_rows and index in leaves:
            own = list(array) if spec.kind is Kind.RAGGED else [array]
            parts = [part for rank in ranks.gather_arrays(own, f"the gather of {name}") for part in rank]
            array = _joined(name, spec.kind, parts)
        elif spec.has_rows:
            array = np.broadcast_to(array[:1], (samples, *array.shape[1:]))
        arrays.append(array)
    return batch.holding(arrays)


def _joined(name: str, kind: Kind, parts: list[np.ndarray]) -> np.ndarray:
    if kind is Kind.RAGGED:
        return np.fromiter(parts, object, len(parts))
    if kind is Kind.ENCODED:
        width = max(part.shape[1] for part in parts)
        parts = [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ModelError(
            f"the model needs {name} of the whole batch, but its shape differs between the ranks; pad all ranks' "
            "batches alike, or set whole_batch_loss: false"
        )
    return np.concatenate(parts)


def feeds_of_group(
    batch: Batch, micro_batches: Sequence[Sequence[MicroBatch]], group: tuple[int, int]
) -> list[np.ndarray]:
    real = [micro_batch for row in micro_batches for micro_batch in row if micro_batch.real]
    is_member = np.repeat([each.group == group for each in real], [each.size for each in real])
    if is_member.all():
        return batch.feeds
    size = next(each.whole for row in micro_batches for each in row if each.group == group)
    return batch.take(np.flatnonzero(is_member) if is_member.any() else np.arange(size)).feeds
