"""Writing the inference model, which is shrunk if the strategy quantizes or prunes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autostrategy.backend import inference, modes, tensors
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.specs import Kind, Spec, feed_order
from autostrategy.backend.legacy.program import UnsupportedError
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.collective_io import on_first
from autostrategy.compression.export import Shrunk, shrink, table
from autostrategy.compression.int8 import Patterns, onednn_program, qdq_program
from autostrategy.compression.transforms import absmax, activations
from autostrategy.compression.transforms.records import KEY as COMPRESSION
from autostrategy.compression.transforms.weights import effective
from autostrategy.engine.session import Session
from autostrategy.engine.signature import Signature
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.primitives.python import regions_of

_INT8_PROGRAMS = {".onednn.pdmodel": onednn_program, ".qdq.pdmodel": qdq_program}


def export(session: Session, prefix: Path, signature: Signature) -> None:
    """Every rank must call it."""
    session.catch_up()
    graph, names = _forward_graph(session, signature)
    group, compiler = session.axes.group("world"), session.compiler
    sections = [section for item in compiler.manager.passes for section in item.sections]
    records = [key for key in (COMPRESSION, absmax.KEY) if any(section.startswith(key) for section in sections)]
    with modes.eager():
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
        for suffix in _INT8_PROGRAMS:  # those of an earlier export would misread the new weights
            Path(f"{prefix}{suffix}").unlink(missing_ok=True)
        if not records:
            inference.save(graph, names, _tensors(graph, arrays), prefix)
            return
        small = shrink(graph, arrays, grids)
        programs = _int8_programs(session, small, names)
        inference.save(small.graph, names, _tensors(small.graph, small.arrays), prefix)
        for suffix, program in programs.items():
            inference.save_program(program, Path(f"{prefix}{suffix}"))
        stored = sum(small.graph.variables[name].value.nbytes for name in inference.variables_read(small.graph))
        print(table(small.entries, sum(entry.dense_bytes for entry in small.entries), stored), flush=True)

    on_first(group, f"saving {prefix}", write)


def _int8_programs(session: Session, small: Shrunk, names: Sequence[str]) -> dict[str, bytes]:
    """By the suffixes of their files. There are none unless a layer's weight and input both fit int8."""
    found = Patterns(inference.with_outputs(small.graph, list(small.graph.outputs)), small.arrays)
    try:
        return {suffix: write(found, names) for suffix, write in _INT8_PROGRAMS.items() if found.layers}
    except UnsupportedError as error:
        session.note(f"the int8 programs cannot hold {error}, so the export has only the one that computes in float32")
        return {}


def _forward_graph(session: Session, signature: Signature) -> tuple[Graph, list[str]]:
    """The model's own forward graph, and the names of its inputs.

    A Layer's batch dimension is open, and so is any that `prepare` left open, unless the model needs them fixed.
    """
    if isinstance(session.model, ProgramModel):
        return inference.fetched_graph(session.model)
    session.model.spreads_experts = False

    def traced(specs: Sequence[Spec]) -> Graph:
        graph = session.model.trace("predict", specs)
        _refuse_python(graph)
        return inference.with_outputs(graph, [name for name in graph.outputs if name.startswith("output")])

    seen = signature.specs("predict")
    specs = [spec for spec in signature.declared.values() if not spec.is_label] or seen
    try:
        if any(spec.kind is Kind.RAGGED for spec in seen):
            feeds = feed_order(seen)
            if any(feeds[feed.number][1] is not None for feed in traced(seen).feeds.values()):
                raise ModelError("the model reads a list that has an array for each sample")
        graph = traced(tuple(s._replace(shape=(-1, *s.shape[1:])) if s.has_rows and s.shape else s for s in specs))
    except ModelError:
        specs, graph = seen, traced(seen)
        shapes = ", ".join(str(list(spec.shape)) for spec in seen if spec.kind is Kind.ARRAY)
        session.note(f"the model does not trace with an open batch size, so its export takes only {shapes}")
    return graph, signature.feed_names(specs)


def _refuse_python(graph: Graph) -> None:
    """An inference model has no Python, and would take the example's branch for every input."""
    guards = graph.assumes.guards if graph.assumes else ()
    causes = [str(region.cause) for region in regions_of(graph)]
    if causes := [*causes, *(f"{guard.stack.line}: Python asks for a tensor's value" for guard in guards)]:
        raise ModelError(
            f"{causes[0]}, which an inference model cannot do; write that with Paddle's ops alone, such as "
            "paddle.where, or load engine.state_dict() into the model and export it as its library does"
        )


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
