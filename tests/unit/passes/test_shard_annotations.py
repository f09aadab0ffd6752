import numpy as np
import paddle
import pytest
from paddle import nn
from parity import Task, features, sgd
from split_models import ANNOTATED_TASK, MP, compiled, splits, stack
from static_scripts import static_mode

from autostrategy import auto
from autostrategy.annotations import mesh as meshes
from autostrategy.annotations import seed as seeds
from autostrategy.graph import Shard

DP = {"mesh": {"dp": 2}}


@pytest.fixture(autouse=True)
def no_global_state(monkeypatch):
    monkeypatch.setattr(meshes, "_global", None)
    monkeypatch.setattr(seeds, "_seed", None)


def annotating(inside=lambda model, x, hidden: None, ahead=lambda model: None):
    """A two-layer task that calls `ahead` when it is built, and `inside` in forward."""

    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(7, 8), nn.Linear(8, 6)
            ahead(self)

        def forward(self, x):
            hidden = paddle.tanh(self.up(x))
            inside(self, x, hidden)
            return self.down(hidden)

    return Task(Model, features(7))


def pair(name="x"):
    return auto.ProcessMesh([0, 1], [name])


def test_annotations_override_the_pairs():
    found = splits(compiled(ANNOTATED_TASK, MP).plan(0).graph)
    axes = {name: split.dim for name, split in found.items() if name.endswith("weight")}
    assert axes == {"layers.1.weight": 1, "layers.2.weight": 0, "layers.3.weight": 1}


def test_a_weight_may_be_annotated_within_forward():
    task = annotating(lambda model, x, hidden: auto.shard_tensor(model.down.weight, pair(), [None, "x"]))
    assert splits(compiled(task, MP).plan(0).graph) == {"down.weight": Shard(1)}


def test_an_activation_that_is_annotated_whole_is_not_split():
    task = annotating(lambda model, x, hidden: auto.shard_tensor(hidden, pair(), [None, None]))
    assert splits(compiled(task, MP).plan(0).graph) == {}


def test_an_annotation_survives_amp():
    task = annotating(lambda model, x, hidden: auto.shard_tensor(hidden, pair(), [None, None]))
    assert splits(compiled(task, MP | {"amp": {"enable": True, "level": "o2"}}).plan(0).graph) == {}


def test_a_batch_over_dp_changes_nothing():
    mesh = auto.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])

    def inside(model, x, hidden):
        auto.shard_tensor(x, mesh, ["x", None])
        auto.shard_tensor(hidden, mesh, ["x", "y"])

    plain, annotated = (compiled(task, MP, 4).plan(0).graph for task in (annotating(), annotating(inside)))
    assert [op.kind for op in annotated.ops] == [op.kind for op in plain.ops]


@pytest.mark.parametrize(
    ("inside", "strategy", "line"),
    [
        (lambda m, x, h: auto.shard_tensor(m.up.weight, pair(), [None, "x"]), DP, "{dp: 1, mp: 2, pp: 1}"),
        (lambda m, x, h: auto.shard_tensor(h, pair(), [None, "x"]), DP, "{dp: 1, mp: 2, pp: 1}"),
        (lambda m, x, h: auto.shard_tensor(x, pair("dp"), ["dp", None]), MP, "{dp: 2, mp: 1, pp: 1}"),
        (lambda m, x, h: auto.shard_tensor(h, auto.ProcessMesh([1]), None), DP, "{dp: 1, mp: 1, pp: 2}"),
        (
            lambda m, x, h: auto.shard_tensor(h, auto.ProcessMesh([[0, 1], [2, 3]]), ["d0", "d1"]),
            MP,
            "{dp: 2, mp: 2, pp: 1} and start 4 ranks",
        ),
    ],
    ids=["weight", "activation", "input", "stage", "larger"],
)
def test_an_annotation_that_does_not_fit_is_refused_with_the_mesh_to_write(inside, strategy, line):
    with pytest.raises(auto.StrategyError) as caught:
        compiled(annotating(inside), strategy)
    assert f"write mesh: {line}" in str(caught.value)


@pytest.mark.parametrize(
    ("inside", "world_size", "expected"),
    [
        (lambda m, x, h: auto.shard_tensor(m.up.weight, pair(), [None, "x"]), 2, "dp=1 x mp=2 x pp=1"),
        (lambda m, x, h: auto.shard_tensor(x, pair(), ["x", None]), 2, "dp=2 x mp=1 x pp=1"),
        (lambda m, x, h: auto.shard_tensor(h, auto.ProcessMesh([[0, 1], [2, 3]]), ["d0", "d1"]), 4, "dp=2 x mp=2"),
        (lambda m, x, h: auto.shard_op(paddle.tanh, pair(), [[None, "x"]])(h), 2, "dp=1 x mp=2 x pp=1"),
        (lambda m, x, h: auto.shard_tensor(h, auto.ProcessMesh([2, 3]), None), 4, "dp=2 x mp=1 x pp=2"),
    ],
    ids=["weight", "input", "both", "shard_op", "stage"],
)
def test_the_mesh_follows_from_the_annotations_where_the_strategy_sets_none(inside, world_size, expected):
    assert expected in str(compiled(annotating(inside), {}, world_size).mesh)


@pytest.mark.parametrize("world_size", [1, 4])
def test_annotations_for_another_number_of_ranks_say_how_many_to_start(world_size):
    task = annotating(lambda model, x, hidden: auto.shard_tensor(hidden, pair(), [None, "x"]))
    with pytest.raises(auto.StrategyError, match=f"up to rank 1, but the job has {world_size} .*start 2"):
        compiled(task, {}, world_size)


@pytest.mark.parametrize(
    ("spec", "name", "message"), [([None, "dp"], "dp", "stage: 3"), (["x", None], "x", "splits 7 elements over 2")]
)
def test_a_split_of_a_weight_that_no_mesh_gives_is_refused(spec, name, message):
    with pytest.raises(auto.StrategyError, match=f"up.weight: .*{message}"):
        compiled(annotating(ahead=lambda model: auto.shard_tensor(model.up.weight, pair(name), spec)), MP)


def test_ops_and_weights_bear_the_ranks_of_their_mesh():
    class Staged(nn.Sequential):
        def forward(self, x):
            with auto.ProcessMesh([0, 1]):
                x = self[1](self[0](x))
            return auto.shard_op(self[2], auto.ProcessMesh([2, 3]))(x)

    def make():
        model = Staged(*stack(7, 8, 5))
        auto.shard_tensor(model[2].weight, auto.ProcessMesh([2, 3]), None)
        return model

    traced = compiled(Task(make, features(7)), {"mesh": {"mp": 2, "pp": 2}}, 4).history[0][1]
    assert [op.marks["mesh"] for op in traced.ops if op.kind == "matmul"] == ["0,1", "2,3"]
    assert traced.variables["2.weight"].marks["mesh"] == "2,3"
    with pytest.raises(auto.StrategyError, match="mp: 2, pp: 2"):
        compiled(Task(lambda: Staged(*stack(7, 8, 5)), features(7)), MP)


def test_a_static_script_is_annotated_by_value_and_by_name():
    with static_mode():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            auto.create_mesh([("dp", 2), ("mp", 2)])
            x = paddle.static.data("x", [-1, 8], "float32")
            auto.shard_tensor("x", shard_spec=["dp", None])
            first, second = nn.Linear(8, 4, bias_attr=False), nn.Linear(4, 6, bias_attr=False)
            auto.shard_tensor(first.weight, shard_spec=["mp", None])
            result = second(first(x))
            loss = result.square().mean()
            auto.shard_tensor(result, shard_spec=["dp", "mp"])
        feed = {"x": np.ones((4, 8), "float32")}
        text = auto.parallelize(loss, paddle.optimizer.SGD(0.1), MP).dry_run(feed, world_size=4)
        assert "f32[4@mp, 4]" in text and "f32[4, 3@mp]" in text
        with pytest.raises(auto.StrategyError, match="dp: 2, mp: 2, pp: 1"):
            auto.parallelize(loss, paddle.optimizer.SGD(0.1), {"mesh": {"dp": 4}}).dry_run(feed, world_size=4)
        assert "f32[4@mp, 4]" in auto.parallelize(loss, paddle.optimizer.SGD(0.1), {}).dry_run(feed, world_size=4)


def test_a_process_mesh_behaves_as_paddles():
    ours = auto.create_mesh([("dp", 2), ("pp", 3), ("mp", 2)])
    assert auto.get_mesh() is ours
    assert (ours.shape, ours.get_dim_size("pp"), ours.get_rank_by_dim_and_process_id("pp", 9)) == ([2, 3, 2], 3, 1)
    stage = ours.get_mesh_with_dim("pp", 1)
    assert (stage.process_ids, stage.dim_names) == ([2, 3, 8, 9], ["dp", "mp"])
    assert stage == ours[:, 1] == auto.ProcessMesh(shape=[2, 2], process_ids=[2, 3, 8, 9])
    assert ours[1, 2, 0].process_ids == [10]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: auto.ProcessMesh([0, 0]), "distinct ranks"),
        (lambda x: auto.ProcessMesh([[0], [1, 2]]), "do not form an array"),
        (lambda x: auto.ProcessMesh([0, 1], ["a", "b"]), "list of 1"),
        (lambda x: auto.create_mesh([2, 2]), "names and sizes"),
        (lambda x: auto.shard_tensor(x, None, [None]), "pass an auto.ProcessMesh"),
        (lambda x: auto.shard_tensor(x, pair(), ["y"]), r"among \['x'\]"),
        (lambda x: auto.shard_tensor(x, pair(), [None, "x"]), r"shape \[4\]"),
        (lambda x: auto.shard_op(paddle.add, pair(), [None])(x, x), "1 shard specs for 2"),
        (lambda x: auto.shard_op(paddle.add, pair(), chunk_id=1), "does not take chunk_id"),
        (lambda x: auto.parallel_manual_seed(-1), "at least 0"),
    ],
)
def test_a_bad_annotation_is_explained(call, message):
    with pytest.raises(auto.ModelError, match=message):
        call(paddle.ones([4]))


def test_parallel_manual_seed_sets_the_dropout_masks():
    task = Task(lambda: nn.Sequential(nn.Linear(7, 32), nn.Dropout(), nn.Linear(32, 5)), features(7))

    def loss(*seed):
        model = task.build()
        auto.parallel_manual_seed(*seed)
        return auto.Engine(model, task.loss, sgd(model)).step(*task.batches([4])[0])

    assert loss(1) == loss(1)
    assert len({loss(1), loss(2), loss(1, "other")}) == 3
