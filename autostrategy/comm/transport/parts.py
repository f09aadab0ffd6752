"""The parts of an all-to-all on the host. Member i sends `sizes[i, j]` elements to member j."""

import numpy as np
import paddle

from autostrategy.backend import process_groups


def parts_of(
    out: paddle.Tensor, flat: paddle.Tensor, sizes: np.ndarray, rank: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The bytes that leave for each member, and the room for those of each. The rank's own part is filled in."""
    leaving, arriving = (
        np.split(process_groups.as_bytes(tensor), np.cumsum(counts[:-1]) * tensor.element_size())
        for tensor, counts in ((flat, sizes[rank]), (out, sizes[:, rank]))
    )
    arriving[rank][:] = leaving[rank]
    return leaving, arriving


def longest_parts(sizes: np.ndarray) -> np.ndarray:
    """Of those that each member sends to another."""
    return np.asarray(np.where(np.eye(len(sizes), dtype=bool), 0, sizes).max(1))
