"""Finding out which eager regions treat each sample by itself."""

from collections.abc import Sequence
from typing import Any

from autostrategy.backend.capture.ladder import Ladder
from autostrategy.backend.capture.regions.experiment import Experiment
from autostrategy.compiler.batch.twins import IrregularError, Twins
from autostrategy.graph import Graph, Op
from autostrategy.graph.analysis import flops
from autostrategy.graph.primitives.python import regions_of

# A call that is larger is judged by its shapes alone.
_MOST_WEIGHT_BYTES, _MOST_FLOPS = 1 << 28, 1e11


def align(twins: Twins, twin: Graph, ladder: Ladder) -> bool:
    """Teach the ladder what differs between the two traces inside a region. Returns whether they must be made again."""
    version = ladder.version
    for ops, others in zip(regions_of(twins.graph).values(), regions_of(twin).values()):
        parts, other_parts = ([op.attrs["_part"] for op in each] for each in (ops, others))
        region = parts[0].region
        if region.site != other_parts[0].region.site or ladder.per_sample.get(region.site) is False:
            continue
        if len(parts[0].inputs) != len(other_parts[0].inputs) and not parts[0].takes.is_like(other_parts[0].takes):
            continue
        for op, part, other in zip(ops, parts, other_parts):
            if part.callee is not other.callee:
                ladder.keep_eager(region.model.layers[id(each)][0] for each in (part.callee, other.callee) if each)
                break
            for value, own, twins_own in zip(op.outs[0], part.results, other.results) if part.callee else ():
                sizes = enumerate(zip(own.shape, twins_own.shape)) if not twins.is_regular(value) else ()
                ladder.open((own.key, dim) for dim, (a, b) in sizes if a != b)
    return ladder.version != version


def judge(twins: Twins, ladder: Ladder, smallest: int, synchronized: bool) -> None:
    """`smallest` is the size of the smallest micro-batch. With `synchronized`, batch norm counts as mixing samples."""
    for region, ops in regions_of(twins.graph).items():
        if region.site not in ladder.per_sample:
            ladder.per_sample[region.site] = _is_per_sample(twins, region, ops, smallest, synchronized, ladder)
        region.examples = []


def _is_per_sample(
    twins: Twins, region: Any, ops: Sequence[Op], smallest: int, synchronized: bool, ladder: Ladder
) -> bool:
    first, last = ops[0], ops[-1]
    ends = (*first.args[0], *last.outs[0])
    if not all(twins.axis(value) is not None or (twins.is_fixed(value) and value.is_static) for value in ends):
        return False
    if not all(map(twins.can_resize, ops)) or not any(twins.axis(value) is not None for value in first.args[0]):
        return False
    within = twins.graph.ops[twins.graph.ops.index(first) : twins.graph.ops.index(last) + 1]
    weights = {value for op in within for value in op.inputs if value in twins.graph.names}
    given = [twins.axis(value) for value in last.outs[0]]
    if sum(value.nbytes for value in weights) > _MOST_WEIGHT_BYTES or sum(map(flops, within)) > _MOST_FLOPS:
        return None not in given[: len(given) - len(last.attrs["_part"].written)]
    cut = 1 if smallest == 1 else twins.samples // 2
    try:
        pieces = [
            (start, size, twins.resized(first, size, lambda value: value).attrs["_part"].takes)
            for start, size in ((0, cut), (cut, twins.samples - cut))
        ]
    except IrregularError:
        return False
    experiment = Experiment(region, twins.samples, [twins.axis(value) for value in first.args[0]], synchronized)
    is_per_sample = experiment.agrees(pieces, given)
    if experiment.has_batch_norm:
        ladder.with_batch_norm.add(region.site)
    return is_per_sample
