"""The recurrence of one direction of an LSTM layer, over [steps, batch, features] arrays.

The four gates lie side by side in Paddle's order: input, forget, candidate, output. Threads take samples.
The cells and the gates that are kept for backward are float32.
"""

from __future__ import annotations

import numpy as np

from autostrategy.kernels.blas import gemm
from autostrategy.kernels.casts import as_type, summing
from autostrategy.kernels.elementary import sigmoid
from autostrategy.kernels.jit.declare import In2, Out2, Part, Work, inline, kernel
from autostrategy.kernels.jit.vector import LANES, Pointer, Vector, at, load, store
from autostrategy.kernels.threads import split
from autostrategy.kernels.tiles import pack, pack_transposed, product
from autostrategy.kernels.views import rows, shaped


def lstm(
    y: np.ndarray,
    last_cell: np.ndarray,
    cells: np.ndarray,
    gates: np.ndarray,
    given: np.ndarray,
    hidden: np.ndarray,
    cell: np.ndarray,
    w: np.ndarray,
    reverse: bool,
) -> None:
    """`given` is the input's share of the gates, `hidden` and `cell` the first state, and `w` [4 * size, size]."""
    steps, batch, size = y.shape
    state = [as_type(shaped(each, batch, size)) for each in (hidden, cell)]
    wide = [shaped(each, steps * batch, 4 * size) for each in (gates, given)]
    with summing(y) as states:  # each step multiplies the one before
        arrays = *rows(states, cells), *wide, *state, shaped(w, 4 * size, size)
        _lstm(*arrays, _panels(w), split(batch, gates.size * size // 16), reverse)
    last_cell[...] = cells[0 if reverse else -1]


def lstm_grad(
    dgates: np.ndarray,
    dhidden: np.ndarray,
    dcell: np.ndarray,
    cells: np.ndarray,
    gates: np.ndarray,
    cell: np.ndarray,
    w: np.ndarray,
    dy: np.ndarray | None,
    dlast_cell: np.ndarray | None,
    reverse: bool,
) -> None:
    steps, batch, size = cells.shape
    with summing(dgates) as dgates, summing(dhidden) as dhidden, summing(dcell) as dcell:
        dhidden[...], dcell[...] = 0, 0 if dlast_cell is None else dlast_cell
        state = [shaped(each, batch, size) for each in (dhidden, dcell, as_type(cell))]
        wide = [shaped(each, steps * batch, 4 * size) for each in (dgates, gates)]
        arrays = *wide, *state, *rows(cells, np.zeros_like(cells) if dy is None else dy), shaped(w, 4 * size, size)
        _lstm_grad(*arrays, _panels(w), split(batch, gates.size * size // 16), reverse)


def lstm_weight_grad(
    dw: np.ndarray, dgates: np.ndarray, y: np.ndarray, hidden: np.ndarray, reverse: bool, beta: float = 0.0
) -> None:
    first, later, earlier = (-1, slice(-1), slice(1, None)) if reverse else (0, slice(1, None), slice(-1))
    with summing(dw, bool(beta)) as sums:
        gemm(sums, dgates[first], hidden, trans_a=True, beta=beta)
        gemm(sums, rows(dgates[later])[0], rows(y[earlier])[0], trans_a=True, beta=1.0)


def _panels(w: np.ndarray) -> int:
    return (len(w) + LANES) * (w.shape[1] + LANES)


@inline
def _tanh(x: Vector) -> Vector:
    share, rest = sigmoid(x + x)
    return share - rest


@inline
def _gate(gates: Pointer, index: int, j: int, size: int) -> Vector:
    return load(at(gates, index * size), j, size)


@kernel
def _lstm(
    y: Out2,
    cells: Out2,
    gates: Out2,
    given: In2,
    hidden: In2,
    cell: In2,
    w: In2,
    panels: Work,
    part: Part,
    reverse: bool,
) -> None:
    (batch, size), (start, stop, _) = hidden.shape, part
    pack_transposed(panels, at(w, 0), size, size, 4 * size)
    h, c = at(hidden, start * size), at(cell, start * size)
    for step in range(0, len(y), batch):
        first = ((len(y) - batch - step if reverse else step) + start) * size
        sizes = (stop - start, 4 * size, size)
        product((at(gates, 4 * first), 4 * size), (h, size, 1), (panels, size), sizes, 0)
        for row in range(0, (stop - start) * size, size):
            own, other = at(gates, 4 * (first + row)), at(given, 4 * (first + row))
            for j in range(0, size, LANES):
                admit = sigmoid(_gate(own, 0, j, size) + _gate(other, 0, j, size))[0]
                keep = sigmoid(_gate(own, 1, j, size) + _gate(other, 1, j, size))[0]
                candidate = _tanh(_gate(own, 2, j, size) + _gate(other, 2, j, size))
                emit = sigmoid(_gate(own, 3, j, size) + _gate(other, 3, j, size))[0]
                state = keep * load(at(c, row), j, size) + admit * candidate
                store(own, j, size, admit)
                store(at(own, size), j, size, keep)
                store(at(own, 2 * size), j, size, candidate)
                store(at(own, 3 * size), j, size, emit)
                store(at(cells, first + row), j, size, state)
                store(at(y, first + row), j, size, emit * _tanh(state))
        h, c = at(y, first), at(cells, first)


@kernel
def _lstm_grad(
    dgates: Out2,
    gates: In2,
    dhidden: Out2,
    dcell: Out2,
    cell: In2,
    cells: In2,
    dy: In2,
    w: In2,
    panels: Work,
    part: Part,
    reverse: bool,
) -> None:
    (batch, size), (start, stop, _) = cell.shape, part
    pack(panels, at(w, 0), size, 4 * size, size)
    dh, dc = at(dhidden, start * size), at(dcell, start * size)
    for step in range(len(dy) - batch, -1, -batch):
        first = ((len(dy) - batch - step if reverse else step) + start) * size
        earlier = at(cells, first + (batch if reverse else -batch) * size) if step else at(cell, start * size)
        for row in range(0, (stop - start) * size, size):
            own, grads = at(gates, 4 * (first + row)), at(dgates, 4 * (first + row))
            for j in range(0, size, LANES):
                admit, keep = _gate(own, 0, j, size), _gate(own, 1, j, size)
                candidate, emit = _gate(own, 2, j, size), _gate(own, 3, j, size)
                squashed = _tanh(load(at(cells, first + row), j, size))
                outer = load(at(dh, row), j, size) + load(at(dy, first + row), j, size)
                inner = load(at(dc, row), j, size) + outer * emit * (1 - squashed * squashed)
                store(grads, j, size, inner * candidate * admit * (1 - admit))
                store(at(grads, size), j, size, inner * load(at(earlier, row), j, size) * keep * (1 - keep))
                store(at(grads, 2 * size), j, size, inner * admit * (1 - candidate * candidate))
                store(at(grads, 3 * size), j, size, outer * squashed * emit * (1 - emit))
                store(at(dc, row), j, size, inner * keep)
        left, sizes = (at(dgates, 4 * first), 4 * size, 1), (stop - start, size, 4 * size)
        product((dh, size), left, (panels, 4 * size), sizes, 0)
