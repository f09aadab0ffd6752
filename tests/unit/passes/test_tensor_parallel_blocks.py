"""The programs of blocks with adapters, shared heads, position biases and packed attention."""

import pytest
from paddle import nn
from parity import Task, features
from split_models import MP, SP, compiled, count, splits, stack
from split_transformers import DIM, HEADS, LENGTH, PACKED, TASKS, Lora

from autostrategy.graph import Shard
from autostrategy.graph.analysis import from_batch


def graph_of(task, strategy=MP, device=None):
    return compiled(task, strategy, device=device).plan(0).graph


def whole_in_a_block(graph):
    matrices = (name for name, variable in graph.variables.items() if len(variable.value.shape) > 1)
    whole = (name for name in matrices if name.startswith("blocks.1.") and name not in splits(graph))
    return {name.removeprefix("blocks.1.").removeprefix("attention.") for name in whole}


def gathered(graph):
    return [op.args[0] for op in graph.ops if op.kind == "all_gather"]


def assert_two_sums_each_way(graph):
    assert [count(graph, "all_reduce", role) for role in ("forward", "backward", "weight")] == [4, 4, 0]
    assert from_batch(graph).isdisjoint(gathered(graph))


WHOLE = {
    "lora": {"q.a", "k.a", "v.a", "out.b", "up.a", "down.b"},
    "lora_on_q_and_v": {"q.a", "v.a"},
    "one_key_head": {"k.weight", "v.weight"},
    "fused_one_key_head_lora": {"qkv.a", "out.b", "up.a", "down.b"},
}


@pytest.mark.parametrize("name", TASKS)
def test_a_block_has_two_all_reduces_each_way_and_splits_its_matrices(name):
    run = compiled(TASKS[name], MP)
    graph = run.plan(0).graph
    assert_two_sums_each_way(graph)
    assert whole_in_a_block(graph) == WHOLE.get(name, set())
    assert not gathered(graph) or name.startswith("fused_one_key_head")
    assert ["whole of head.weight:" in note for note in run.notes] == [True]


@pytest.mark.parametrize("name", TASKS)
def test_sp_has_two_reduce_scatters_each_way(name):
    graph = graph_of(TASKS[name], SP)
    assert [count(graph, "reduce_scatter", role) for role in ("forward", "backward")] == [4, 3]
    assert count(graph, "all_reduce", "backward") == 1  # the first block gets the whole sequence


def test_an_adapter_is_split_as_its_base_is():
    found = splits(graph_of(TASKS["lora"]))
    assert found["blocks.0.attention.q.b"] == found["blocks.0.attention.q.weight"] == Shard(1)
    assert found["blocks.0.attention.out.a"] == found["blocks.0.attention.out.weight"] == Shard(0)


def test_the_rank_of_an_adapter_stays_whole_without_a_pair_but_a_narrow_pair_is_split():
    assert not splits(graph_of(Task(lambda: Lora(8, 5), features(8))))
    narrow = Task(lambda: stack(8, 2, 5, between=nn.Identity), features(8))
    assert set(splits(graph_of(narrow))) == {"0.weight", "0.bias", "2.weight"}


@pytest.mark.parametrize(
    ("name", "weight"),
    [("lora", "q.a"), ("lora", "out.b"), ("one_key_head", "k.weight"), ("normed_heads", "norm.bias")],
)
def test_the_gradient_of_a_whole_weight_within_a_pair_is_summed_in_its_bucket(name, weight):
    graph = graph_of(TASKS[name])
    assert "mp" in graph.bucket_of[f"blocks.0.attention.{weight}"].reduced_over
    assert "mp" not in graph.bucket_of["blocks.0.norm1.weight"].reduced_over


def test_of_a_fused_projection_only_the_columns_of_a_single_key_head_are_gathered():
    graph = graph_of(TASKS["fused_one_key_head"])
    assert splits(graph)["blocks.0.attention.qkv.weight"] == Shard(1, (HEADS * DIM, DIM, DIM))
    assert {value.shape[-1] for value in gathered(graph)} == {DIM // 2}


def test_a_projection_whose_sections_all_divide_stays_one_matmul():
    graph = graph_of(TASKS["fused_groups"])
    assert sum(op.kind == "matmul" and op.layer == "blocks.0.attention.qkv" for op in graph.ops) == 1


def test_a_table_of_position_biases_is_split_by_head():
    assert splits(graph_of(TASKS["position_bias"]))["distances.weight"] == Shard(1)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", PACKED)
def test_packed_attention_is_split_by_head(name, device):
    graph = graph_of(PACKED[name], device=device)
    assert_two_sums_each_way(graph)
    assert not whole_in_a_block(graph)
    assert not gathered(graph) or name == "one_key_head"


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("kernel", "flash_attn_qkvpacked", (4, LENGTH, 4, 1, DIM)),
        ("one_key_head", "flash_attn_qkvpacked", (4, LENGTH, 4, 1, DIM)),
        ("end_to_end", "flash_attn_varlen_qkvpacked", (4 * LENGTH, 4, 1, DIM)),
    ],
)
def test_each_rank_packs_its_own_heads_for_the_kernel(name, kind, shape):
    graph = graph_of(PACKED[name], device="gpu")
    assert [op.args[0].shape for op in graph.ops if op.kind == kind] == [shape] * 2
    assert sum(op.kind == f"{kind}_grad" for op in graph.ops) == 2
