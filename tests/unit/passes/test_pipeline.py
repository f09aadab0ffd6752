"""Where graphs are cut, seen in the compiled plans of one process. test_pipeline_ranks.py runs them."""

import itertools
import random

import paddle
import pytest
from paddle import nn
from parity import GPT_TASK, LLAMA_TASK, MLP_TASK, Task, assert_matches, features, sgd
from pipeline_models import (
    LOOPING_TASK,
    PENALISED_TASK,
    Annotated,
    Selecting,
    Siamese,
    Skipping,
    Stack,
    frozen_but_last_block,
    normalized,
    piped,
    task,
)

from autostrategy import auto
from autostrategy.backend import modes
from autostrategy.compiler.compiler import Compiler
from autostrategy.compiler.request import Request
from autostrategy.engine import dry_run_text
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph.ir import LOAD, STORE
from autostrategy.models.gpt import GPT
from autostrategy_passes.pipeline.balance import balanced


def session_for(model_task, strategy):
    model = model_task.build()
    return auto.Engine(model, model_task.loss, sgd(model), strategy=strategy)._session


def compiled(model_task, strategy, samples=8):
    batch = Batch.of(*model_task.batches([samples])[0])
    return DryRun(session_for(model_task, strategy), batch, strategy["mesh"]["pp"], None, None)


def bucket_of(run):
    """The chunks that hold each weight."""
    return {member.name: bucket.stages for bucket in run.plan(0).graph.buckets for member in bucket.members}


def layer_homes(run):
    return [bucket_of(run)[f"layers.{index}.weight"] for index in range(4)]


def sent(run, chunk=0):
    return sorted((value.dtype, value.shape) for value in run.plan(0).routine("forward", chunk).gives)


@pytest.mark.parametrize("model_task", [GPT_TASK, LLAMA_TASK], ids=["gpt", "llama"])
def test_a_decoder_is_cut_between_blocks_and_sends_no_mask(model_task):
    run = compiled(model_task, piped(2))
    assert sent(run) == [("float32", (2, 8, 16))]
    for name, stages in bucket_of(run).items():
        if name.startswith("blocks."):
            assert stages == (int(name.split(".")[1]) // 2,)


def test_a_tied_weight_is_on_the_first_and_the_last_stage_only():
    tied = {name: stages for name, stages in bucket_of(compiled(GPT_TASK, piped(4))).items() if len(stages) > 1}
    assert tied == {"tokens.weight": (0, 3)}


def test_a_heavy_head_takes_blocks_off_the_last_stage():
    heavy = Task(lambda: GPT(1024, 16, 4, 4, 16), GPT_TASK.batch)
    assert bucket_of(compiled(heavy, piped(2)))["blocks.2.mlp.down.weight"] == (0,)


def test_a_frozen_stage_takes_more_blocks_and_gets_no_gradient():
    run = compiled(Task(lambda: frozen_but_last_block(GPT_TASK.make()), GPT_TASK.batch), piped(2))
    assert bucket_of(run)["blocks.2.mlp.down.weight"] == (0,)
    assert not run.plan(0).routine("backward", 0).ops and not run.plan(0).routine("backward", 1).gives


def test_a_thin_cut_is_preferred_to_an_exactly_even_one():
    def make():
        widths = [64, 64, 64, 64, 64, 64, 4, 64, 64, 64, 64, 64, 64, 64]
        return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))

    assert sent(compiled(Task(make, features(64)), piped(2))) == [("float32", (2, 4))]


def test_results_of_weights_are_sent_on_and_masks_are_computed_again():
    run = compiled(task(Skipping), piped(4))
    kinds = [op.kind for op in run.plan(0).graph.ops]
    assert kinds.count("greater_than") == 4 + 1
    assert ("bool", (2, 7)) in sent(run, 1) and ("bool", (2, 7)) in sent(run, 2)


@pytest.mark.parametrize("model_task", [task(Siamese), PENALISED_TASK], ids=["siamese", "penalty"])
def test_weights_that_are_read_again_later_stay_on_one_stage(model_task):
    assert layer_homes(compiled(model_task, piped(2))) == [(0,), (0,), (1,), (1,)]


def test_a_cut_may_cross_a_shape_that_depends_on_the_data():
    run = compiled(task(Selecting), piped(4))
    assert layer_homes(run) == [(0,), (1,), (2,), (3,)]
    assert any(-1 in shape for _, shape in sent(run, 1))


def test_a_buffer_is_loaded_and_stored_on_one_stage():
    graph = compiled(task(normalized), piped(4)).plan(0).graph
    loads, stores = ({op.args[0]: op.stage for op in graph.ops if op.impl is impl} for impl in (LOAD, STORE))
    assert loads == stores and set(loads.values()) == {0, 1, 2, 3}


def test_later_graphs_read_weights_only_where_the_first_put_them():
    session, notes = session_for(LOOPING_TASK, piped(2)), []
    compiler = Compiler(session.model, session.optimizer, session.strategy, 2, "cpu", notes.append)
    short, long = (Batch.of(*batch) for batch in LOOPING_TASK.batches([8, 4]))
    requests = [Request("train", short.specs), Request("train", long.specs), Request("eval", short.specs)]
    with modes.eager():
        graphs = [compiler.plan(request).graph for request in requests]
    for graph in graphs:
        readers = [{op.stage for op in graph.users[graph.variables[f"layers.{i}.weight"].value]} for i in range(4)]
        assert readers == [{0}, {0}, {1}, {1}]
    assert any("layers.0.weight is held by stage 0" in note for note in notes)


@pytest.mark.parametrize("pattern", ["Block", "layer:Block", r"blocks\.\d$"])
def test_vpp_seg_method_cuts_only_before_its_layers(pattern):
    found = bucket_of(compiled(GPT_TASK, piped(3, vpp_seg_method=pattern)))
    stages = [{found[name] for name in found if name.startswith(f"blocks.{index}.")} for index in range(4)]
    assert all(len(each) == 1 for each in stages) and set.union(*stages) == {(0,), (1,), (2,)}


def test_vpp_seg_method_may_cut_within_blocks():
    found = bucket_of(compiled(GPT_TASK, piped(4, vpp_seg_method="FeedForward")))
    assert (found["blocks.1.norm2.weight"], found["blocks.1.mlp.up.weight"]) == ((0,), (1,))


@pytest.mark.parametrize(
    ("meshes", "mode", "expected"),
    [
        ([[0], [1], None, None], "1F1B", [0, 1, 1, 1]),
        ([[0], [0], [0, 1], [1]], "1F1B", [0, 0, 0, 1]),
        ([[0], [1], [0], [1]], "VPP", [0, 1, 2, 3]),
    ],
)
def test_the_meshes_of_shard_op_place_the_stages(meshes, mode, expected):
    run = compiled(task(lambda: Annotated(meshes)), piped(2, mode=mode))
    assert layer_homes(run) == [(chunk,) for chunk in expected]


def test_the_meshes_of_weights_place_the_stages():
    def make():
        model = Stack()
        for layer, rank in zip(model.layers, (0, 0, 0, 1)):
            auto.shard_tensor(layer.weight, auto.ProcessMesh([rank]), [None, None])
        return model

    assert layer_homes(compiled(task(make), piped(2))) == [(0,), (0,), (0,), (1,)]


@pytest.mark.parametrize(
    ("model_task", "strategy", "message"),
    [
        (MLP_TASK, piped(5), "5 stages are asked for, but the model gives at most 4"),
        (MLP_TASK, piped(3, mode="VPP"), r"3 stages x pipeline.vpp_degree 2 = 6 chunks .* at most 4"),
        (MLP_TASK, piped(2, vpp_degree=2), "1F1B runs 1 chunk per stage"),
        (MLP_TASK, piped(1, mode="VPP", enable=True), "at least 2 stages, but there is 1"),
        (GPT_TASK, piped(2, vpp_seg_method="Blok"), "'Blok' matches no layer; the nearest are Block"),
        (GPT_TASK, piped(5, vpp_seg_method="^Block"), "each needs one of its 4 matches"),
        (task(lambda: Annotated([[0], [0], [1], [1]])), {"mesh": {"pp": 1}}, r"write `mesh: \{pp: 2\}`"),
        (task(lambda: Annotated([[0], [1], [1], [1]])), piped(3), r"write `mesh: \{pp: 2\}`"),
        (task(lambda: Annotated([[0], [1], [0], [1]])), piped(2), "layers.2 is annotated for stage 0, but reads"),
        (task(lambda: Annotated([[0], [0], [1], [1]])), piped(2, mode="VPP"), "annotations give each stage 1"),
    ],
)
def test_what_cannot_be_cut_is_refused(model_task, strategy, message):
    with pytest.raises(auto.StrategyError, match=message):
        compiled(model_task, strategy)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"generation_batch_size": 2}, "generation_batch_size has no effect"),
        ({"job_schedule_profiler_start": 2}, "job_schedule_profiler_start has no effect"),
        ({"auto_parallel_sync_shared_params": True}, "always kept equal"),
        ({"memory_limit_times": 2}, "the order of 1F1B is fixed"),
        ({"mode": "ZBH1", "program_runtimes": [1, 1, 1, 1, 1]}, "the last two times have no effect"),
        ({"pp": 1, "enable": True, "enable_send_recv_overlap": True}, "the pipeline has one stage"),
        ({"pp": 4, "steps": 3}, "only 3 of the 4 micro-batches"),
    ],
)
def test_a_setting_without_effect_is_reported(fields, text):
    (note,) = compiled(MLP_TASK, piped(**fields)).notes
    assert text in note


def test_zero_bubble_schedules_get_the_times_of_the_graph_or_of_the_user():
    wide = Task(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), features(512))
    times = compiled(wide, piped(mode="ZBH1"), samples=2048).plan(0).graph.schedule.runtimes
    assert times == pytest.approx((1, 3 / 4, 1), abs=0.15)  # the first layer has no input gradient
    given = compiled(MLP_TASK, piped(mode="ZBH1", program_runtimes=[2, 3, 1, 34, 3]))
    assert given.plan(0).graph.schedule.runtimes == (2, 3, 1)


def test_zero_bubble_schedules_put_off_the_products_of_weight_gradients():
    plan = compiled(MLP_TASK, piped(mode="ZBH1")).plan(0)
    for role in ("backward", "weight"):
        products = [op for op in plan.routine(role, 1).ops if op.kind == "matmul_grad"]
        assert [len(op.results) for op in products] == [1, 1]


def test_the_dry_run_shows_transfers_and_the_timeline():
    text = dry_run_text.text(compiled(MLP_TASK, piped(2)))
    assert ", stage=1)" in text and "= recv(stage=1)" in text and "rank 1 |" in text


@pytest.mark.parametrize("mode", ["FThenB", "ZBH1"])
def test_a_pipeline_of_one_stage_accumulates(mode):
    assert_matches(MLP_TASK, piped(1, mode=mode, enable=True))


def test_cuts_are_within_15_percent_of_the_best_balance():
    rng = random.Random(0)
    for _ in range(300):
        sizes = [rng.choice([1, 2, 5, 40]) * rng.uniform(0.5, 1) for _ in range(rng.randint(2, 9))]
        parts, (*before, total) = rng.randint(2, len(sizes)), itertools.accumulate(sizes)

        def heaviest(cuts, before=before, total=total):
            return max(b - a for a, b in itertools.pairwise([0, *(before[cut] for cut in cuts), total]))

        cuts = balanced(before, [rng.uniform(0, 9) for _ in before], total, parts)
        assert len(cuts) == parts - 1 and cuts == sorted(set(cuts))
        assert heaviest(cuts) <= 1.1501 * min(map(heaviest, itertools.combinations(range(len(before)), parts - 1)))


def test_a_model_without_matrices_is_cut_at_its_other_weights():
    def make():
        return nn.Sequential(nn.PReLU(), nn.LayerNorm(7), nn.PReLU())

    assert sorted(set(bucket_of(compiled(task(make), piped(3))).values())) == [(0,), (1,), (2,)]


def test_a_residual_network_is_cut_between_its_blocks():
    resnet = Task(lambda: paddle.vision.models.resnet18(num_classes=5), features(3, 32, 32))
    assert len(sent(compiled(resnet, piped(2, steps=1)))) == 1
