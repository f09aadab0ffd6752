"""The ops that fill, reduce, gather and move the flat buffers of weights and gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from autostrategy.graph.dtypes import ITEMSIZE
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Graph, Medium, Op, Primitive
from autostrategy.graph.mesh import PIPELINE, Mesh
from autostrategy.graph.storage import Bucket, slot_kind


def shard_bytes(bucket: Bucket, graph: Graph, slots: Iterable[str] | None = None) -> float:
    """Of these slots, or of all, the bytes that one rank updates."""
    specs = bucket.slots(graph.storage)
    widths = (ITEMSIZE[specs[slot].dtype] for slot in (specs if slots is None else slots) if slot in specs)
    return sum(widths) * bucket.numel / graph.storage.degree(bucket)


def offloaded_slots(op: Op, graph: Graph, held: Sequence[Bucket]) -> Iterator[tuple[str, Medium, bool]]:
    """Each slot that an op has to move as it works, where that waits, and whether it goes out or comes in."""
    if op.primitive is None or not graph.storage.staging or not (op.primitive.reads or op.primitive.writes):
        return
    slots = dict.fromkeys(
        slot for bucket in ([op.bucket] if op.bucket else held) for slot in bucket.slots(graph.storage)
    )
    for outward, kinds in ((False, op.primitive.reads), (True, op.primitive.writes)):
        for slot in slots:
            if slot_kind(slot) in kinds and (offload := graph.storage.offload(slot)):
                yield slot, Medium.FILE if offload.folder else Medium.HOST, outward


def _all_reduced(op: Op, graph: Graph, mesh: Mesh) -> float:
    bucket, axis = op.attrs["bucket"], op.attrs["axis"]
    ranks = len(graph.owners(bucket)) if axis == PIPELINE else mesh[axis]
    return 2 * shard_bytes(bucket, graph, ["grad"]) * (ranks - 1) / ranks


def _scattered(op: Op, graph: Graph, mesh: Mesh) -> float:
    return shard_bytes(op.attrs["bucket"], graph, ["grad"]) * (graph.storage.degree(op.attrs["bucket"]) - 1)


def _gathered(op: Op, graph: Graph, mesh: Mesh) -> float:
    return shard_bytes(op.attrs["bucket"], graph, ["param"]) * (graph.storage.degree(op.attrs["bucket"]) - 1)


ACCUMULATE = Primitive("accumulate", Intrinsic.ACCUMULATE, effect=True)
ALL_REDUCE_GRADS = Primitive(
    "all_reduce_grads",
    Intrinsic.ALL_REDUCE_GRADS,
    effect=True,
    reads=("grad",),
    writes=("grad",),
    thread="gradients",
    sent=_all_reduced,
)
REDUCE_SCATTER_GRADS = Primitive(
    "reduce_scatter_grads",
    Intrinsic.REDUCE_SCATTER_GRADS,
    effect=True,
    writes=("grad",),
    releases_grads=True,
    thread="gradients",
    sent=_scattered,
)
GATHER_WEIGHTS = Primitive(
    "all_gather", Intrinsic.GATHER_WEIGHTS, fetches=True, awaits=True, thread="weights", sent=_gathered
)
SHARE_WEIGHTS = Primitive("all_gather_weights", Intrinsic.SHARE_WEIGHTS, effect=True, sent=_gathered)
BRING_WEIGHTS = {
    medium: Primitive(kind, Intrinsic.BRING_WEIGHTS, background=True, medium=medium)
    for medium, kind in ((Medium.FILE, "swap_in"), (Medium.HOST, "copy_to_device"))
}
AVERAGE_BUFFERS = Primitive("average_buffers", Intrinsic.AVERAGE_BUFFERS, effect=True)


@cache
def overlapped(reduction: Primitive) -> Primitive:
    """A reduction has no result to wait for: whatever next uses its bucket's gradients waits."""
    return replace(reduction, background=True)


@cache
def in_place(gather: Primitive) -> Primitive:
    """For a gather that fills its operand, or whose weights are whole already."""
    return replace(gather, view=True)
