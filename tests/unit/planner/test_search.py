"""The search, and `autostrategy plan`."""

import itertools
import json
import re
from contextlib import suppress

import paddle
import pytest
import yaml
from paddle import nn
from parity import GPT_TASK, MLP_TASK, Task, features, merged, sharded, tokens
from planning import cluster, searched
from runs import dry

from autostrategy import auto
from autostrategy.cli import main
from autostrategy.models.gpt import GPT
from autostrategy.planner import explain
from autostrategy.planner.search import MARGIN
from autostrategy.utils.sizes import read_bytes

LONG = Task(lambda: GPT(32, 16, 4, 2, 64), tokens(64))  # its activations outweigh its weights
WIDE = Task(
    lambda: nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh()))), features(256)
)
SLOW_LINK = cluster(bandwidth=10**7, latency=1e-4)


def exhaustive():
    spread = [{}, *map(sharded, (1, 2, 3)), {"mesh": {"mp": 2}}, {"mesh": {"mp": 2, "sp": True}}]
    layouts = [merged(steps, **fields) for fields in spread for steps in (1, 4)]
    for mode, steps in itertools.product(("1F1B", "ZBH1", "ZBVPP"), (4, 8)):
        pipeline = {"schedule_mode": mode, "accumulate_steps": steps, "vpp_degree": 1 + ("VPP" in mode)}
        layouts.append({"mesh": {"pp": 2}, "pipeline": pipeline})
    for fields, recompute in itertools.product(layouts, (False, True)):
        yield auto.Strategy(fields | {"recompute": {"enable": recompute}, "fused_passes": {"enable": True}})


@pytest.mark.parametrize("task", [LONG, WIDE], ids=["long", "wide"])
@pytest.mark.slow
def test_no_strategy_of_a_sweep_is_predicted_to_be_faster(task):
    free, (best, *_) = searched(task, 2, on=SLOW_LINK)
    swept = []
    for strategy in exhaustive():
        with suppress(auto.StrategyError):
            swept.append(free.problem.price(strategy, 2, {}))
    assert best.seconds <= 1.01 * min(each.seconds for each in swept)
    limit = int(1.1 * min(each.figures.peak_bytes for each in swept))
    tight, (small, *_) = searched(task, 2, on=SLOW_LINK, memory=limit)
    assert small.figures.peak_bytes * MARGIN <= limit
    assert small.seconds <= 1.01 * min(each.seconds for each in swept if tight.fits(each))


def test_heavy_weights_on_a_slow_link_are_not_copied():
    assert searched(WIDE, 2, on=SLOW_LINK)[1][0].mesh.dp == 1


def test_only_as_many_blocks_are_recomputed_as_the_limit_needs():
    fixed = {"gradient_merge": {"enable": False}, "sharding": {"enable": False}, "fused_passes": {"enable": True}}
    free = searched(LONG, 1, fixed)[1][0]
    assert not free.strategy.recompute.enable
    tight = searched(LONG, 1, fixed, memory=int(0.85 * free.figures.peak_bytes))[1][0]
    assert tight.strategy.recompute.enable and tight.strategy.recompute.no_recompute_segments == [1]


def test_state_is_offloaded_only_when_nothing_else_fits():
    free = searched(WIDE, 1)[1][0]
    tight = searched(WIDE, 1, memory=int(0.8 * free.figures.peak_bytes))[1][0]
    assert (free.strategy.offload.optimizer.device, tight.strategy.offload.optimizer.device) == ("none", "nvme")


@pytest.mark.parametrize(
    "fields",
    [
        {"mesh": {"dp": 1}, "fused_passes": {"enable": False}},
        {"mesh": {"mp": 2, "sp": True}, "sharding": {"stage": 3}, "recompute": {"enable": True}},
        {"pipeline": {"schedule_mode": "VPP", "micro_batch_size": 2}, "amp": {"enable": True}},
        {"pipeline": {"enable": False}, "gradient_merge": {"k_steps": 2}, "sharding": {"degree": 2, "enable": True}},
    ],
)
def test_fields_that_are_set_stay_and_take_effect(fields, monkeypatch):
    monkeypatch.setattr("autostrategy.planner.search._MOST_TRIALS", 6)
    given = auto.Strategy(fields).assigned()
    for candidate in searched(GPT_TASK, 4, fields, samples=4)[1]:
        if candidate.chosen:
            assert candidate.strategy.assigned().items() >= given.items() and not given.keys() & candidate.chosen.keys()
            assert not [note for note in candidate.notes if "no effect" in note and "amp" not in note]
            assert not [field for field in candidate.chosen if field.startswith(("amp", "qat", "compression"))]


class Centred(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y - y.max(axis=0, keepdim=True)


@pytest.mark.parametrize(
    ("task", "fields", "dp", "note"),
    [
        (Task(lambda: Centred(7, 5), features(7)), {}, {1, 2}, "relates the samples"),
        (Task(lambda: nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1D(5)), features(7)), {}, {1, 2}, "batch norm"),
        (WIDE, {"gradient_scale": False}, {2}, "gradient_scale: the result depends on the dp size"),
        (WIDE, {"split_data": False}, {2}, "split_data: the result depends on the dp size"),
    ],
)
def test_it_leaves_alone_what_would_change_the_result(task, fields, dp, note):
    search, candidates = searched(task, 2, fields, on=SLOW_LINK)
    assert {each.mesh.dp for each in candidates} <= dp and note in search.notes[0]
    assert fields or {each.micro_batches for each in candidates} == {1}


def test_summed_merge_steps_are_not_multiplied():
    candidates = searched(WIDE, 1, {"gradient_merge": {"avg": False, "k_steps": 4}})[1]
    assert {each.micro_batches for each in candidates} == {1}


def test_annotations_decide_the_mesh():
    def annotated():
        model = MLP_TASK.build()
        auto.shard_tensor(model[0].weight, auto.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"]), [None, "mp"])
        return model

    assert {each.mesh.mp for each in searched(Task(annotated, features(7)), 4)[1]} == {2}


def test_an_optimizer_that_cannot_be_sharded_is_not():
    model = WIDE.build()
    optimizer = paddle.optimizer.Adagrad(0.1, parameters=model.parameters())
    engine = auto.Engine(model, WIDE.loss, optimizer, cluster=SLOW_LINK, strategy={"auto_mode": "full"})
    assert re.search(r"the planner chose pp=2, \w+", engine.dry_run(*WIDE.batches([8])[0], world_size=2))


def test_when_nothing_fits_it_names_the_memory_and_the_ranks_that_would():
    fields = {"offload": {"optimizer": {"device": "none"}, "param": {"device": "none"}}}
    with pytest.raises(auto.StrategyError, match=r"no strategy fits 1000.0 KiB on 2 ranks") as caught:
        searched(WIDE, 2, fields, memory="1000KiB")
    least, ranks = re.search(r"would do is (\S+) a rank, or else (\d+) ranks", str(caught.value)).groups()
    assert searched(WIDE, 2, fields, memory=least)[1][0].figures.peak_bytes <= read_bytes(least)
    assert searched(WIDE, int(ranks), fields, memory="1000KiB")[1][0].mesh.size == int(ranks)
    with pytest.raises(auto.StrategyError, match="no strategy fits"):
        searched(WIDE, 2, fields, memory=int(0.9 * read_bytes(least)))


def test_impossible_fields_are_refused_with_their_own_words():
    with pytest.raises(auto.StrategyError, match="needs a multiple of 3 ranks"):
        searched(MLP_TASK, 2, {"mesh": {"mp": 3}})
    with pytest.raises(auto.StrategyError, match="stages"):
        searched(MLP_TASK, 8, {"mesh": {"pp": 8}})


def test_the_file_holds_the_winner_whatever_text_it_is_given():
    folder = "a: b # c\n" + "long " * 40
    fields = {
        "offload": {"optimizer": {"nvme_path": folder}},
        "recompute": {"refined_ops_patterns": [{"main_ops": ["tanh"]}]},
    }
    search, (best, *_) = searched(MLP_TASK, 1, fields)
    assert auto.Strategy(yaml.safe_load(explain.commented(search, best, best.strategy))) == best.strategy


def test_plan_prints_a_file_that_dry_runs_within_the_limit(capsys, tmp_path):
    (tmp_path / "mine.yaml").write_text("auto_mode: full\namp: {enable: true, dtype: bf16}\n")
    subject = ["--world-size=4", "--model=mlp"]
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(tmp_path / "mine.yaml"), *subject, "--memory=200MiB", "--device=gpu"])
    out, err = capsys.readouterr()
    assert "an estimate for A100" in out and re.search(r"dtype: bfloat16 +# as given", out)
    assert re.search(r"chosen\n.*(slower: .* more|no faster)", err) and "over the limit" in err
    (tmp_path / "planned.yaml").write_text(out)
    planned = auto.Strategy(tmp_path / "planned.yaml")
    assert planned.auto_mode == "semi" and planned.planner.memory is None
    with pytest.raises(SystemExit, match="0"):
        main(["dry-run", str(tmp_path / "planned.yaml"), *subject, "--device=gpu", "--json"])
    assert max(rank["peak_bytes"] for rank in json.loads(capsys.readouterr().out)["ranks"]) <= 200 << 20


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--world-size=2", "--memory=lots"], "--memory: expected a size"),
        (["--device=gpu"], "give the number of ranks"),
        (["--world-size=2", "--device=tpu"], "choose cpu or gpu"),
        (["--world-size=2", "--cluster=h100", "--calibrate"], "other hardware"),
        (
            [
                "--world-size=1",
                "--cluster=h100",
                "--model=mlp",
                "--set=mesh.dp=1",
                "--set=mesh.mp=1",
                "--set=mesh.pp=1",
                "--memory=1MiB",
            ],
            "the least that would do is",
        ),
    ],
)
def test_plan_refuses(command, args, message):
    assert message in command("plan", *args, status=2)


def test_fields_that_nothing_reads_are_reported():
    notes = dry(MLP_TASK, {"planner": {"memory": "1GiB"}, "sharding": {"enable_tuning": True}}).notes
    assert any("planner.memory has no effect" in note for note in notes)
    assert "sharding.enable_tuning: no effect, as tuning.enable is off" in notes
