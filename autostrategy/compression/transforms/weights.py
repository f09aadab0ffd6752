"""Whole weights as forward uses them, with the steps of those that are quantized."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compression.export.shrinking import Grid
from autostrategy.compression.transforms import absmax, quantize
from autostrategy.compression.transforms.records import treatment_of

_TOLERANCE = 4e-6  # of a group's largest magnitude


def effective(
    name: str, weight: Tensor, read: Callable[[str], Tensor], metadata: Mapping[str, Any], updates: int, seed: int
) -> tuple[np.ndarray, Grid | None]:
    """`read` gives the masks. A weight that is not quantized, or is blended with its unrounded self, has no grid."""
    grid, qat = None, metadata.get(absmax.KEY, {})
    if name in qat.get("weights", ()):
        weight, step = absmax.rounded_weight(tensors.cast(weight, "float32"), qat["weights"][name], qat["bits"])
        grid = Grid(qat["bits"], tensors.to_numpy(step))
    treatment = treatment_of(metadata, name)
    array = treatment.apply(name, lambda wanted: weight if wanted == name else read(wanted), updates, seed)
    if (rounding := treatment.rounding) and (groups := rounding.grid(updates)):
        if rounding.in_forward:
            grid = _spread(tensors.to_numpy(quantize.levels(weight, groups).step), groups, array.shape)
        elif grid is None:
            grid = _spread(_recovered(tensors.to_numpy(quantize.grouped(weight, groups)), groups), groups, array.shape)
    if grid and not (_error(array, grid.steps) <= _TOLERANCE * np.abs(array).max()).all():
        grid = None
    return array, grid


def _spread(steps: np.ndarray, groups: quantize.Grid, shape: tuple[int, ...]) -> Grid:
    moved = (shape[groups.axis], *shape[: groups.axis], *shape[groups.axis + 1 :])
    each = np.repeat(steps.ravel(), np.prod(shape) // groups.groups).reshape(moved)
    return Grid(groups.bits, np.moveaxis(each, 0, groups.axis))


def _error(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.abs(np.rint(values / np.where(steps == 0, 1, steps)) * steps - values)


def _recovered(rows: np.ndarray, groups: quantize.Grid) -> np.ndarray:
    """The steps of groups that were rounded in place. Their extremes are on the outermost levels, or next to them."""
    rows = rows.astype("float64")
    largest = np.abs(rows).max(1, keepdims=True)
    span, count = (
        (largest, 2 ** (groups.bits - 1)) if groups.symmetric else (np.ptp(rows, 1, keepdims=True), 2**groups.bits - 1)
    )
    candidates = np.stack([largest, span / max(count - 1, 1), span / count])
    errors = np.maximum(_error(rows, candidates).max(2, keepdims=True), _TOLERANCE / 4 * largest)
    return np.take_along_axis(candidates, errors.argmin(0)[None], 0)[0]
