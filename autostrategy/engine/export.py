"""Writing the inference model, which is shrunk if the strategy quantizes or prunes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autostrategy.backend import inference, modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.collective_io import on_first
from autostrategy.compression.export import shrink, table
from autostrategy.compression.records import KEY as COMPRESSION
from autostrategy.compression.transforms import absmax, activations
from autostrategy.compression.transforms.weights import effective
from autostrategy.engine.session import Session
from autostrategy.graph import Graph


def export(session: Session, graph: Graph, names: list[str], prefix: Path) -> None:
    """Every rank must call it. `graph` is the model's own forward graph, and `names` are those of its inputs."""
    group, compiler = session.axes.group("world"), session.compiler
    sections = [section for item in compiler.manager.passes for section in item.sections]
    records = [key for key in (COMPRESSION, absmax.KEY) if any(section.startswith(key) for section in sections)]
    with modes.eager():
        session.catch_up()
        source, counters = session.source, session.source.counters
        graph, metadata = _compressed(session, graph, records) if records else (graph, {})
        read, arrays, grids = inference.variables_read(graph), {}, {}
        for name in filter(read.__contains__, list(session.model.weights)):
            if (whole := source.whole(name)) is not None:
                array, grid = effective(name, whole, source.whole, metadata, counters.updates, counters.seed)
                if group.rank == 0:
                    arrays[name] = array
                    grids.update({name: grid} if grid else {})

    def write() -> None:
        if not records:
            inference.save(graph, names, _tensors(graph, arrays), prefix)
            return
        small = shrink(graph, arrays, grids)
        inference.save(small.graph, names, _tensors(small.graph, small.arrays), prefix)
        stored = sum(small.graph.variables[name].value.nbytes for name in inference.variables_read(small.graph))
        print(table(small.entries, sum(entry.dense_bytes for entry in small.entries), stored), flush=True)

    on_first(group, f"saving {prefix}", write)


def _compressed(session: Session, graph: Graph, records: list[str]) -> tuple[Graph, dict[str, Any]]:
    """The graph as it predicts now, and what says how its weights are rounded and masked."""
    compiler, counters = session.compiler, session.source.counters
    context = replace(compiler.context, running="export")
    metadata = {key: dict(counters.metadata.get(key, {})) for key in records}
    for item in compiler.manager.passes:
        graph = item.exported(graph, context, metadata)
    graph = activations.frozen(graph, metadata, counters.updates)
    return inference.with_outputs(graph, list(graph.outputs)), metadata


def _tensors(graph: Graph, arrays: dict[str, np.ndarray]) -> Mapping[str, Tensor]:
    """Empties `arrays`, so that the weights are not held twice."""
    with modes.eager():
        return {
            n: tensors.cast(tensors.from_numpy(arrays.pop(n)), graph.variables[n].value.dtype) for n in list(arrays)
        }
