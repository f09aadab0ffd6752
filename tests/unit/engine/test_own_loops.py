"""Errors and corner cases on one rank. tests/distributed/test_own_loops.py has the layouts."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from effects import logged
from own_optimizers import Together, three
from paddle import nn
from parity import MLP_TASK, adamw, assert_same_weights, eager_step, sgd, sharded, weights_of
from runs import engine_for
from safetensors.numpy import load_file

from autostrategy import auto

FIRST, SECOND = MLP_TASK.batches([8, 8])
EMA = {"ema": {"enable": True, "decay": 0.5}}


@pytest.fixture(scope="module")
def released():
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=sharded(3))
    engine.step(*FIRST)
    yield model


@pytest.mark.parametrize(
    "use",
    [
        lambda x, model: F.linear(x, model[2].weight),
        lambda x, model: x @ model[2].weight,
        lambda x, model: paddle.concat([x, model[2].weight]),
        lambda x, model: paddle.to_tensor(model[2].weight),
        lambda x, model: model[2].weight.T,
        lambda x, model: x.set_value(model[2].weight),
        lambda x, model: x.copy_(model[2].weight, True),
        lambda x, model: x.__setitem__(slice(None), model[2].weight),
        lambda x, model: MLP_TASK.build().set_state_dict(model.state_dict()),
        lambda x, model: paddle.save(model.state_dict(), "weights.pdparams"),
        lambda x, model: model.to(dtype="float64"),
    ],
)
def test_any_use_of_a_released_weight_names_the_way_out(released, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(auto.ModelError, match=r"with engine\.whole_weights"):
        use(paddle.ones(released[2].weight.shape), released)


def test_a_lazy_model_has_its_weights_within_the_block_before_any_batch():
    with paddle.LazyGuard():
        model = MLP_TASK.build()
    engine, plain = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=sharded(3)), MLP_TASK.build()
    with engine.whole_weights():
        model[0].bias.set_value(model[0].bias + 1)
        plain.set_state_dict(model.state_dict())
    engine.step(*FIRST)
    eager_step(plain, MLP_TASK.loss, sgd(plain), *FIRST)
    assert_same_weights(engine.state_dict(), weights_of(plain))


def test_the_parts_of_an_update_must_come_in_order():
    engine = engine_for(MLP_TASK, {})
    for call in (engine.update, engine.gradients):
        with pytest.raises(auto.ModelError, match=r"no gradients .* call backward"):
            call()
    engine.backward(*FIRST)
    for call in (lambda: engine.step(*FIRST), engine.offload_states):
        with pytest.raises(auto.ModelError, match=r"call update\(\) or clear_grad\(\) first"):
            call()
    with pytest.raises(auto.ModelError, match="nothing has no gradient"):
        engine.update({"nothing": np.zeros(1)})
    with pytest.raises(auto.ModelError, match=r"0\.bias has shape \[12\], and was given \[1\]"):
        engine.update({"0.bias": np.zeros(1)})
    engine.update()
    eager_step(plain := MLP_TASK.build(), MLP_TASK.loss, sgd(plain), *FIRST)
    assert_same_weights(engine.state_dict(), weights_of(plain))


def test_weights_may_be_moved_between_backward_and_update():
    """Sharpness-aware minimization: the gradient at a point nearby is applied where the weights were."""
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    engine, start = auto.Engine(model, MLP_TASK.loss, adamw(model), strategy=sharded(3)), weights_of(plain)
    engine.backward(*FIRST)
    nearby = {key: start[key] + gradient for key, gradient in engine.gradients().items()}
    engine.clear_grad()
    for each in (model, plain):
        each.set_state_dict(nearby)
    engine.backward(*FIRST)
    MLP_TASK.loss(plain(paddle.to_tensor(FIRST[0])), paddle.to_tensor(FIRST[1])).backward()
    for each in (model, plain):
        each.set_state_dict(start)
    engine.update(), adamw(plain).step()
    assert_same_weights(engine.state_dict(), weights_of(plain))


def test_fit_ticks_every_schedule_of_a_list_and_a_checkpoint_keeps_them(tmp_path):
    def scheduled(model):
        return three(model)[::-1]

    engine, plain, data = engine_for(MLP_TASK, {}, scheduled), MLP_TASK.build(), list(zip(*FIRST))
    engine.fit(data, batch_size=4, verbose=0)
    engine.save(tmp_path)
    (engine := engine_for(MLP_TASK, {}, scheduled)).load(tmp_path)
    engine.step(*SECOND)
    theirs = Together(scheduled(plain))
    for batch in ([array[:4] for array in FIRST], [array[4:] for array in FIRST], SECOND):
        eager_step(plain, MLP_TASK.loss, theirs, *batch)
        theirs.members[1]._learning_rate.step()
    assert_same_weights(engine.state_dict(), weights_of(plain))


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        (lambda model: [], "needs at least one"),
        (lambda model: [sgd(model), adamw(model[2])], r"2\.weight is in optimizers 0 and 1"),
        (lambda model: [sgd(model), "adam"], "is a str"),
    ],
)
def test_a_bad_list_of_optimizers_is_refused(optimizers, message):
    with pytest.raises(auto.ModelError, match=message):
        engine_for(MLP_TASK, {}, optimizers)


def test_fit_validates_with_the_averages_and_trains_without_them():
    engine, plain, data = engine_for(MLP_TASK, EMA), engine_for(MLP_TASK, {}), list(zip(*FIRST))
    found = engine.fit(data, batch_size=8, epochs=2, valid_data=data, verbose=0).history["val_loss"]
    raw = plain.fit(data, batch_size=8, epochs=2, valid_data=data, verbose=0).history["val_loss"]
    with engine.ema_weights():
        assert found[-1] == engine.evaluate(data, batch_size=8, verbose=0)["loss"] > raw[-1]
    assert_same_weights(engine.state_dict(), plain.state_dict())


def test_the_block_of_averages_refuses_what_would_mix_them_up_with_the_weights(tmp_path):
    with pytest.raises(auto.StrategyError, match=r"set ema\.enable"), engine_for(MLP_TASK, {}).ema_weights():
        pass
    engine = engine_for(MLP_TASK, EMA)
    engine.step(*FIRST)
    engine.save(tmp_path)
    with engine.ema_weights():
        for call in (lambda: engine.step(*FIRST), lambda: engine.load(tmp_path)):
            with pytest.raises(auto.ModelError, match=r"within `with engine\.ema_weights"):
                call()
    with pytest.raises(auto.StrategyError, match=r"ema\.exclude: 'gamma' matches no key"):
        engine_for(MLP_TASK, {"ema": {"enable": True, "exclude": ["gamma"]}}).step(*FIRST)


def test_averages_are_exported_and_a_checkpoint_from_within_the_block_has_both(tmp_path, command):
    engine, other = (engine_for(MLP_TASK, {"ema": EMA["ema"] | {"decay_type": "threshold"}}) for _ in range(2))
    engine.step(*FIRST), engine.step(*SECOND)
    with engine.ema_weights():
        engine.save(tmp_path / "run")
        engine.export(tmp_path / "engine.safetensors")
        averages = engine.state_dict()
    command("export", tmp_path / "run", tmp_path / "command.safetensors", "--ema")
    for name in ("engine", "command"):
        assert_same_weights(load_file(tmp_path / f"{name}.safetensors"), averages)
    other.load(tmp_path / "run")
    assert_same_weights(other.state_dict(), engine.state_dict())
    assert not np.allclose(averages["0.weight"], other.state_dict()["0.weight"])


def averaging(kind):
    return {"ema": {"enable": True, "decay": 0.999, "decay_type": kind}}


def assert_averages_are_near(engine):
    weights = engine.state_dict()
    with engine.ema_weights():
        for key, average in engine.state_dict().items():
            assert 0.5 < np.linalg.norm(average) / np.linalg.norm(weights[key]) < 1.5 or "bias" in key, key


def test_averages_keep_their_size_when_layers_freeze_and_thaw():
    model = nn.Sequential(nn.Linear(7, 12), nn.BatchNorm1D(12), nn.Linear(12, 5))
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=averaging("normal"))
    model[0].weight.stop_gradient = True
    for number in range(12):
        if number == 2:
            model[0].weight.stop_gradient, model[1].weight.stop_gradient, model[1].bias.stop_gradient = (
                False,
                True,
                True,
            )
            model[1].eval()
        engine.step(*FIRST)
    assert_averages_are_near(engine)


@pytest.mark.parametrize(("before", "after"), [("normal", "constant"), ("constant", "normal")])
def test_averages_keep_their_size_under_another_decay_type(before, after, tmp_path):
    first, second = (engine_for(MLP_TASK, averaging(kind)) for kind in (before, after))
    first.step(*FIRST)
    first.save(tmp_path)
    second.load(tmp_path)
    second.step(*SECOND)
    assert_averages_are_near(second)


def test_a_step_of_ones_own_is_noted_where_it_matters(tmp_path):
    def looking_ahead(model):
        return paddle.incubate.LookAhead(adamw(model))

    assert "gets only some of the weights" in engine_for(MLP_TASK, sharded(1), looking_ahead).dry_run(*FIRST, 2)
    engine = engine_for(MLP_TASK, {}, looking_ahead)
    engine.step(*FIRST)
    with logged() as notes:
        engine.save(tmp_path)
    assert ["only its accumulators" in note for note in notes] == [True]
