"""Shrinking a forward graph together with its weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compression.export.cutting import Cutter, cut_array
from autostrategy.compression.export.liveness import Liveness
from autostrategy.compression.export.storage import Store
from autostrategy.compression.export.summary import Entry
from autostrategy.graph import Graph


class Grid(NamedTuple):
    """How a weight is quantized: each element is a multiple of its step."""

    bits: int
    steps: np.ndarray  # broadcasts to the weight


class Shrunk(NamedTuple):
    graph: Graph
    arrays: dict[str, np.ndarray]
    entries: list[Entry]


def shrink(graph: Graph, weights: Mapping[str, np.ndarray], grids: Mapping[str, Grid]) -> Shrunk:
    """`weights` are whole, masked and quantized. What is pruned is found from their zeros alone."""
    live, rewriter = Liveness(graph, weights), Rewriter(graph, "shrink")
    store, values, entries = Store(rewriter), {}, []
    for name, whole in weights.items():
        value, before = graph.variables[name].value, store.nbytes
        array, bits = cut_array(whole, live.gives[value]), 8 * value.nbytes // max(value.numel, 1)
        if name in grids:
            steps = cut_array(np.broadcast_to(grids[name].steps, whole.shape), live.gives[value])
            stored, bits = store.quantized(name, array, steps), grids[name].bits
            values[value] = stored if value.dtype == stored.dtype else rewriter.call(paddle.cast, stored, value.dtype)
        else:
            values[value] = store.add(name, array, value.dtype)
        density = np.count_nonzero(array) / max(whole.size, 1)
        entries.append(Entry(name, whole.shape, array.shape, bits, density, value.nbytes, store.nbytes - before))
    # An RNN's dropout state is a variable without a value.
    store.variables.update({name: each for name, each in graph.variables.items() if name not in weights})
    return Shrunk(Cutter(rewriter, store, live, values).rewritten(), store.arrays, entries)
