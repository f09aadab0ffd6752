"""Whole weights, averages, the parts of an update, and optimizers of one's own, under every layout."""

import math
import tempfile
from copy import deepcopy

import mixtures
import numpy as np
import paddle
import pytest
from cases import case, run_cases
from own_optimizers import Together, muon, rmsprop, three
from paddle import nn
from parity import (
    MLP_TASK,
    Task,
    adamw,
    as_tensors,
    assert_same_weights,
    clipped_sgd,
    eager_step,
    features,
    merged,
    sgd,
    sharded,
    weights_of,
)
from rounding import amp
from workers.checkpoints import shared_folder

from autostrategy import auto

SWAP = tempfile.TemporaryDirectory()
DISK = {"device": "nvme", "nvme_path": SWAP.name}
LAYOUTS = {
    "dp": {},
    "stage1": sharded(1),
    "stage3": sharded(3, enable_overlap=True),
    "offload": sharded(3) | {"offload": {"optimizer": DISK, "param": DISK}},
    "mp": {"mesh": {"mp": 2}},
    "pp": {"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 2}},
}
FIRST, SECOND, THIRD = MLP_TASK.batches([8, 8, 5])


def under(*names):
    return {name: (LAYOUTS[name],) for name in names}


def pair(strategy, optimizer=adamw, task=MLP_TASK):
    """An engine with its model, and a plain model with its optimizer."""
    model, plain = task.build(), task.build()
    return auto.Engine(model, task.loss, optimizer(model), strategy=strategy), model, plain, Together(optimizer(plain))


def both(engine, plain, theirs, *batches, task=MLP_TASK):
    for batch in batches:
        engine.step(*batch)
        eager_step(plain, task.loss, theirs, *batch)


def clamp(model):
    with paddle.no_grad():
        model[0].weight.clip_(-0.2, 0.2)
        model[2].weight.set_value(paddle.clip(model[2].weight * 2, -0.3, 0.3))
        model[4].bias[1] = 0.5


@case(2, **under("stage1", "stage3", "offload", "mp", "pp"))
def within_whole_weights_the_model_is_plain_and_writes_are_kept(strategy):
    engine, model, plain, theirs = pair(strategy)
    both(engine, plain, theirs, FIRST)
    held = [param._is_initialized() for param in model.parameters()]
    with engine.whole_weights():
        x = paddle.to_tensor(SECOND[0])
        np.testing.assert_allclose(model(x).numpy(), plain(x).numpy(), atol=1e-5)
        assert_same_weights(weights_of(deepcopy(model)), weights_of(plain))
        clamp(model), clamp(plain)
        kept = {key: value.detach() for key, value in model.state_dict().items()}
        with pytest.raises(auto.ModelError, match=r"cannot train within `with engine\.whole_weights"):
            engine.step(*SECOND)
    assert_same_weights({key: value.numpy() for key, value in kept.items()}, weights_of(plain))
    assert held == [param._is_initialized() for param in model.parameters()]
    both(engine, plain, theirs, SECOND)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(2)
def weights_that_are_swapped_back_keep_their_masters():
    def trained(looks):
        model = MLP_TASK.build().astype("bfloat16")
        optimizer = paddle.optimizer.SGD(0.01, model.parameters(), multi_precision=True)
        engine = auto.Engine(model, MLP_TASK.loss, optimizer, strategy=sharded(3) | amp("bfloat16", "o2"))
        for batch in MLP_TASK.batches([8] * 4):
            engine.step(*batch)
            for _ in range(looks):
                with engine.whole_weights():
                    own = {key: value.clone() for key, value in model.state_dict().items()}
                    model.set_state_dict({key: value * 0 for key, value in own.items()})
                    model.set_state_dict(own)
        return engine.state_dict()

    found, expected = trained(1), trained(0)
    assert all(np.array_equal(found[key], expected[key]) for key in expected)


@case(2, **under("dp", "stage3", "offload", "mp", "pp"))
def what_is_written_to_a_frozen_weight_is_not_rounded_by_amp(strategy):
    model = MLP_TASK.build()
    model[0].weight.stop_gradient = model[2].weight.stop_gradient = True
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=strategy | amp("bfloat16", "o2"))
    engine.step(*FIRST)
    expected = {key: engine.state_dict()[key] for key in ("0.weight", "2.weight")}
    for _ in range(2):
        with engine.whole_weights():
            for layer in (model[0], model[2]):
                layer.weight.set_value(layer.weight * 1.001)
        expected = {key: value * np.float32(1.001) for key, value in expected.items()}
        engine.step(*SECOND)
    np.testing.assert_equal({key: engine.state_dict()[key] for key in expected}, expected)


@case(2)
def a_write_on_one_rank_is_refused_and_an_error_within_loses_nothing():
    engine, model, plain, theirs = pair(LAYOUTS["stage3"])
    both(engine, plain, theirs, FIRST)
    with pytest.raises(KeyError), engine.whole_weights():
        clamp(model), clamp(plain)
        raise KeyError
    assert_same_weights(engine.state_dict(), weights_of(plain))
    with pytest.raises(auto.ModelError, match="differs between ranks"), engine.whole_weights():
        model[0].bias.set_value(model[0].bias + paddle.distributed.get_rank())


def with_norm():
    return nn.Sequential(
        nn.Linear(7, 12), nn.BatchNorm1D(12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 5)
    )


NORMED = Task(with_norm, features(7))


def averaged(history, decay, kind):
    """As the libraries define them. `history` has the weights before training, and after each update."""
    average = {key: value * (kind in ("constant", "mean")) for key, value in history[0].items()}
    for n, weights in enumerate(history[1:], 1):
        ramps = {"mean": 1 - 1 / (n + 1), "threshold": n / (9 + n), "exponential": decay * (1 - math.exp(-n / 2000))}
        kept = min(decay, ramps.get(kind, 1))
        average = {key: kept * average[key] + (1 - kept) * weights[key] for key in weights}
    return {key: value / (1 - kept**n if kind in ("threshold", "normal") else 1) for key, value in average.items()}


@case(
    2,
    constant=("constant", "stage3", "mp"),
    mean=("mean", "stage1", "offload"),
    threshold=("threshold", "offload", "dp"),
    normal=("normal", "mp", "stage3"),
    exponential=("exponential", "pp", "stage1"),
)
def the_average_is_sharded_saved_and_evaluated(kind, first, second):
    ema = {"ema": {"enable": True, "decay": 0.7, "decay_type": kind, "exclude": ["^5.bias$"]}, "sync_batch_norm": True}
    layouts = LAYOUTS | {"pp": {"mesh": {"pp": 2}}}
    engine, _, plain, theirs = pair(layouts[first] | ema, clipped_sgd, NORMED)
    history = [weights_of(plain)]
    for batch in (FIRST, SECOND):
        both(engine, plain, theirs, batch, task=NORMED)
        history.append(weights_of(plain))
        with engine.ema_weights():
            assert_same_weights(engine.state_dict(), averaged(history, 0.7, kind) | {"5.bias": history[-1]["5.bias"]})
    for held in engine._session.placed.buckets.values():
        if "ema" in held.specs and first in ("stage1", "stage3", "offload"):
            assert 2 * (held.slot("ema").stop - held.slot("ema").start) == held.bucket.numel
    with shared_folder() as folder:
        engine.save(folder)
        engine, model, *_ = pair(layouts[second] | ema, clipped_sgd, NORMED)
        engine.load(folder)
        (expected := NORMED.build()).set_state_dict(averaged(history, 0.7, kind) | {"5.bias": history[-1]["5.bias"]})
        expected.eval()
        logits = expected(paddle.to_tensor(THIRD[0]))
        with engine.ema_weights():
            loss = engine.evaluate(list(zip(*THIRD)), batch_size=5, verbose=0)["loss"]
            with engine.whole_weights():
                assert_same_weights(weights_of(model), weights_of(expected))
        np.testing.assert_allclose(loss, NORMED.loss(logits, paddle.to_tensor(THIRD[1])).item(), rtol=1e-5)
        both(engine, plain, theirs, THIRD, task=NORMED)
    history.append(weights_of(plain))
    assert_same_weights(engine.state_dict(), history[-1])
    with engine.ema_weights():
        assert_same_weights(engine.state_dict(), averaged(history, 0.7, kind) | {"5.bias": history[-1]["5.bias"]})


def eager_backward(plain, batch, task=MLP_TASK):
    loss = task.loss(*paddle.utils.flatten(plain(*as_tensors(batch[0]))), *as_tensors(batch[1]))
    loss.backward()
    return loss.item()


@case(
    2,
    **under("stage1", "offload", "mp", "pp"),
    merged=(merged(2, **sharded(2)),),
    scaled=({"amp": {"enable": True, "custom_black_list": ["matmul_v2", "elementwise_add"]}},),
)
def gradients_add_up_until_an_update_uses_them(strategy):
    engine, _, plain, theirs = pair(strategy, clipped_sgd)
    engine.backward(*THIRD)
    engine.clear_grad()
    for batch in (FIRST, THIRD):
        np.testing.assert_allclose(engine.backward(*batch), eager_backward(plain, batch), rtol=1e-5)
        engine.evaluate(list(zip(*SECOND)), batch_size=8, verbose=0)
    with pytest.raises(auto.ModelError):
        engine.backward(FIRST[0][:, :3], FIRST[1])
    found = engine.gradients()
    assert_same_weights(found, {key: param.grad.numpy() for key, param in plain.named_parameters()})
    with pytest.raises(auto.ModelError, match=r"2\.weight differs between ranks 0 and 1"):
        engine.update({"2.weight": found["2.weight"] + paddle.distributed.get_rank()})
    engine.update({"2.weight": -found["2.weight"]})
    with paddle.no_grad():
        plain[2].weight.grad.scale_(-1)
    theirs.step(), theirs.clear_grad()
    both(engine, plain, theirs, SECOND)
    assert_same_weights(engine.state_dict(), weights_of(plain))
    assert engine.updates == 2


def own_state(engine):
    optimizer = engine._session.optimizer
    return {name for name in optimizer.hyperparams if optimizer.has_own_state(name)}


@case(
    2,
    rmsprop=(rmsprop, "stage1", "offload"),
    muon=(muon, "offload", "pp"),
    three=(three, "stage3", "stage1"),
)
def any_optimizer_is_sharded_and_resumes_under_another_layout(optimizer, first, second):
    engine, model, plain, theirs = pair(LAYOUTS[first], optimizer)
    both(engine, plain, theirs, FIRST)
    for each in (model, plain):  # which places the weights anew, and gives some to the other rank
        each[0].weight.stop_gradient = each[2].weight.stop_gradient = True
    both(engine, plain, theirs, SECOND)
    for each in (model, plain):
        each[0].weight.stop_gradient = each[2].weight.stop_gradient = False
    both(engine, plain, theirs, FIRST)
    ranks = engine._session.join().exchange(sorted(own_state(engine)), "the holders")
    assert all(ranks) and set(ranks[0]).isdisjoint(ranks[1])
    if first == "offload":
        assert not any(dict.values(engine.optimizer._accumulators))
    with shared_folder() as folder:
        engine.save(folder)
        engine = pair(LAYOUTS[second], optimizer)[0]
        engine.load(folder)
        both(engine, plain, theirs, THIRD)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(2)
def listed_experts_have_their_own_averages_and_come_whole():
    task = mixtures.task("gathering", blocks=1)
    engine, model, plain, theirs = pair({"mesh": {"ep": 2}, "ema": {"enable": True, "decay": 0.5}}, sgd, task)
    history = [weights_of(plain)]
    both(engine, plain, theirs, *task.batches([8]), task=task)
    with engine.ema_weights(), engine.whole_weights():
        assert_same_weights(weights_of(model), averaged([*history, weights_of(plain)], 0.5, "constant"))
    with engine.whole_weights():
        assert_same_weights(weights_of(model), weights_of(plain))


class Side(nn.Layer):
    def __init__(self, generator, critic, is_critic):
        super().__init__()
        self.generator, self.critic, self.is_critic = generator, critic, is_critic

    def forward(self, noise, real):
        if not self.is_critic:
            return -self.critic(self.generator(noise)).mean()
        return (self.critic(self.generator(noise).detach()) - self.critic(real)).tanh().mean()


def gan():
    paddle.seed(0)
    generator, critic = (nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, size)) for size in (7, 1))
    return [(Side(generator, critic, True), adamw(critic)), (Side(generator, critic, False), adamw(generator))]


@case(2, **{name: (LAYOUTS[name], name in ("dp", "stage1")) for name in ("dp", "stage1", "stage3", "mp", "pp")})
def two_engines_share_layers_or_all_ranks_hear_why_not(strategy, works):
    plain, batch = gan(), [FIRST[0], SECOND[0]]
    engines = [auto.Engine(side, None, optimizer, strategy=strategy) for side, optimizer in gan()]
    for turn in (0, 1, 0, 1) if works else (0,):
        engines[turn].step(batch)
        side, optimizer = plain[turn]
        side.clear_gradients(False), side(*as_tensors(batch)).backward(), optimizer.step()
    if not works:
        with pytest.raises(auto.ModelError, match="was released by another engine"):
            engines[1].step(batch)
    assert_same_weights(engines[0].state_dict(), weights_of(plain[0][0]))


@case(2, **under("stage3", "pp"))
def an_engine_whose_weights_another_has_taken_says_so_until_it_gets_them_back(strategy):
    engine, model, plain, theirs = pair({}, sgd)
    both(engine, plain, theirs, FIRST)
    other = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=strategy)
    both(other, plain, theirs, SECOND)
    with pytest.raises(auto.ModelError, match="was released by another engine"):
        engine.step(*THIRD)
    model.set_state_dict(other.state_dict())
    both(engine, plain, theirs, THIRD)
    assert_same_weights(engine.state_dict(), weights_of(plain))


if __name__ == "__main__":
    run_cases()
