"""Putting the transfers of offloaded slots into the program."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from typing import Any

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Primitive, StorageConfig, Value
from autostrategy.graph.analysis import successors
from autostrategy.graph.storage import slot_kind
from autostrategy.runtime.routines import ExecutionContext
from autostrategy.runtime.state.tiles import READING


def _bring(ctx: ExecutionContext, op: Op) -> Future[Any]:
    return ctx.axes.world.thread(READING).submit(ctx.bucket_state(op).fetcher())


SWAP_IN, COPY_TO_DEVICE = Primitive("swap_in", _bring), Primitive("copy_to_device", _bring)


@cache
def _in_place(gather: Primitive) -> Primitive:
    return replace(gather, view=True)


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
        primitive = SWAP_IN if offload and offload.folder else COPY_TO_DEVICE
        return rewriter.emit(primitive, [], [gather.result.like()], bucket=gather.attrs["bucket"]).result

    for op in rewriter:
        if op in gathers:
            rewriter.keep(op, impl=_in_place(op.impl), args=(brought.get(op) or bring(op),))
            if upcoming := following.get(op):
                brought[upcoming] = bring(upcoming)
        elif shown := _transfers(op, graph):
            rewriter.keep(op, attrs={**op.attrs, **shown})
        else:
            rewriter.keep(op)
    return rewriter.finish()


def _transfers(op: Op, graph: Graph) -> dict[str, list[str]]:
    """The slots that an op moves as it works, as attributes for the printed program."""
    if not op.primitive or not (op.primitive.reads or op.primitive.writes):
        return {}
    storage, buckets = graph.storage, [op.attrs["bucket"]] if "bucket" in op.attrs else graph.buckets
    slots = dict.fromkeys(slot for bucket in buckets for slot in bucket.slots(storage))
    read, written = ([s for s in slots if slot_kind(s) in kinds] for kinds in (op.primitive.reads, op.primitive.writes))
    inward = _by_way(storage, read, "swap_in", "copy_to_device")
    return inward | _by_way(storage, written, "swap_out", "copy_to_host")


def _by_way(storage: StorageConfig, slots: Iterable[str], by_file: str, by_host: str) -> dict[str, list[str]]:
    ways: dict[str, list[str]] = {}
    for slot in slots:
        if offload := storage.offload(slot):
            ways.setdefault(by_file if offload.folder else by_host, []).append(slot)
    return ways
