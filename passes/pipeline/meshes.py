"""Stages that `auto.shard_op` and `auto.shard_tensor` name through their process meshes."""

from collections.abc import Mapping

from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Op
from autostrategy.schedule import Schedule

from .chain import Chain


def named_meshes(graph: Graph) -> dict[str, int]:
    """The pipeline rank of each mesh, in the order of their ids. A mesh that holds another names no stage."""
    marks = [*(op.marks for op in graph.ops), *(variable.marks for variable in graph.variables.values())]
    ids = {text: frozenset(map(int, text.split(","))) for text in {mark.get("mesh") for mark in marks} if text}
    stages = sorted({own for own in ids.values() if not any(other < own for other in ids.values())}, key=sorted)
    return {text: stages.index(own) for text, own in ids.items() if own in stages}


def check_count(meshes: Mapping[str, int], context: Context) -> None:
    count = len(set(meshes.values()))
    if count > 1 and count != context.mesh.pp:
        listed = ", ".join(f"[{text}]" for text in sorted(meshes, key=meshes.__getitem__))
        mp = f"mp: {context.mesh.mp}, " if context.mesh.mp > 1 else ""
        raise StrategyError(
            f"{context.where('mesh.pp')}: the model's annotations name {count} process meshes ({listed}), each a "
            f"pipeline stage, but mesh.pp is {context.mesh.pp}; write `mesh: {{{mp}pp: {count}}}` in the strategy"
        )


def annotated(chain: Chain, meshes: Mapping[str, int], schedule: Schedule, context: Context) -> dict[Op, int]:
    """The chunk of each op: the first on its mesh that its inputs can reach, or with no mesh, theirs."""
    chunks: dict[Op, int] = {}
    placed: set[str] = set()
    for unit in chain.between(chain.places):
        named: dict[int, Op] = {}
        for op in unit:
            # A weight's mesh places its first use. A later one, on another stage, ties it.
            fresh = [chain.graph.variables[name].marks.get("mesh") for name in sorted(chain.weights[op] - placed)]
            texts = [op.marks["mesh"]] if op.marks.get("mesh") in meshes else fresh
            named |= {meshes[text]: op for text in texts if text and text in meshes}
            placed |= chain.weights[op]
        chunk = max((chunks.get(source, 0) for op in unit for source in chain.sources(op)), default=0)
        if len(named) > 1:
            raise StrategyError(
                f"{_place(named[max(named)])} is annotated for stage {max(named)}, but cannot be parted from stage "
                f"{min(named)}: they share an op, a buffer or an eager region; give both "
                "one mesh"
            )
        for rank, op in named.items():
            earliest, chunk = chunk, chunk + (rank - chunk) % schedule.stages
            if chunk >= schedule.chunks:
                raise StrategyError(
                    f"{_place(op)} is annotated for stage {rank}, but reads a result of stage "
                    f"{schedule.owner(earliest)}; annotate it for that stage or a later one, or go round again with "
                    f"pipeline.schedule_mode VPP and pipeline.vpp_degree {schedule.virtual + 1}"
                )
        chunks.update(dict.fromkeys(unit, chunk))
    laps = max(chunks.values(), default=0) // schedule.stages + 1
    if laps < schedule.virtual:
        raise StrategyError(
            f"{context.where('pipeline.vpp_degree')}: is {schedule.virtual}, but the model's annotations give each "
            f"stage {laps}; alternate the meshes, or set pipeline.vpp_seg_method to the class of the model's blocks"
        )
    return chunks


def _place(op: Op) -> str:
    return f"{op.source or 'the model'}: {op.kind}{f' in {op.layer}' if op.layer else ''}"
