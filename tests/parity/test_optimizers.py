"""The user's optimizer is honoured in full."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.nn.initializer import Constant
from paddle.regularizer import L1Decay, L2Decay
from parity import (
    MLP_TASK,
    Task,
    assert_matches,
    assert_same_weights,
    eager_step,
    engine_on,
    features,
    merged,
    weights_of,
)
from workers.between_updates import SPARSE, SparseAdam, assert_sparse_matches, tables

from autostrategy import auto
from autostrategy.backend import modes
from autostrategy.compiler.plan import Plan


def with_attributes():
    slow = paddle.ParamAttr(learning_rate=0.3, regularizer=L1Decay(0.01))
    unclipped = paddle.ParamAttr(need_clip=False, regularizer=L2Decay(0.1))
    model = nn.Sequential(nn.Linear(7, 9, slow), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 5, unclipped))
    model[2].weight.stop_gradient = True
    return model


def groups(model, **second):
    return [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "learning_rate": 0.5, **second}]


def by_norm():
    return nn.ClipGradByGlobalNorm(0.2)


def is_matrix(model):
    return {param.name for param in model.parameters() if param.ndim == 2}.__contains__


def warm_up():
    return optimizer.lr.LinearWarmup(0.1, 3, 0.01, 0.1)


OPTIMIZERS = {
    "sgd_schedule": lambda m: optimizer.SGD(warm_up(), m.parameters(), weight_decay=0.05),
    "sgd_value": lambda m: optimizer.SGD(0.1, m.parameters(), grad_clip=nn.ClipGradByValue(0.02, -0.01)),
    "sgd_norm": lambda m: optimizer.SGD(0.1, m.parameters(), L1Decay(0.02), nn.ClipGradByNorm(0.1)),
    "sgd_groups": lambda m: optimizer.SGD(0.1, groups(m, weight_decay=0.1), grad_clip=by_norm()),
    "momentum": lambda m: optimizer.Momentum(0.1, 0.8, m.parameters(), True, 0.05, by_norm(), rescale_grad=0.5),
    "momentum_l1": lambda m: optimizer.Momentum(0.1, 0.8, m.parameters(), weight_decay=L1Decay(0.02)),
    "momentum_groups": lambda m: optimizer.Momentum(0.1, 0.8, groups(m, momentum=0.5, weight_decay=0.1)),
    "adam": lambda m: optimizer.Adam(0.01, 0.8, 0.9, 1e-3, m.parameters(), 0.05, by_norm()),
    "amsgrad": lambda m: optimizer.Adam(0.01, 0.8, 0.5, 1e-3, m.parameters(), amsgrad=True),
    "adamw": lambda m: optimizer.AdamW(0.01, 0.8, 0.9, 1e-3, m.parameters(), 0.5, apply_decay_param_fun=is_matrix(m)),
    "adamw_groups": lambda m: optimizer.AdamW(0.01, 0.9, 0.99, 1e-3, groups(m, beta1=0.5, weight_decay=0.3)),
    "lamb": lambda m: optimizer.Lamb(0.01, 0.1, 0.9, 0.99, 1e-3, m.parameters(), by_norm(), lambda p: p.ndim == 1),
    "rmsprop": lambda m: optimizer.RMSProp(0.01, epsilon=1e-3, parameters=groups(m), grad_clip=by_norm()),
    "adagrad": lambda m: optimizer.Adagrad(warm_up(), 1e-3, m.parameters(), 0.01),
    "part_of_the_model": lambda m: optimizer.SGD(0.1, m[4].parameters()),
}


@pytest.mark.parametrize("fused", [False, True], ids=["stock", "fused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_equal_those_of_eager_paddle(name, fused):
    strategy = merged(2, fused_passes={"enable": fused})
    assert_matches(Task(with_attributes, features(7)), strategy, OPTIMIZERS[name], sizes=(6, 6, 6))


def test_a_frozen_weight_is_bit_identical_despite_decay():
    task = Task(with_attributes, features(7))
    after = assert_matches(task, {"sharding": {"enable": True}}, OPTIMIZERS["adamw"], sizes=(6,)).state_dict()
    moved = {key: not np.array_equal(after[key], value) for key, value in weights_of(task.build()).items()}
    assert moved == {key: key != "2.weight" for key in after}


def test_grad_norm_is_the_norm_before_clipping():
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([6])
    engine = auto.Engine(model, MLP_TASK.loss, optimizer.SGD(0.1, model.parameters(), None, by_norm()))
    engine.step(inputs, labels)
    MLP_TASK.loss(plain(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).backward()
    expected = np.sqrt(sum(np.square(param.grad.numpy()).sum() for param in plain.parameters()))
    assert engine.grad_norm == pytest.approx(expected, rel=1e-6)


def test_training_goes_on_from_eager_updates_and_follows_set_lr():
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    own, theirs = OPTIMIZERS["adam"](model), OPTIMIZERS["adam"](plain)
    first, second = MLP_TASK.batches([6, 6])
    for each, its in ((model, own), (plain, theirs)):
        eager_step(each, MLP_TASK.loss, its, *first)
    engine = auto.Engine(model, MLP_TASK.loss, own)
    own.set_lr(0.05), theirs.set_lr(0.05)
    engine.step(*second)
    eager_step(plain, MLP_TASK.loss, theirs, *second)
    assert_same_weights(weights_of(model), weights_of(plain))


def test_another_optimizer_cannot_update_split_weights():
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, OPTIMIZERS["adagrad"](model), strategy={"mesh": {"mp": 2}})
    with pytest.raises(auto.StrategyError, match=r"mesh\.mp: this Adagrad .* AdamW or Lamb"):
        engine.dry_run(*MLP_TASK.batches([4])[0], world_size=2)


def test_the_optimizer_of_another_model_is_refused():
    engine = auto.Engine(MLP_TASK.build(), MLP_TASK.loss, OPTIMIZERS["adam"](MLP_TASK.build()))
    with pytest.raises(auto.ModelError, match="depends on none of the optimizer's"):
        engine.step(*MLP_TASK.batches([4])[0])


def setting(**values):
    return lambda model, opt: vars(opt).update({f"_{name}": value for name, value in values.items()})


def of_a_weight(model, opt):
    model[0].weight.optimize_attr["learning_rate"] = 0.1
    model[2].weight.regularizer, model[4].weight.need_clip = L1Decay(0.05), False


def with_head_only(make):
    return lambda m: make([{"params": m[3:].parameters()}])


def add_group(model, opt):
    opt._add_param_group(
        {"params": model[:3].parameters(), "learning_rate": 0.5, "weight_decay": 0.2, "grad_clip": None}
    )


def tensor_betas(model):
    return optimizer.Adam(0.01, paddle.to_tensor([0.8]), paddle.to_tensor([0.9]), 1e-3, model.parameters())


CHANGES = {
    "betas": (OPTIMIZERS["adam"], setting(beta1=0.3, beta2=0.5, epsilon=0.1)),
    "tensor_betas": (tensor_betas, lambda m, opt: opt._beta1.fill_(0.4)),
    "momentum": (OPTIMIZERS["momentum"], setting(momentum=0.1, use_nesterov=False, regularization_coeff=0.3)),
    "regularizer": (OPTIMIZERS["momentum"], lambda m, opt: setattr(opt, "regularization", L2Decay(0.3))),
    "decay": (OPTIMIZERS["adamw"], setting(weight_decay=2.0, apply_decay_param_fun=None)),
    "lamb": (OPTIMIZERS["lamb"], setting(lamb_weight_decay=0.9, beta1=0.2)),
    "new_clip": (OPTIMIZERS["sgd_value"], setting(grad_clip=nn.ClipGradByNorm(0.01))),
    "clip_limit": (OPTIMIZERS["sgd_norm"], lambda m, opt: setattr(opt._grad_clip, "clip_norm", 0.01)),
    "a_weight": (OPTIMIZERS["adam"], of_a_weight),
    "a_group": (OPTIMIZERS["adamw_groups"], lambda m, opt: opt._param_groups[1].update(beta1=0.1, grad_clip=by_norm())),
    "scheduler": (OPTIMIZERS["adam"], lambda m, opt: opt.set_lr_scheduler(optimizer.lr.StepDecay(0.05, 1))),
    "new_group": (with_head_only(lambda groups: optimizer.AdamW(0.01, epsilon=1e-3, parameters=groups)), add_group),
    "opaque": (OPTIMIZERS["rmsprop"], lambda m, opt: opt._param_groups[0].update(rho=0.5, grad_clip=None)),
    "opaque_group": (with_head_only(lambda groups: optimizer.RMSProp(0.01, 0.9, 1e-3, parameters=groups)), add_group),
}


def assert_follows(make, change, strategy):
    """`change(model, optimizer, update)` runs on both sides before each update."""
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    own, theirs = make(model), make(plain)
    engine = engine_on(MLP_TASK, model, own, strategy)
    for update, batch in enumerate(MLP_TASK.batches([6] * 4)):
        change(model, own, update), change(plain, theirs, update)
        engine.step(*batch)
        eager_step(plain, MLP_TASK.loss, theirs, *batch)
        plain.clear_gradients(False)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_setting_takes_effect_and_keeps_the_moments(name):
    make, change = CHANGES[name]
    assert_follows(make, lambda model, opt, update: update == 2 and change(model, opt), {})


def test_a_setting_that_changes_on_every_update_compiles_nothing(monkeypatch):
    plans = []
    monkeypatch.setattr("autostrategy.compiler.compiler.Plan", lambda graph: plans.append(graph) or Plan(graph))

    def cycle(model, opt, update):
        opt._momentum, opt._grad_clip = 0.9 - update / 5, nn.ClipGradByGlobalNorm(0.1 + update / 10)

    assert_follows(OPTIMIZERS["momentum"], cycle, {"fused_passes": {"enable": True}})
    assert len(plans) == 1


def test_state_loaded_into_the_optimizer_between_updates_takes_effect():
    def load(model, opt, update):
        slots = {"moment1": 0.02, "moment2": 0.01, "beta1_pow_acc": 0.3, "beta2_pow_acc": 0.6}
        state = {
            f"{param.name}_{slot}_0": paddle.full([1] if "pow" in slot else param.shape, value)
            for param in model.parameters()
            for slot, value in slots.items()
        }
        return update == 2 and opt.set_state_dict(state)

    assert_follows(OPTIMIZERS["adam"], load, {})


class Tempered(nn.Layer):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales  # a plain list, so not among its parameters

    def forward(self, out, labels):
        return nn.functional.cross_entropy(out * self.scales[0], labels)


def test_a_later_group_may_bring_a_parameter_from_outside_the_model():
    def train(step):
        model, scale = MLP_TASK.build(), paddle.create_parameter([1], "float32", None, None, False, Constant(2))
        opt = optimizer.SGD(0.1, [{"params": model.parameters()}])
        run = step(model, Tempered([scale]), opt)
        opt._add_param_group({"params": [scale]})
        for batch in MLP_TASK.batches([6, 6]):
            run(*batch)
        return weights_of(model) | {"scale": scale.numpy()}

    expected = train(lambda *args: partial(eager_step, *args))
    assert_same_weights(train(lambda *args: auto.Engine(*args).step), expected)


def test_an_optimizer_without_parameters_follows_its_settings_too():
    with modes.static():
        own = optimizer.RMSProp(0.01, epsilon=1e-3)
    model, plain = MLP_TASK.build(), MLP_TASK.build()
    theirs = optimizer.RMSProp(0.01, epsilon=1e-3, parameters=plain.parameters())
    engine = engine_on(MLP_TASK, model, own, {})
    for rho, batch in zip((0.9, 0.3), MLP_TASK.batches([6, 6])):
        own._rho = theirs._rho = rho
        engine.step(*batch)
        eager_step(plain, MLP_TASK.loss, theirs, *batch)
    assert_same_weights(engine.state_dict(), weights_of(plain))


def test_a_regularizer_of_another_class_cannot_come_later():
    class Own(L2Decay):
        pass

    with pytest.raises(auto.ModelError, match="regularizer of your own class"):
        assert_follows(OPTIMIZERS["adam"], lambda m, opt, update: setattr(opt, "regularization", Own(0.1)), {})


@pytest.mark.parametrize("strategy", [{}, merged(2, fused_passes={"enable": True})], ids=["stock", "fused"])
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_tables_train_as_in_eager_paddle(name, strategy):
    assert_sparse_matches(strategy, SPARSE[name])


def test_a_subclass_of_adam_gets_sparse_gradients():
    assert_sparse_matches(
        merged(2), lambda m: SparseAdam(0.05, epsilon=1e-3, parameters=m.parameters(), lazy_mode=True)
    )


def test_lazy_adamw_steps_only_the_rows_that_were_looked_up():
    """Eager AdamW fails on a sparse gradient on a CPU, so the reference is the formula."""
    model = nn.Embedding(4, 1, sparse=True, weight_attr=Constant(1))
    opt = optimizer.AdamW(0.1, 0.5, 0.5, 0.0, model.parameters(), weight_decay=0.1, lazy_mode=True)
    engine = auto.Engine(model, paddle.sum, opt)
    for ids in ([0, 1], [1, 2]):
        engine.step(np.array(ids))
    expected = [0.99 - 0.1, (0.99 - 0.1) * 0.99 - 0.1, 0.99 - 0.1 * (0.5 / 0.75) ** 0.5, 1]
    np.testing.assert_allclose(engine.state_dict()["weight"].ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", [optimizer.Adam, optimizer.AdamW])
def test_lazy_mode_leaves_dense_tables_to_the_usual_update_and_says_so(kind, capsys):
    assert_matches(tables(False), {}, lambda m: kind(0.05, epsilon=1e-3, parameters=m.parameters(), lazy_mode=True))
    assert "lazy_mode has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "warnings"), [("Adam", 1), ("Momentum", 1), ("SGD", 0)])
def test_the_optimizers_own_state_dict_says_what_it_lacks(kind, warnings, capsys):
    model = MLP_TASK.build()
    optimizer = getattr(paddle.optimizer, kind)(0.01, parameters=model.parameters())
    engine = auto.Engine(model, MLP_TASK.loss, optimizer)
    for batch in MLP_TASK.batches([4, 4]):
        engine.step(*batch)
    assert not capsys.readouterr().err
    assert optimizer.state_dict() == optimizer.state_dict() == {}
    assert capsys.readouterr().err.count("state_dict() lacks the moments") == warnings
