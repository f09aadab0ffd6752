"""Multiplying each plane of an image by a number, as squeeze-and-excite does. Fewer numbers than planes repeat."""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.casts import as_type
from autostrategy.kernels.jit.declare import In1, In2, Out1, Out2, kernel
from autostrategy.kernels.jit.vector import LANES, at, load, store
from autostrategy.kernels.row_steps import dot
from autostrategy.kernels.threads import by_rows
from autostrategy.kernels.views import planes


def gate(out: np.ndarray, x: np.ndarray, factors: np.ndarray) -> None:
    by_rows(_gate, [*planes(out, x), np.tile(as_type(factors).ravel(), len(x) * x.shape[1] // factors.size)])


def gate_grad(dfactors: np.ndarray, x: np.ndarray, dy: np.ndarray) -> None:
    sums = np.empty(len(x) * x.shape[1], np.float32)
    by_rows(_plane_products, [sums, *planes(x, dy)])
    with np.errstate(all="ignore"):
        dfactors[...] = sums.reshape(-1, *dfactors.shape).sum(0, np.float64)


@kernel
def _gate(out: Out2, x: In2, factors: In1) -> None:
    count, n = x.shape
    for plane in range(count):
        for i in range(plane * n, (plane + 1) * n, LANES):  # the next plane overwrites what reaches into it
            store(out, i, x.size, load(x, i, x.size) * factors[plane])


@kernel
def _plane_products(sums: Out1, x: In2, dy: In2) -> None:
    count, n = x.shape
    for plane in range(count):
        sums[plane] = dot(at(x, plane * n), at(dy, plane * n), n)
