"""The segments, and the ops within segments, that keep their results."""

import difflib
from collections.abc import Iterator, Sequence

from autostrategy.backend.lower.op_names import current_name
from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Op
from autostrategy.graph.analysis import from_batch
from autostrategy.graph.annotation import EXCLUDED
from autostrategy.graph.primitives.python import regions_of
from autostrategy.strategy.memory import RecomputeConfig, RefinedOpsPattern

_SIDE_EFFECTS = ("print", "py_func")


def recomputed(graph: Graph, segments: list[list[Op]], config: RecomputeConfig, context: Context) -> dict[Op, int]:
    """The ops of the segments that are not exempt, each with its segment's index."""
    if beyond := [index for index in config.no_recompute_segments if index >= len(segments)]:
        raise StrategyError(
            f"{context.where('recompute.no_recompute_segments')}: there is no segment {beyond[0]}; the model has "
            f"{len(segments)}, which count from 0"
        )
    first_stage = config.sr * graph.schedule.stages
    return {
        op: index
        for index, ops in enumerate(segments)
        if index not in config.no_recompute_segments
        for op in ops
        if op.stage >= first_stage
    }


def kept_ops(graph: Graph, segments: list[list[Op]], config: RecomputeConfig, context: Context) -> set[Op]:
    """The ops that never run twice."""
    kept = {op for ops in segments for op in ops if op.effect or op.kind in _SIDE_EFFECTS or EXCLUDED in op.marks}
    kept -= {op for op in _replayable(graph, segments) if EXCLUDED not in op.marks}
    active = from_batch(graph)
    chains = [[op for op in ops if not active.isdisjoint(op.results)] for ops in segments]
    for pattern in config.refined_ops_patterns:
        found = [list(_matches(chain, pattern)) for chain in chains]
        if not any(found):
            raise _unmatched(pattern, chains, context.where("recompute.refined_ops_patterns"))
        limit = None if pattern.num < 0 else pattern.num
        kept.update(op for matches in found for match in matches[:limit] for op in match)
    return kept


def _replayable(graph: Graph, segments: list[list[Op]]) -> Iterator[Op]:
    """The ops of the eager regions that lie within one segment, and change neither Python's state nor a buffer."""
    places = {op: index for index, ops in enumerate(segments) for op in ops}
    for region, ops in regions_of(graph).items():
        writes = any(part.inputs[index].is_weight for part in region.parts for index in part.written)
        if not (region.is_stateful or writes) and len({places.get(op) for op in ops}) == 1:
            yield from ops


def _names(pattern: RefinedOpsPattern) -> list[str]:
    return [*pattern.pre_ops, *pattern.main_ops, *pattern.suf_ops]


def _matches(chain: Sequence[Op], pattern: RefinedOpsPattern) -> Iterator[list[Op]]:
    """The main ops of each match. Casts and collectives that passes put between the model's ops do not break one."""
    wanted = [current_name(name) for name in _names(pattern)]
    ops = [op for op in chain if current_name(op.kind) in wanted or not _is_glue(op)]
    kinds = [current_name(op.kind) for op in ops]
    for start in range(len(ops)):
        if kinds[start : start + len(wanted)] == wanted:
            yield ops[start + len(pattern.pre_ops) :][: len(pattern.main_ops)]


def _is_glue(op: Op) -> bool:
    if op.primitive:
        return op.primitive.view or op.primitive.sent is not None
    return op.kind == "cast" and bool(op.origin)


def _unmatched(pattern: RefinedOpsPattern, chains: Sequence[Sequence[Op]], place: str) -> StrategyError:
    kinds = list(dict.fromkeys(op.kind for chain in chains for op in chain))
    absent = [name for name in _names(pattern) if current_name(name) not in map(current_name, kinds)]
    near = difflib.get_close_matches(absent[0], kinds, 1) if absent else []
    advice = f'did you mean "{near[0]}"?' if near else f"their ops are {', '.join(kinds)}; dry-run shows the order"
    return StrategyError(f"{place}: no segment has the ops [{', '.join(_names(pattern))}] in a row; {advice}")
