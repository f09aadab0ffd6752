"""The entrance for static-graph scripts."""

import numpy as np
import paddle
import pytest
from parity import merged, sharded
from static_scripts import assert_static_matches, feeds, momentum, network, static_mode

from autostrategy import auto


@pytest.mark.parametrize(("declared", "sizes"), [(-1, (8, 5, 1)), (4, (8, 8))])
def test_a_script_matches_paddles_executor(declared, sizes):
    assert_static_matches(merged(2), declared, sizes)


def test_another_optimizer_runs_too():
    assert_static_matches(merged(2), -1, (8, 8), lambda: paddle.optimizer.RMSProp(0.01, epsilon=1e-3))


@pytest.fixture
def program():
    main, startup = paddle.static.Program(), paddle.static.Program()
    with static_mode(), paddle.static.program_guard(main, startup):
        yield main, startup


def test_weights_in_the_scope_are_the_start_and_follow_training(program):
    _, loss = network(-1)
    paddle.static.Executor().run(program[1])
    in_scope = paddle.static.global_scope().find_var("last.bias").get_tensor()
    in_scope.set(np.arange(5, dtype="float32"), paddle.CPUPlace())
    trainer = auto.parallelize(loss, momentum())
    np.testing.assert_array_equal(trainer.state_dict()["last.bias"], np.arange(5))
    (fetched,) = trainer.run(feeds([4])[0], fetch_list=["last.bias"])
    assert not np.array_equal(fetched, np.arange(5))
    np.testing.assert_array_equal(np.array(in_scope), fetched)


def test_a_dry_run_allocates_no_weights_and_leaves_the_program_alone(program):
    _, loss = network(-1)
    before = str(program[0])
    text = auto.parallelize(loss, momentum(), sharded(3)).dry_run(feeds([16])[0], world_size=8, rank=3)
    assert "rank 3 of 8" in text and "f32[2, 16]" in text
    assert not paddle.static.global_scope().var("last.bias").get_tensor()._is_initialized()
    assert str(program[0]) == before


def test_a_wrong_declared_size_names_the_right_one(program):
    _, loss = network(8)
    with pytest.raises(auto.ModelError, match=r"'x' is declared with shape \[8, 3, 4\].* declare it as \[4, 3, 4\]"):
        auto.parallelize(loss, momentum(), merged(2)).run(feeds([8])[0])


def test_bad_feeds_and_fetches_are_explained(program):
    _, loss = network(-1)
    trainer, (feed,) = auto.parallelize(loss, momentum()), feeds([4])
    with pytest.raises(auto.ModelError, match="feed lacks 'y'"):
        trainer.run({"x": feed["x"]})
    with pytest.raises(auto.ModelError, match="'y' is declared as int64, but is fed float32"):
        trainer.run(feed | {"y": feed["y"].astype("float32")})
    with pytest.raises(auto.ModelError, match="fetch_list holds 'nothing'"):
        trainer.run(feed, ["nothing"])


def test_minimize_as_well_is_refused(program):
    _, loss = network(-1)
    momentum().minimize(loss)
    with pytest.raises(auto.ModelError, match=r"do not call optimizer\.minimize"):
        auto.parallelize(loss, momentum()).run(feeds([4])[0])


@pytest.mark.parametrize("declared", [-1, 4])
def test_a_sum_divided_by_the_batch_size_is_a_mean(program, declared):
    x = paddle.static.data("x", [declared, 3], "float32")
    weight = paddle.static.create_parameter([3], "float32", "w", default_initializer=paddle.nn.initializer.Constant(1))
    loss = (x * weight).sum() / (declared if declared > 0 else paddle.shape(x)[0].astype("float32"))
    trainer = auto.parallelize(loss, paddle.optimizer.SGD(1.0), merged(2))
    rows = np.arange(24, dtype="float32").reshape(8, 3)
    assert trainer.run({"x": rows}, [loss])[0] == pytest.approx(rows.sum() / 8)
    np.testing.assert_allclose(trainer.state_dict()["w"], 1 - rows.mean(0))
