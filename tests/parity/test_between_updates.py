"""What users do to a model between updates, and the forms in which they pass things."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from parity import MLP_TASK, Task, adamw, assert_same_weights, eager_step, features, sgd, weights_of
from rounding import amp
from workers.between_updates import assert_writes_take_effect

from autostrategy import auto

BATCH = MLP_TASK.batches([6])[0]
LOSS = MLP_TASK.loss


def beside_plain(task=MLP_TASK):
    model, plain = task.build(), task.build()
    engine, optimizer = auto.Engine(model, LOSS, sgd(model)), sgd(plain)

    def step():
        assert engine.step(*BATCH) == pytest.approx(eager_step(plain, LOSS, optimizer, *BATCH), rel=1e-5)
        assert_same_weights(weights_of(model), weights_of(plain))

    return model, plain, step


def test_two_engines_share_a_model():
    model, plain, step = beside_plain()
    judge = auto.Engine(model, LOSS)
    for _ in range(3):
        expected = LOSS(plain(paddle.to_tensor(BATCH[0])), paddle.to_tensor(BATCH[1])).item()
        assert judge.evaluate(list(zip(*BATCH)), batch_size=6, verbose=0)["loss"] == pytest.approx(expected, rel=1e-5)
        step()
    assert_same_weights(judge.state_dict(), weights_of(plain))


def test_a_weight_that_is_given_other_memory_is_taken_over():
    model, plain, step = beside_plain()
    step()
    for each in (model, plain):
        each[0].weight.data = paddle.full([7, 12], 0.1)
    step()


@pytest.mark.parametrize("level", [None, "o1", "o2", "o3"])
def test_writes_take_effect_under_every_amp_level(level):
    assert_writes_take_effect(amp("bfloat16", level) if level else {})


def test_writes_to_parked_weights_take_effect(tmp_path):
    assert_writes_take_effect(amp("bfloat16", "o2"), lambda engine: engine.offload_states(nvme_path=tmp_path))


def released_model():
    model = MLP_TASK.build()
    engine = auto.Engine(model, LOSS, sgd(model), strategy=amp("bfloat16", "o3"))
    engine.step(*BATCH)
    return model, engine


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model[2].weight * 2,
        lambda model: model[2].weight.mean(),
        lambda model: model[2].weight[0].zero_(),
        lambda model: model[2].weight.add_(model[4].weight),
        lambda model: model[2].weight.set_value(model[4].weight),
    ],
)
def test_a_write_that_needs_to_read_a_released_weight_is_refused(use):
    model, engine = released_model()
    before = engine.state_dict()
    with pytest.raises(auto.ModelError, match=r"released.*engine\.state_dict\(\)"):
        use(model)
    np.testing.assert_equal(engine.state_dict(), before)


def test_a_released_model_is_whole_again_with_the_engines_weights():
    (model, engine), plain = released_model(), MLP_TASK.build()
    weights = engine.state_dict()
    for each in (model, plain):
        each.set_state_dict(weights)
    np.testing.assert_equal(*(each(paddle.to_tensor(BATCH[0])).numpy() for each in (model, plain)))


def test_a_write_outlasts_a_save_and_gives_way_to_a_load(tmp_path):
    model, engine = released_model()
    model[0].bias.set_value(np.ones(12, "float32"))
    engine.save(str(tmp_path))
    model[0].bias.set_value(np.zeros(12, "float32"))
    engine.load(str(tmp_path))
    assert (engine.state_dict()["0.bias"] == 1).all()
    with paddle.LazyGuard():
        lazy = MLP_TASK.build()
    engine = auto.Engine(lazy, LOSS, sgd(lazy))
    engine.load(str(tmp_path))
    lazy[2].bias.set_value(np.full(12, 2, "float32"))
    found = engine.state_dict()
    assert (found["0.bias"] == 1).all() and (found["2.bias"] == 2).all()


def test_values_of_another_shape_are_refused():
    model, _, step = beside_plain()
    step()
    model[0].weight.data = paddle.zeros([12, 7])
    with pytest.raises(auto.ModelError, match=r"0.weight was float32\[7, 12\] .* float32\[12, 7\]"):
        step()


def test_a_buffer_assigned_anew_is_followed_and_a_parameter_is_refused():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(7, 5)
            self.register_buffer("factor", paddle.ones([5]))
            self.register_buffer("cache", paddle.ones([2]), persistable=False)

        def forward(self, x):
            return F.linear(x, self.weight, self.bias) * self.factor * self.cache.sum()

    model, plain, step = beside_plain(Task(Scaled, features(7)))
    for count in (2, 3):
        step()
        for each in (model, plain):
            each.factor, each.cache = paddle.full([5], count / 4), paddle.full([count], 0.7)
    step()
    for each in (model, plain):
        each.bias = each.create_parameter([5], default_initializer=nn.initializer.Constant(0.3))
    step()


def test_modes_and_attributes_and_a_new_sublayer_are_followed():
    class Scaled(nn.Linear):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return F.linear(x, self.weight, self.bias) * getattr(self, "factor", 1.0)

    model, plain, step = beside_plain(Task(lambda: nn.Sequential(Scaled(7, 5), nn.Dropout()), features(7)))
    model.eval(), plain.eval()
    step()
    model[0].factor = plain[0].factor = 3.0
    step()
    assert model[0].calls == plain[0].calls == 2
    model[1], plain[1] = nn.ReLU(), nn.ReLU()
    step()


def test_a_used_optimizer_is_reported(capsys):
    model = MLP_TASK.build()
    optimizer = adamw(model)
    auto.Engine(model, LOSS, optimizer).step(*BATCH)
    assert capsys.readouterr().err == ""
    auto.Engine(model, LOSS, optimizer).step(*BATCH)
    assert "moments in an earlier engine" in capsys.readouterr().err


def test_dicts_keep_their_order_and_their_loss_is_the_one_minimised():
    class Named(nn.Linear):
        def forward(self, x):
            return {"logits": F.linear(x, self.weight, self.bias), "hidden": x}

    def losses(outputs, labels):
        return {"total": outputs["hidden"].mean(), "loss": LOSS(outputs["logits"], labels), "aux": labels.sum()}

    model = Named(7, 5)
    logits = model(paddle.to_tensor(BATCH[0]))["logits"]
    engine = auto.Engine(model, losses, sgd(model))
    (outputs,) = engine.predict(list(zip(*BATCH)), batch_size=6, verbose=0)
    assert [output.shape for output in outputs] == [(6, 5), (6, 7)]
    expected = LOSS(logits, paddle.to_tensor(BATCH[1])).item()
    assert engine.step(*(array.tolist() for array in BATCH)) == pytest.approx(expected, rel=1e-5)


def test_a_tracing_error_leads_with_the_users_line():
    class Narrow(nn.Linear):
        def forward(self, x):
            return paddle.matmul(x[:, :3], self.weight)

    model = Narrow(7, 5)
    with pytest.raises(auto.ModelError, match=r"int64\[6\]: \S+test_between_updates.py:\d+: ValueError"):
        auto.Engine(model, LOSS, sgd(model)).step(BATCH[0], np.zeros(6, "int64"))
