"""Each invariant of the checker, broken in a real graph."""

from dataclasses import replace

import numpy as np
import pytest
from paddle import nn
from parity import sgd, sharded

from autostrategy import auto
from autostrategy.graph import Shard, Sharding
from autostrategy.graph.check import GraphError
from autostrategy.graph.ir import LOAD, map_args

MP, PREFETCHED = {"mesh": {"mp": 2}}, sharded(3, enable_overlap=True, grad_bucket_size_numel=16)


def first(graph, kind):
    return next(op for op in graph.ops if op.kind == kind)


def skipping(kind):
    def change(graph, rewriter):
        for op in rewriter:
            rewriter.replace(op.result, op.args[0]) if op.kind == kind else rewriter.keep(op)
        return rewriter.finish()

    return change


def moved_last(kind):
    def change(graph, rewriter):
        op = first(graph, kind)
        return graph.replace(ops=(*(other for other in graph.ops if other is not op), op))

    return change


def gradient_in_forward(graph, rewriter):
    op = first(graph, "accumulate")
    return graph.replace(ops=tuple(op.replace(role="forward") if other is op else other for other in graph.ops))


def retyping(pick, sharding):
    def change(graph, rewriter):
        old = pick(graph)
        new = old.like(sharding=sharding)

        def swap(value):
            return new if value is old else value

        return graph.replace(
            ops=tuple(op.reading(swap).replace(outs=map_args(op.outs, swap)) for op in graph.ops),
            variables={name: replace(each, value=swap(each.value)) for name, each in graph.variables.items()},
            outputs={name: each._replace(value=swap(each.value)) for name, each in graph.outputs.items()},
        )

    return change


def weight(graph):
    return graph.variables["0.weight"].value


def loss(graph):
    return graph.outputs["loss"].value


FAULTS = {
    "a missing sum": ("placement", MP, skipping("all_reduce"), "takes a partial sum over mp for the whole"),
    "a missing wait": ("fuse", PREFETCHED, skipping("wait"), "reads a pending result without waiting"),
    "a buffer read in place": ("numerics", {}, skipping(LOAD.kind), "reads a buffer that the graph writes"),
    "a late gradient": ("fuse", sharded(2), moved_last("accumulate"), "after that has been reduced"),
    "a late reduction": ("fuse", {}, moved_last("all_reduce_grads"), "after their norm has been taken"),
    "roles out of order": ("memory", {}, gradient_in_forward, "is part of forward, but reads a result of backward"),
    "an unknown axis": ("select", {}, retyping(weight, Sharding((Shard(0, (), "xp"),))), r"0.weight .* lacks"),
    "a partial weight": ("select", {}, retyping(weight, Sharding(partial=("mp",))), "0.weight is a partial sum"),
    "a sharded output": ("select", {}, retyping(loss, Sharding((Shard(0),))), "no rank has the whole output 'loss'"),
}


@pytest.mark.parametrize(("phase", "strategy", "change", "message"), FAULTS.values(), ids=FAULTS)
def test_a_broken_invariant_is_reported_with_its_pass(phase, strategy, change, message):
    class Breaks(auto.Pass):
        def apply(self, graph, context):
            return change(graph, context.rewriter(graph))

    Breaks.phase = phase
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.BatchNorm1D(4))
    engine, x = auto.Engine(model, nn.MSELoss(), sgd(model), strategy=strategy, passes=[Breaks()]), np.ones((8, 4), "f")
    with pytest.raises(GraphError, match=f"pass 'Breaks' left a broken graph: .*{message}"):
        engine.dry_run(x, x, world_size=2)


def halved(x):
    return x / 2


def test_a_pass_may_compute_on_a_partial_sum_without_saying_so():
    class Halves(auto.Pass):
        phase = "placement"

        def apply(self, graph, context):
            rewriter = context.rewriter(graph)
            for op in rewriter:
                rewriter.keep(op)
                if op.kind == "matmul":
                    rewriter.replace(op.result, rewriter.call(halved, op.result))
            return rewriter.finish()

    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), np.ones((8, 4), "f")
    engine = auto.Engine(model, nn.MSELoss(), sgd(model), strategy=MP, passes=[Halves(), Halves()])
    assert engine.dry_run(x, x, world_size=2).count("= scale(") >= 4
