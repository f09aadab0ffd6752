"""The programs and prices of `mesh.cp`. tests/distributed/test_context_parallel.py trains them."""

import pytest
from parity import Task, tokens
from planning import cluster, searched
from runs import dry, engine_for

from autostrategy.graph.analysis import flops
from autostrategy.graph.blocks import forward_ops, repeated_layers
from autostrategy.models.llama import Llama


def llama(shared=8, length=256):
    return Task(lambda: Llama(32, 32, 8, shared, 2, 48), tokens(length))


def graph_of(task, ranks):
    return dry(task, {"mesh": {"cp": ranks}}, ranks).plan(0).graph


@pytest.mark.parametrize(("shared", "exchange"), [(8, "all_to_all_parts"), (1, "all_gather_parts")])
def test_a_rank_does_its_share_of_the_products_and_blocks_stay_whole(shared, exchange):
    whole, split = (graph_of(llama(shared), ranks) for ranks in (1, 4))
    products = [sum(flops(op) for op in graph.ops if op.kind == "matmul") for graph in (whole, split)]
    assert products[0] == 4 * products[1]
    ops = forward_ops(split)
    assert {op.kind for op in ops if op.mesh_axis == "cp" and op.layer.startswith("blocks")} == {exchange}
    assert [ops[block.stop - 1].layer for block in repeated_layers(split)] == ["blocks.0", "blocks.1"]


def test_a_dry_run_shows_and_prices_the_exchanges():
    task, fields = llama(), {"mesh": {"cp": 2}, "planner": {"cluster": cluster()}}
    engine, (batch,) = engine_for(task, fields), task.batches([2])
    assert "all_to_all_parts(" in engine.dry_run(*batch, world_size=2)
    weights = sum(4 * param.size for param in task.build().parameters())
    heads = 2 * 2 * 4 * (4 * 2 * 256 * 32) / 4  # blocks, directions and tensors; of its half, a rank sends half
    assert engine.cost(*batch, world_size=2).ranks[0]["sent_bytes"] == pytest.approx(weights + heads, rel=0.02)


def test_the_planner_splits_a_single_long_sequence():
    best = searched(llama(length=8192), 2, {"mesh": {"mp": 1}}, samples=1, memory="64GiB")[1][0]
    assert best.mesh.cp == 2


def test_shared_keys_are_gathered_before_they_are_repeated_under_amp():
    graph = dry(llama(1), {"mesh": {"cp": 2}, "amp": {"enable": True, "level": "o2"}}, 2, "gpu").plan(0).graph
    gathered = [op.result for op in forward_ops(graph) if op.kind == "all_gather_parts" and "attn" in op.layer]
    assert [value.numel for value in gathered] == [8 * 256 * 4] * 4
