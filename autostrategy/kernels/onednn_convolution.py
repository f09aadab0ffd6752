"""oneDNN's convolutions, with their arrays converted to and from the layouts of its choice. Threads take samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

import numpy as np

from autostrategy.kernels import onednn
from autostrategy.kernels.casts import summing
from autostrategy.kernels.jit.parts import Split
from autostrategy.kernels.onednn import RESULT, SOURCE, WEIGHTS, Primitive, create, engine, sizes
from autostrategy.kernels.threads import split, spread
from autostrategy.kernels.update import add_into
from autostrategy.kernels.views import address, shaped, writable
from autostrategy.kernels.windows import Window

# The numbers of dnnl_types.h.
_ANY_LAYOUT, _DIRECT, _TRAINING, _SOURCE_GRAD, _RESULT_GRAD, _WEIGHTS_GRAD = 1, 1, 64, 129, 145, 161
# For each of the three products, the roles of the image, the filters and the result, and which of them is written.
_PRODUCTS = {
    "forward": ((SOURCE, WEIGHTS, RESULT), 2),
    "backward_data": ((_SOURCE_GRAD, WEIGHTS, _RESULT_GRAD), 0),
    "backward_weights": ((SOURCE, _WEIGHTS_GRAD, _RESULT_GRAD), 1),
}
_LEAST_REUSE = 128  # multiplies for each element that is converted

Kind = tuple[tuple[int, ...], np.dtype]


def suits(x: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window) -> bool:
    if w.shape[1] != x.shape[1] or not all(map(onednn.takes, (x.dtype, w.dtype, y.dtype))):
        return False
    paddings = zip((*window.before, *_after(x.shape, w.shape, y.shape, window)), w.shape[2:] * 2)
    is_plain = window.dilations == (1, 1) and all(padding < taps for padding, taps in paddings)
    return is_plain and y.size * w[0].size >= _LEAST_REUSE * (x.size + w.size + y.size)


def convolution(out: np.ndarray, x: np.ndarray, w: np.ndarray, window: Window) -> None:
    spread(lambda start, stop: _run("forward", x[start:stop], w, out[start:stop], window), _samples(out, w))


def convolution_input_grad(dx: np.ndarray, dy: np.ndarray, w: np.ndarray, window: Window) -> None:
    spread(lambda start, stop: _run("backward_data", dx[start:stop], w, dy[start:stop], window), _samples(dy, w))


def convolution_weight_grad(dw: np.ndarray, x: np.ndarray, dy: np.ndarray, window: Window, beta: float = 0.0) -> None:
    parts, is_kept = _samples(dy, dw), bool(beta)
    with summing(dw, is_kept) as sums:
        own = {parts.start(index): np.empty_like(sums) if index or is_kept else sums for index in range(parts.parts)}
        spread(lambda start, stop: _run("backward_weights", x[start:stop], own[start], dy[start:stop], window), parts)
        if is_kept and beta != 1:
            sums *= beta
        for other in list(own.values())[not is_kept :]:
            add_into(sums, other)


def _samples(y: np.ndarray, w: np.ndarray) -> Split:
    return split(len(y), y.size * w[0].size // 64)


def _after(x: Sequence[int], w: Sequence[int], y: Sequence[int], window: Window) -> list[int]:
    axes = zip(x[2:], w[2:], y[2:], window.strides, window.before)
    return [max((count - 1) * stride + taps - size - before, 0) for size, taps, count, stride, before in axes]


def _run(name: str, x: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window) -> None:
    arrays, written = [shaped(array, *array.shape) for array in (x, w, y)], _PRODUCTS[name][1]
    writable(arrays[written])
    with onednn.alone():
        kinds = tuple((array.shape, array.dtype) for array in arrays)
        primitive, conversions = onednn.remembered(primitives, name, kinds, window)
        rooms = [np.empty(size + 64, np.uint8) for size in primitive.bytes]
        places = [address(room) // 64 * 64 + 64 for room in rooms]
        for index in {0, 1, 2} - {written}:
            conversions[index](address(arrays[index]), places[index])
        primitive(*places)
        conversions[written](places[written], address(arrays[written]))


def primitives(name: str, kinds: Sequence[Kind], window: Window) -> tuple[Primitive, list[Primitive]]:
    """The product, and the conversion of each of its arrays."""
    roles, written = _PRODUCTS[name]
    with ExitStack() as owner:
        primitive = Primitive(owner, _description(owner, name, kinds, window), roles)
    conversions = []
    for index, ((shape, dtype), own) in enumerate(zip(kinds, primitive.layouts)):
        with ExitStack() as owner:
            plain = onednn.layout(owner, shape, [math.prod(shape[axis + 1 :]) for axis in range(4)], dtype)
            source, target = (own, plain) if index == written else (plain, own)
            given = source, engine(), target, engine(), onednn.attributes(owner)
            description = create(owner, "primitive_desc", *given, by="reorder_primitive_desc_create")
            conversions.append(Primitive(owner, description, (SOURCE, RESULT)))
    return primitive, conversions


def _description(owner: ExitStack, name: str, kinds: Sequence[Kind], window: Window) -> c_void_p:
    def free(shape: Sequence[int], dtype: np.dtype) -> c_void_p:
        given = 4, sizes(shape), onednn.type_code(dtype), _ANY_LAYOUT
        return create(owner, "memory_desc", *given, by="memory_desc_create_with_tag")

    shapes = [shape for shape, _ in kinds]
    x, w, y = (free(*kind) for kind in kinds)
    first: list[Any] = [_TRAINING] if name == "forward" else []
    layouts = (x, w, y) if name == "backward_data" else (x, w, None, y)
    moves = map(sizes, (window.strides, (0, 0), window.before, _after(shapes[0], shapes[1], shapes[2], window)))
    factors = kinds[_PRODUCTS[name][1] - 1][1]
    hint = [] if first else [_description(owner, "forward", [(shape, factors) for shape in shapes], window)]
    given = engine(), *first, _DIRECT, *layouts, *moves, *hint, onednn.attributes(owner)
    return create(owner, "primitive_desc", *given, by=f"convolution_{name}_primitive_desc_create")
