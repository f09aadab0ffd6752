"""Packing weights into flat buffers, in the order in which forward reads them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from autostrategy.backend.state.optimizers import ParamHyperparams
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Bucket, Graph, Member, Mesh, Value
from autostrategy.graph.mesh import EXPERT_DATA
from autostrategy.graph.storage import EMA

# An accelerator pays for each launch and collective, and its kernels take aligned operands for granted.
_DEVICE_BUCKET, _ALIGNMENT = 1 << 23, 128  # elements
_SMALL = 64  # a weight below this fraction of a bucket, such as a bias, rides with the one before it

_Kind = tuple[str, tuple[int, ...], bool, tuple[str, ...], tuple[str, ...], str]  # the last fields of a Bucket


@register_pass("pack_weights")
class PackWeights(Pass):
    phase = "memory"
    provides = ("buckets",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        return graph.replace(buckets=context.decide("buckets", lambda: _pack(graph, context)))


def _pack(graph: Graph, context: Context) -> tuple[Bucket, ...]:
    stages: dict[Value, set[int]] = defaultdict(set)
    for op in graph.ops:
        for value in op.inputs:
            if value in graph.names and graph.variables[graph.names[value]].is_weight and value.numel:
                stages[value].add(op.stage)
    is_cpu = context.device == "cpu"
    limit = graph.storage.bucket_numel or (0 if is_cpu else _DEVICE_BUCKET)
    groups: list[tuple[_Kind, list[Value]]] = []
    filling: dict[object, tuple[list[Value], int]] = {}
    for value, readers in stages.items():
        name = graph.names[value]
        trainable = graph.variables[name].trainable
        hyper = context.optimizer.hyperparams[name] if trainable and context.optimizer else None
        moments, averaging = hyper.moments if hyper else (), graph.storage.averaging
        moments += (EMA,) if hyper and averaging and averaging.excluded.isdisjoint(graph.peers(name)) else ()
        copies = EXPERT_DATA if graph.variables[name].is_of_experts else context.mesh.copies
        axes = (copies, *value.sharding.partial_grad)
        kind = (value.dtype, tuple(sorted(readers)), trainable, moments, axes, hyper.kind if hyper else "")
        values, size = filling.get(kind, ([], 0))
        if not values or (size + value.numel > limit and (value.numel * _SMALL > limit or size > 2 * limit)):
            values, size = [], 0
            groups.append((kind, values))
        values.append(value)
        filling[kind] = values, size + value.numel
    buckets = []
    for number, (kind, values) in enumerate(groups):
        unit = 1 if is_cpu else _ALIGNMENT
        if not is_cpu and kind[2] and (optimizer := context.optimizer):  # neighbours that are alike share a launch
            values.sort(key=lambda value: _decay(optimizer.hyperparams[graph.peers(graph.names[value])[0]]))
        bucket, storage = Bucket(number, (), 0, *kind), graph.storage
        sizes = [-(-value.numel // unit) for value in values]
        offsets, numel = _lay_out(
            sizes, storage.degree(bucket), storage.keep_members_whole or bucket.optimizer == "other"
        )
        members = tuple(Member(graph.names[v], offset * unit, v.shape) for v, offset in zip(values, offsets))
        buckets.append(replace(bucket, members=members, numel=numel * unit))
    return tuple(buckets)


def _decay(hyper: ParamHyperparams) -> tuple[float, ...]:
    return hyper.decay, hyper.l1, hyper.l2


def _lay_out(sizes: Sequence[int], degree: int, keeps_whole: bool) -> tuple[list[int], int]:
    """Each weight's offset, and a length that the shard degree divides."""
    shard = -(-sum(sizes) // degree)
    if not keeps_whole:
        return list(accumulate(sizes[:-1], initial=0)), shard * degree
    low, high = max(shard, *sizes), sum(sizes)
    while low < high:  # the smallest shard with which they all fit
        middle = (low + high) // 2
        fits = _whole_offsets(sizes, middle)[-1] + sizes[-1] <= middle * degree
        low, high = (low, middle) if fits else (middle + 1, high)
    return _whole_offsets(sizes, low), low * degree


def _whole_offsets(sizes: Sequence[int], shard: int) -> list[int]:
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end if end % shard + size <= shard else end - end % shard + shard)
        end = offsets[-1] + size
    return offsets
