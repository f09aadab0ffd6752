"""Finding out which eager regions treat each sample by itself."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from autostrategy.backend.capture.ladder import Ladder
from autostrategy.backend.capture.regions.experiment import Experiment
from autostrategy.compiler.batch.twins import Twins
from autostrategy.graph import Graph, Op
from autostrategy.graph.analysis import flops
from autostrategy.graph.primitives.python import regions_of

# A call that is larger is judged by its shapes alone.
_MOST_WEIGHT_BYTES, _MOST_FLOPS = 1 << 28, 1e11
_SINGLES = 3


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


def judge(twins: Twins, ladder: Ladder, may_be_single: bool, synchronized: bool) -> bool:
    """Returns whether a verdict has changed. With `synchronized`, batch norm counts as mixing samples.

    A micro-batch `may_be_single`, and then a region that fails on one sample cannot run on it.
    """
    before, seen = dict(ladder.per_sample), set(ladder.judged)
    for region, ops in regions_of(twins.graph).items():
        if region.site not in seen:
            seen.add(region.site)
            axes = [twins.axis(value) for value in ops[0].args[0]]
            experiment = Experiment(region, twins.samples, axes, synchronized)
            is_small = _is_small(twins.graph, ops)
            ladder.per_sample[region.site] = _is_per_sample(twins, ops, experiment if is_small else None, may_be_single)
            for sites, applies in (
                (ladder.judged, experiment.is_telling),
                (ladder.with_batch_norm, experiment.has_batch_norm),
                (ladder.nonlinear, region.has_own_backward and not (is_small and experiment.is_linear())),
            ):
                sites.update([region.site] * applies)
        region.examples = []
    is_changed = any(ladder.per_sample[site] != verdict for site, verdict in before.items())
    ladder.version += is_changed
    return is_changed


def _is_small(graph: Graph, ops: Sequence[Op]) -> bool:
    within = graph.ops[graph.ops.index(ops[0]) : graph.ops.index(ops[-1]) + 1]
    weights = {value for op in within for value in op.inputs if value in graph.names}
    return sum(value.nbytes for value in weights) <= _MOST_WEIGHT_BYTES and sum(map(flops, within)) <= _MOST_FLOPS


def _is_per_sample(twins: Twins, ops: Sequence[Op], experiment: Experiment | None, may_be_single: bool) -> bool:
    first, last, samples = ops[0], ops[-1], twins.samples
    ends = (*first.args[0], *last.outs[0])
    if not all(twins.axis(value) is not None or (twins.is_fixed(value) and value.is_static) for value in ends):
        return False
    if not all(map(twins.can_resize, ops)) or not any(twins.axis(value) is not None for value in first.args[0]):
        return False
    given = [twins.axis(value) for value in last.outs[0]]
    if experiment is None:
        return None not in given[: len(given) - len(last.attrs["_part"].written)]

    def agrees(cuts: Iterable[int]) -> bool | None:
        spans = ((start, stop - start) for start, stop in pairwise([*cuts, samples]))
        parts = ((start, size, twins.resized(first, size, lambda value: value).attrs["_part"]) for start, size in spans)
        return experiment.agrees([(start, size, part.takes) for start, size, part in parts], given)

    # Single samples show the most, such as a maximum of the labels that any half of the batch has too.
    verdict = agrees(range(min(samples, _SINGLES + 1)))
    return bool(agrees([0, samples // 2]) if verdict is None and not may_be_single else verdict)
