"""Where to cut a graph that no annotation places."""

import difflib
import re
from bisect import bisect_right
from itertools import accumulate, pairwise
from math import log2

from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Op
from autostrategy.graph.blocks import repeated_blocks
from autostrategy.graph.ir import Call
from autostrategy.graph.name_patterns import has_layers
from autostrategy.graph.primitives.python import regions_of
from autostrategy.schedule import Schedule

from .balance import balanced
from .chain import Chain
from .costs import costs

# A price of 1 is that of sending twice the bytes.
_WITHIN_BLOCK, _WITHIN_LAYER, _TIED_WEIGHT = 1.0, 0.5, 2.0


def cut(chain: Chain, schedule: Schedule, pattern: str, context: Context) -> dict[Op, int]:
    """The chunk of each op. With a `pattern`, only the layers that match it start one."""
    prices = _prices(chain)
    if pattern:
        places, counted = _before_matches(chain, pattern, prices, context)
    else:
        places, counted = _between_matrices(chain, prices)
    if len(places) + 1 < schedule.chunks:
        raise _too_many(chain, schedule, len(places) + 1, counted, context)
    each = costs(chain.graph, context.mesh)
    loads = [0.0, *accumulate(1 + sum(each[op]) for op in chain.ops)]
    chosen = balanced([loads[p] for p in places], [prices[p] for p in places], loads[-1], schedule.chunks)
    return {op: chunk for chunk, ops in enumerate(chain.between(places[index] for index in chosen)) for op in ops}


def _prices(chain: Chain) -> dict[int, float]:
    edges = set()
    for block in repeated_blocks(chain.graph):
        ops = chain.forward[block.start : block.stop]
        if (start := chain.start(ops)) is not None:
            edges |= {start, start + sum(op not in chain.floating for op in ops)}
    widths, ties = chain.widths(), chain.ties()
    return {
        place: log2(1 + widths[place])
        + _WITHIN_BLOCK * (place not in edges)
        + _WITHIN_LAYER * (chain.ops[place - 1].scope == chain.ops[place].scope)
        + _TIED_WEIGHT * ties[place]
        for place in chain.places
    }


def _cheapest_between(chain: Chain, names: set[str], prices: dict[int, float]) -> tuple[list[int], int]:
    """One place between each two ops that read one of these weights, and the number of those ops."""
    readers = [index for index, op in enumerate(chain.ops) if not names.isdisjoint(chain.weights[op])]
    gaps = (chain.places[a:b] for a, b in pairwise(bisect_right(chain.places, index) for index in readers))
    return [min(reversed(gap), key=prices.__getitem__) for gap in gaps if gap], len(readers)


def _between_matrices(chain: Chain, prices: dict[int, float]) -> tuple[list[int], tuple[int, str]]:
    weights = {name for names in chain.weights.values() for name in names}
    matrices = {name for name in weights if len(chain.graph.variables[name].value.shape) > 1}
    places, count = _cheapest_between(chain, matrices or weights, prices)
    return places, (count, "uses of a weight matrix" if matrices else "uses of a weight")


def _before_matches(
    chain: Chain, pattern: str, prices: dict[int, float], context: Context
) -> tuple[list[int], tuple[int, str]]:
    # PaddleNLP writes "layer:" before the name of a class.
    search = re.compile("" if pattern == "*" else pattern.removeprefix("layer:"), re.IGNORECASE).search
    calls = {call for op in chain.forward for call in op.scope if call.path}
    what = f"matches of pipeline.vpp_seg_method {pattern!r}"
    matches = {call for call in calls if search(call.cls) or search(call.path)}
    if matches or has_layers(chain.graph):
        layers: dict[Call | None, list[Op]] = {}
        for op in chain.ops:
            layers.setdefault(next((call for call in op.scope if call in matches), None), []).append(op)
        starts = sorted(chain.start(ops) or 0 for call, ops in layers.items() if call)
        places, count = [place for place in starts[1:] if place in prices], len(starts)
        kind, known = "layer", sorted({call.cls for call in calls})
    else:
        kind, known = "parameter", sorted({name for names in chain.weights.values() for name in names})
        places, count = _cheapest_between(chain, set(filter(search, known)), prices)
    if not count:
        raise StrategyError(
            f"{context.where('pipeline.vpp_seg_method')}: {pattern!r} matches no {kind}; "
            f"the nearest are {', '.join(difflib.get_close_matches(pattern, known, 5, 0))}"
        )
    return places, (count, what)


def _too_many(chain: Chain, schedule: Schedule, most: int, counted: tuple[int, str], context: Context) -> StrategyError:
    count, what = counted
    asked = f"{schedule.stages} stages"
    if schedule.virtual > 1:
        asked += f" x pipeline.vpp_degree {schedule.virtual} = {schedule.chunks} chunks"
    cause = f"each needs one of its {count} {what}"
    if most < count:
        cause += ", and no cut may part the uses of a buffer"
    if regions := regions_of(chain.graph):
        longest = max(regions, key=lambda region: sum(len(part.inputs) for part in region.parts))
        cause += f"; an eager region stays on one stage with the layers that it calls ({longest.cause})"
    return StrategyError(
        f"{context.where('mesh.pp')}: {asked} are asked for, but the model gives at most {most}: {cause}; "
        f"lower {'mesh.pp x pipeline.vpp_degree' if schedule.virtual > 1 else 'mesh.pp'} to {most} or less"
    )
