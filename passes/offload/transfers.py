"""Putting the transfers of offloaded slots into the program."""

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import successors
from autostrategy.graph.ir import Medium
from autostrategy.graph.primitives.buckets import BRING_WEIGHTS, in_place, offloaded_slots

_SHOWN_AS = {
    (Medium.FILE, False): "swap_in",
    (Medium.FILE, True): "swap_out",
    (Medium.HOST, False): "copy_to_device",
    (Medium.HOST, True): "copy_to_host",
}


def with_transfers(rewriter: Rewriter, largest_ahead: int) -> Graph:
    """A bucket of up to `largest_ahead` elements is brought in while the one before it is in use."""
    graph = rewriter.graph
    offload = graph.storage.offload_params
    gathers = dict.fromkeys(op for op in graph.ops if offload and op.primitive and op.primitive.fetches)
    following = {
        before: op
        for before, op in successors(graph, gathers).items()
        if op.result.numel <= largest_ahead and not op.impl.background  # which is early already
    }
    brought: dict[Op, Value] = {}

    def bring(gather: Op) -> Value:
        primitive = BRING_WEIGHTS[Medium.FILE if offload and offload.folder else Medium.HOST]
        return rewriter.emit(primitive, [], [gather.result.like(pending=True)], bucket=gather.bucket).result

    for op in rewriter:
        if op in gathers:
            rewriter.keep(op, impl=in_place(op.impl), args=(brought.get(op) or bring(op),))
            if upcoming := following.get(op):
                brought[upcoming] = bring(upcoming)
        elif shown := _transfers(op, graph):
            rewriter.keep(op, attrs={**op.attrs, **shown})
        else:
            rewriter.keep(op)
    return rewriter.finish()


def _transfers(op: Op, graph: Graph) -> dict[str, list[str]]:
    """The slots that an op moves as it works, as attributes for the printed program."""
    shown: dict[str, list[str]] = {}
    for slot, medium, outward in offloaded_slots(op, graph, graph.buckets):
        shown.setdefault(_SHOWN_AS[medium, outward], []).append(slot)
    return shown
