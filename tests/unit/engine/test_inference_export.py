"""`save(path, training=False)`."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from parity import CONV_TASK, GPT_TASK, MLP_TASK, features, sgd, tokens
from saved import engine_for, noisy, train
from static_scripts import feeds, momentum, network, static_mode

from autostrategy import auto


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6), nn.Linear(6, 5)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Unrolled(nn.Linear):
    def forward(self, x):
        return paddle.stack([super(Unrolled, self).forward(x[row]) for row in np.arange(x.shape[0]).tolist()])


def assert_exports(engine, task, prefix, batches):
    engine.save(prefix, training=False)
    plain = task.build()
    plain.set_state_dict(engine.state_dict())
    plain.eval()
    loaded = paddle.jit.load(str(prefix))
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for inputs in map(paddle.to_tensor, batches):
        for found in (loaded(inputs), predictor.run([inputs])[0]):
            np.testing.assert_allclose(found.numpy(), plain(inputs).numpy(), rtol=2e-5, atol=2e-6)
    return predictor


TASKS = {
    "conv": CONV_TASK,
    "dropout and batch norm": replace(MLP_TASK, make=noisy),
    "lstm": replace(MLP_TASK, make=Recurrent, batch=features(3, 4)),
}


@pytest.mark.parametrize("name", TASKS)
def test_the_export_takes_any_batch_size(tmp_path, name):
    task = TASKS[name]
    engine = engine_for(task, sgd)
    train(engine, task.batches([4]))
    assert_exports(engine, task, tmp_path / "new" / "model.v1", [inputs for inputs, _ in task.batches([1, 3])])
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["model.v1.json", "model.v1.pdiparams"]


def test_prepare_names_the_inputs_and_leaves_the_length_open(tmp_path):
    engine, rng = engine_for(GPT_TASK, None), np.random.default_rng(0)
    with pytest.raises(auto.ModelError, match="call prepare"):
        engine.save(tmp_path / "m", training=False)
    engine.prepare(InputSpec([None, None], "int64", "ids"), mode="predict")
    predictor = assert_exports(engine, GPT_TASK, tmp_path / "m", [tokens(3)(rng, 2)[0], tokens(9)(rng, 1)[0]])
    assert predictor.get_input_names() == ["ids"]


def test_a_model_that_needs_a_fixed_batch_gets_one(tmp_path):
    task = replace(MLP_TASK, make=lambda: Unrolled(7, 5))
    engine, batches = engine_for(task, sgd), task.batches([2])
    train(engine, batches)
    assert_exports(engine, task, tmp_path / "m", [batches[0][0]])
    assert any("takes only [2, 7]" in note for note in engine._session._told)


def test_a_static_script_exports_what_it_fetched(tmp_path):
    first, second = feeds([4, 3])
    with static_mode(), paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        logits, loss = network(-1)
        trainer = auto.parallelize(loss, momentum())
        with pytest.raises(auto.ModelError, match="fetch_list"):
            trainer.save(tmp_path / "m", training=False)
        trainer.run(first, [loss, logits])
        trainer.save(tmp_path / "m", training=False)
        (expected,) = trainer.run(second, [logits])
    found = paddle.jit.load(str(tmp_path / "m"))(paddle.to_tensor(second["x"]))
    np.testing.assert_allclose(found.numpy(), expected, rtol=2e-5, atol=2e-6)
