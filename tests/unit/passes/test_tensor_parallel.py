import pytest
from paddle import nn
from parity import GPT, GPT_TASK, LLAMA_TASK, MLP_TASK, Task, features, tokens
from split_models import (
    ENCODER_TASK,
    LAYOUTS_TASK,
    MP,
    ODD_HEAD_TASK,
    OPTIMIZED,
    SORTING_TASK,
    SP,
    compiled,
    count,
    splits,
    stack,
)
from split_rules import RULES_TASK

from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.lower import formulas
from autostrategy.graph import Shard
from autostrategy.graph.ops import TABLE, Trait


def graph_of(task, strategy):
    return compiled(task, strategy).plan(0).graph


def matrix_axes(graph):
    return {name: split.dim for name, split in splits(graph).items() if name.endswith("weight")}


@pytest.mark.parametrize(
    ("task", "blocks"),
    [(GPT_TASK, 4), (LLAMA_TASK, 4), (LAYOUTS_TASK, 5), (ENCODER_TASK, 2)],
    ids=["gpt", "llama", "fused", "encoder"],
)
def test_a_block_has_two_all_reduces_each_way_and_half_of_each_matrix(task, blocks):
    graph = graph_of(task, MP)
    needs_no_gradient = task is ENCODER_TASK  # its first attention reads the batch itself
    assert count(graph, "all_reduce", "forward") == 2 * blocks
    assert count(graph, "all_reduce", "backward") == 2 * blocks - needs_no_gradient
    assert not {"all_gather", "take_slice"} & {op.kind for op in graph.ops}
    for name, whole in task.build().state_dict().items():
        if whole.ndim == 2 and not name.startswith(("tokens", "positions", "head")):
            assert 2 * graph.variables[name].value.numel == whole.size, name


def test_a_fused_projection_is_split_section_by_section():
    found = splits(graph_of(LAYOUTS_TASK, MP))
    assert [found[f"{block}.qkv.weight"].sections for block in range(5)] == [(16, 16, 16)] * 4 + [(16, 8, 8)]
    assert found["0.up.bias"] == Shard(0, (12, 12))


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_an_mlp_is_paired_from_its_first_layer(depth):
    run = compiled(Task(lambda: stack(*[6] * (depth + 1)), features(6)), MP)
    assert matrix_axes(run.plan(0).graph) == {f"{2 * n}.weight": 1 - n % 2 for n in range(depth - depth % 2)}
    assert [f"whole of {2 * depth - 2}.weight" in note for note in run.notes] == [True] * (depth % 2)


def test_a_residual_stream_without_norms_stays_whole():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    task = Task(lambda: nn.Sequential(nn.Linear(7, 6), Residual(stack(6, 24, 6)), nn.Linear(6, 5)), features(7))
    assert matrix_axes(graph_of(task, MP)) == {"1.0.0.weight": 1, "1.0.2.weight": 0}


def test_sp_replaces_the_all_reduces_and_keeps_less():
    plain, fused, unfused = (compiled(GPT_TASK, s) for s in (MP, SP, SP | {"sp_optimization": {"enable": False}}))
    graph = fused.plan(0).graph
    assert (count(graph, "reduce_scatter", "forward"), count(graph, "all_reduce", "forward")) == (8, 1)  # the loss
    graph = unfused.plan(0).graph
    assert (count(graph, "reduce_scatter", "forward"), count(graph, "all_reduce", "forward")) == (0, 9)
    assert fused.figures()[0].activation_bytes < plain.figures()[0].activation_bytes
    assert fused.figures()[0].sent_bytes < unfused.figures()[0].sent_bytes


def test_the_optimizations_change_the_program():
    run = compiled(GPT_TASK, MP | OPTIMIZED)
    graph = run.plan(0).graph
    kinds = [op.kind for op in graph.ops]
    assert splits(graph)["tokens.weight"] == Shard(0) and "positions.weight" not in splits(graph)
    assert "parallel_cross_entropy" in kinds and "all_gather" not in kinds
    assert [graph.users[op.result][0].kind for op in graph.ops if op.kind == "on_first_rank"] == ["add"] * 8
    assert kinds.count("start_all_reduce") == 9
    start, wait = kinds.index("start_all_reduce"), kinds.index("wait")
    assert any(op.role == "weight" for op in graph.ops[start:wait])
    assert run.notes == []


def test_an_odd_vocabulary_is_padded_and_never_gathered():
    run = compiled(ODD_HEAD_TASK, MP | {"mp_optimization": OPTIMIZED["mp_optimization"]})
    graph = run.plan(0).graph
    shapes = {name: graph.variables[name].value.shape for name in splits(graph)}
    assert shapes == {"table.weight": (4, 6), "head.weight": (6, 4), "head.bias": (4,)}
    assert "all_gather" not in {op.kind for op in graph.ops} and run.notes == []


def test_heads_that_do_not_divide_stay_whole_and_are_reported_once():
    run = compiled(Task(lambda: GPT(32, 12, 3, 2, 16), tokens()), MP)
    assert {name.split(".", 2)[2] for name in matrix_axes(run.plan(0).graph)} == {"mlp.up.weight", "mlp.down.weight"}
    (note,) = [note for note in run.notes if "does not divide by 2" in note]
    assert "blocks.0.attn.out.weight" in note and "attention.py" in note


def test_an_op_without_a_rule_runs_replicated_between_split_weights():
    run = compiled(SORTING_TASK, MP)
    assert matrix_axes(run.plan(0).graph) == {"0.weight": 1, "2.weight": 0}
    (note,) = run.notes
    assert "split_models.py" in note and "argsort has no tensor-parallel rule" in note


def test_a_sequence_that_does_not_divide_is_reported():
    notes = compiled(Task(lambda: GPT(32, 16, 4, 2, 16), tokens(7)), SP | OPTIMIZED).notes
    assert notes == ["mesh.sp: a length that does not divide by 2 stays whole"]


def test_settings_without_effect_are_reported():
    def idle(task, strategy):
        return {note.split()[0] for note in compiled(task, strategy).notes if "has no effect" in note}

    fields = {f"{section}.{field}" for section in OPTIMIZED for field in OPTIMIZED[section]}
    assert idle(MLP_TASK, OPTIMIZED | {"mesh": {"sp": True}}) == fields | {"mesh.sp"}
    assert idle(Task(lambda: nn.Linear(7, 1), features(7, classes=1)), OPTIMIZED | SP) == fields | {"mesh.sp"}
    assert idle(MLP_TASK, MP | {"sp_optimization": {"enable": False}}) == {"sp_optimization.enable"}


def test_every_rule_has_an_example():
    graph = LayerModel(RULES_TASK.build(), None).trace("predict", [Spec((1, 1), "float32")])
    ruled = {kind for kind, row in TABLE.items() if row.factors and Trait.REPLICATED not in row.traits}
    # A CPU writes these out before it splits them, so test_ops.py and test_gpu_models.py check their rules.
    of_gpus = formulas.KINDS | {"linear_v2"}
    with_ep_or_cp = {"chosen", "own_part", "all_gather_parts", "all_to_all_parts", "zero_padding"}
    assert ruled - {op.kind for op in graph.ops if len(op.scope) > 1} == of_gpus | with_ep_or_cp


@pytest.mark.parametrize("strategy", [MP, MP | OPTIMIZED, SP], ids=["plain", "optimized", "sp"])
def test_a_second_batch_size_gets_the_ops_of_the_first(strategy):
    # Its two replicas take 3 and 2 samples.
    run = compiled(GPT_TASK, strategy, world_size=4, samples=5)
    first, second = ([op.kind for op in run.plan(rank).graph.ops] for rank in (0, 2))
    assert run.plan(0) is not run.plan(2) and first == second
