"""Random ops that a user's pass adds are seeded as the model's own are."""

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import Task, assert_same_weights, features, sgd

from autostrategy import auto
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph import Mesh
from autostrategy.graph.check import PHASES, Checked, GraphError, check


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 8), nn.Tanh()) for _ in range(2))
    )


TASK = Task(blocks, features(8))
BATCHES = TASK.batches([6, 6])


def dropped(x):
    return nn.functional.dropout(x, 0.5)


def jittered(x):
    return x + 0.5 * paddle.randn(x.shape) * paddle.rand(x.shape)


class Noise(auto.Pass):
    def __init__(self, phase, function):
        super().__init__()
        self.phase, self.function = phase, function

    def apply(self, graph, context):
        rewriter = context.rewriter(graph)
        for op in rewriter:
            rewriter.keep(op)
            if op.kind == "tanh":
                rewriter.replace(op.result, rewriter.call(self.function, op.result))
        return rewriter.finish()


def engine_for(passes, **strategy):
    model = TASK.build()
    return auto.Engine(model, TASK.loss, sgd(model), strategy={"seed": 1, **strategy}, passes=passes)


def trained(passes, **strategy):
    engine = engine_for(passes, **strategy)
    for batch in BATCHES:
        engine.step(*batch)
    return engine.state_dict()


def compiled(passes, ranks=1, **strategy):
    return DryRun(engine_for(passes, **strategy)._session, Batch.of(*BATCHES[0]), ranks, None, None).plan(0).graph


@pytest.mark.parametrize("phase", PHASES)
def test_recompute_draws_what_forward_drew(phase):
    passes = [Noise(phase, dropped), Noise(phase, jittered)]
    assert_same_weights(trained(passes, recompute={"enable": True}), trained(passes))


def test_the_draws_follow_the_seed_and_leave_the_users_stream_alone():
    passes = [Noise("numerics", jittered)]
    first, after = trained(passes), paddle.rand([4]).numpy()
    TASK.build()
    np.testing.assert_array_equal(after, paddle.rand([4]).numpy())
    assert np.abs(first["0.0.weight"] - trained(passes, seed=2)["0.0.weight"]).max() > 1e-4


def test_every_random_op_has_its_own_seed_and_the_models_keep_theirs():
    graph = compiled([Noise("numerics", dropped), Noise("fuse", jittered)])
    numbers = [graph.feeds[op.seed].number for op in graph.ops if op.seed]
    assert sorted(numbers) == list(range(2 + 4 + 8))
    assert [graph.feeds[op.seed].number for op in graph.ops if op.seed and not op.origin] == [0, 1]


@pytest.mark.parametrize("phase", ["numerics", "select"])
@pytest.mark.parametrize("function", [dropped, jittered])
def test_mp_ranks_draw_alike_for_a_whole_tensor_and_apart_for_a_split_one(phase, function):
    graph = compiled([Noise(phase, function)], 2, mesh={"mp": 2})
    axes = {(op.layer[-1], "".join(graph.feeds[op.seed].axes)) for op in graph.ops if op.seed and op.layer[-1] != "2"}
    assert ("4", "mp") not in axes
    if (phase, function) != ("numerics", jittered):  # that noise is drawn whole, and then split
        assert axes == {("1", "mp"), ("4", "")}


def test_the_checker_refuses_a_random_op_without_a_seed():
    graph = compiled([])
    check(Checked(graph, "any", Mesh()), "fuse")
    with pytest.raises(GraphError, match=r"'forgetful' .*\(dropout in 0.2\) is random but has no seed"):
        unseeded = graph.replace(ops=tuple(op.replace(seed=None) for op in graph.ops))
        check(Checked(unseeded, "forgetful", Mesh()), "fuse")
