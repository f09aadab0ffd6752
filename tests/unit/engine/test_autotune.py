"""`tuning`: what it times, and that it leaves no trace."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import MLP_TASK, Task, adamw, features, sharded
from planning import cluster, searched
from runs import engine_for

from autostrategy import auto
from autostrategy.graph import Primitive

NOISY = Task(
    lambda: nn.Sequential(nn.Linear(7, 16), nn.BatchNorm1D(16), nn.Dropout(0.3), nn.Linear(16, 5)), features(7)
)


def tuned(**fields):
    return {"tuning": {"enable": True, **fields}, "planner": {"cluster": cluster()}}


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        for _ in range(24):
            yield np.random.normal(size=7).astype("float32"), np.random.randint(5)


def scheduled(model):
    return paddle.optimizer.AdamW(paddle.optimizer.lr.StepDecay(0.05, 1), parameters=model.parameters())


def opaque(model):
    return paddle.optimizer.Adagrad(0.05, parameters=model.parameters())


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("optimizer", [scheduled, opaque])
def test_training_after_tuning_is_bit_for_bit_that_of_the_winner(lazy, optimizer):
    def fit(strategy):
        np.random.seed(0)
        with paddle.LazyGuard() if lazy else paddle.no_grad():
            model = NOISY.build()
        engine = auto.Engine(model, NOISY.loss, optimizer(model), strategy=strategy)
        return engine, engine.fit(Stream(), batch_size=8, verbose=0).history["loss"]

    engine, losses = fit(tuned(profile_end_step=2))
    winner, expected = fit(engine.strategy)
    assert losses == expected
    np.testing.assert_equal(engine.state_dict(), winner.state_dict())


def test_a_checkpoint_that_was_loaded_is_left_as_it_is(tmp_path):
    first, batches = engine_for(MLP_TASK, {}, adamw), MLP_TASK.batches([8, 8])
    first.step(*batches[0])
    first.save(tmp_path / "saved")
    second = engine_for(MLP_TASK, tuned(), adamw)
    second.load(tmp_path / "saved")
    assert second.step(*batches[1]) == pytest.approx(first.step(*batches[1]))
    for key, value in first.state_dict().items():
        np.testing.assert_allclose(second.state_dict()[key], value, atol=1e-6)


class Clocked(auto.Pass):
    """Moves a made-up clock: each update takes the next of these seconds, by whether it recomputes."""

    phase = "schedule"

    def __init__(self, monkeypatch, plain, recomputing):
        super().__init__()
        self.now, self.seconds = 0.0, {False: iter(plain), True: iter(recomputing)}
        monkeypatch.setattr("autostrategy.engine.autotune.trials.perf_counter", lambda: self.now)

    def apply(self, graph, context):
        def run(moment, op):
            self.now += next(self.seconds[any(op.origin == "recompute" for op in graph.ops)], 0)

        rewriter = context.rewriter(graph)
        rewriter.ops += graph.ops
        rewriter.emit(Primitive("tick", run, effect=True))
        return rewriter.finish()


@pytest.mark.parametrize(
    ("fields", "recomputes"),
    [
        ({}, True),
        ({"profile_start_step": 0, "profile_end_step": 0}, False),
        ({"profile_end_step": 3}, False),
        ({"run_after_tuning": False}, False),
    ],
)
def test_the_timed_steps_decide(monkeypatch, fields, recomputes):
    model = MLP_TASK.build()
    strategy = tuned(debug=True, **fields) | {"recompute": {"enable_tuning": True}}
    clock = Clocked(monkeypatch, plain=[1, 5, 1, 1], recomputing=[3, 3, 3, 3])
    engine = auto.Engine(model, MLP_TASK.loss, adamw(model), strategy=strategy, passes=[clock])
    engine.step(*MLP_TASK.batches([8])[0])
    assert engine.strategy.recompute.enable == recomputes and not engine.strategy.fused_passes.enable
    (report,) = (note for note in engine._session._told if note.startswith("tuning timed"))
    assert re.search(r"recompute.* steps: 3.00 s", report)


def test_enable_tuning_frees_its_own_fields_and_no_others():
    fields = tuned() | sharded(3)
    fields["sharding"] |= {"enable_tuning": True, "tuning_range": [0, 2]}
    candidates = [each for each in searched(MLP_TASK, 2, fields)[1] if each.chosen]
    assert {each.strategy.sharding.enable * each.strategy.sharding.stage for each in candidates} == {0, 2}
    assert {(each.mesh.dp, each.micro_batches, each.strategy.recompute.enable) for each in candidates} == {
        (2, 1, False)
    }


@pytest.mark.slow
def test_when_every_candidate_fails_nothing_is_lost():
    engine, (inputs, labels) = engine_for(MLP_TASK, tuned()), MLP_TASK.batches([8])[0]
    before = engine.state_dict()
    with pytest.raises(auto.StrategyError, match=r"tuning.enable: every candidate failed(.|\n)*not finite"):
        engine.step(inputs * np.nan, labels)
    np.testing.assert_equal(engine.state_dict(), before)
    assert np.isfinite(engine.step(inputs, labels))
