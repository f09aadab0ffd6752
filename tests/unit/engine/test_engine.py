"""The Engine's loops in one process, against plain Paddle."""

import inspect
import re
import runpy
import shutil
import sys
import textwrap
import types

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet import auto as stock
from paddle.static import InputSpec
from parity import MLP_TASK, adamw, assert_same_weights, merged, sgd, weights_of
from paths import ROOT
from saved import Samples, Stream, engine_for, plain_weights, warm_adamw
from static_scripts import feeds, momentum, network, plain_run, static_mode

from autostrategy import auto

DATA = Samples(10)


def logits_of(engine, x):
    model = MLP_TASK.build()
    model.set_state_dict(engine.state_dict())
    return model(paddle.to_tensor(x))


@pytest.mark.parametrize("data", [DATA, Stream(DATA), paddle.io.DataLoader(DATA, batch_size=4)], ids=type)
def test_fit_ticks_once_per_update_and_keeps_the_short_batch(data):
    engine = engine_for(optimizer=warm_adamw, strategy=merged(2))
    history = engine.fit(data, batch_size=4, epochs=2, verbose=0)
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, warm_adamw, 2 * DATA.batches(4)))
    assert (history.epoch, history.history["step"], history.history["batch_size"]) == ([0, 1], [3, 3], [2, 2])


def test_a_schedule_callback_takes_over_the_ticks():
    engine = engine_for(optimizer=warm_adamw)
    engine.fit(DATA, batch_size=4, epochs=2, callbacks=[paddle.callbacks.LRScheduler(by_step=False, by_epoch=True)])
    assert engine.optimizer._learning_rate.last_epoch == 2


def test_evaluate_predict_and_validation():
    engine = engine_for(metrics=paddle.metric.Accuracy(topk=(1, 2)))
    history = engine.fit(DATA, batch_size=4, epochs=2, valid_data=DATA, valid_freq=2).history
    logits, logs = logits_of(engine, DATA.x), engine.evaluate(DATA, batch_size=4)
    assert logs["loss"] == pytest.approx(MLP_TASK.loss(logits, paddle.to_tensor(DATA.y)).item(), rel=1e-5)
    assert logs["acc_top1"] == np.mean(logits.numpy().argmax(1) == DATA.y)
    assert (history["val_loss"], history["val_acc_top2"]) == ([logs["loss"]], [logs["acc_top2"]])
    outputs = engine.predict(DATA, batch_size=4)
    np.testing.assert_allclose(np.concatenate([out for (out,) in outputs]), logits.numpy(), rtol=2e-5, atol=2e-6)


class Summing(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mlp = MLP_TASK.make()

    def forward(self, left, right):
        x = left + right
        auto.fetch(x, "x")
        auto.fetch(x.mean(), "mean", logging=True)
        return self.mlp(x)


def test_sample_split_collate_fn_and_fetch(capsys):
    def halves(samples):
        x, y = map(np.stack, zip(*samples))
        return {"left": x / 2, "right": x / 2, "label": y}

    paddle.seed(0)
    model = Summing()
    engine = auto.Engine(model, MLP_TASK.loss, sgd(model), strategy=merged(2))
    with pytest.raises(auto.ModelError, match="train_sample_split=2"):
        engine.fit(DATA, batch_size=4, collate_fn=lambda samples: list(halves(samples).values()))
    history = engine.fit(DATA, 2, 4, steps_per_epoch=2, collate_fn=halves).history
    assert_same_weights(weights_of(model.mlp), plain_weights(MLP_TASK, sgd, DATA.batches(4)[:2]))
    np.testing.assert_array_equal(history["fetches"][0]["x"], DATA.x[4:8])
    assert f"mean {DATA.x[4:8].mean():.4f}" in capsys.readouterr().out


def test_progress_is_plain_lines_or_one_line_that_redraws(capsys, monkeypatch):
    engine = engine_for()
    engine.fit(DATA, batch_size=2, log_freq=2)
    first, *later = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"epoch 1/1  step 1/5  loss \d\.\d{4}  grad norm \S+", first), (
        "a step that compiled tells no speed"
    )
    line = r"epoch 1/1  step (\d)/5  loss \d\.\d{4}  [\d.]+ samples/s  \d+:\d\d left  grad norm \S+  \S+ GFLOP/s"
    assert [re.fullmatch(line, text)[1] for text in later] == ["2", "4", "5"]
    engine.fit(DATA, batch_size=2, verbose=0)
    assert not capsys.readouterr().out
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    engine.fit(DATA, batch_size=2)
    out = capsys.readouterr().out
    assert out.count("\n") == 1 and f"[{'=' * 20}] step 5/5" in out.split("\r")[-1]


@pytest.mark.parametrize("kind", ["Momentum", "Adagrad"])
def test_a_static_mode_model_with_an_optimizer_without_parameters(tmp_path, kind):
    make = getattr(paddle.optimizer, kind)
    with static_mode(), paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        engine = auto.Engine(MLP_TASK.build(), MLP_TASK.loss, make(0.01), paddle.metric.Accuracy())
        engine.fit(Stream(DATA), batch_size=4, valid_data=Samples(4, jitter=True), save_dir=tmp_path)
        engine.load(tmp_path)
        engine.fit(DATA, batch_size=4)
        engine.save(tmp_path / "model", training=False)
        ((predicted,),) = engine.predict(DATA, batch_size=10)
        assert not paddle.in_dynamic_mode()
    expected = plain_weights(MLP_TASK, lambda model: make(0.01, parameters=model.parameters()), 2 * DATA.batches(4))
    assert_same_weights(engine.state_dict(), expected)
    exported = paddle.jit.load(str(tmp_path / "model"))(paddle.to_tensor(DATA.x))
    np.testing.assert_allclose(exported.numpy(), predicted, rtol=2e-5, atol=2e-6)
    assert paddle.in_dynamic_mode()


def test_model_checkpoint_and_visualdl(tmp_path, monkeypatch):
    scalars = []
    writer = types.SimpleNamespace(add_scalar=lambda tag, step, value: scalars.append((tag, step)), close=list)
    monkeypatch.setitem(sys.modules, "visualdl", types.SimpleNamespace(LogWriter=lambda folder: writer))
    callbacks = [paddle.callbacks.ModelCheckpoint(save_dir=tmp_path), paddle.callbacks.VisualDL(str(tmp_path))]
    engine = engine_for()
    engine.fit(DATA, batch_size=10, epochs=2, valid_data=DATA, callbacks=callbacks)
    assert scalars == [("train/loss", 1), ("eval/loss", 0), ("train/loss", 2), ("eval/loss", 1)]
    engine.load(tmp_path / "epoch0")
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, DATA.batches(10)))


def test_the_newest_of_a_callbacks_checkpoints_is_loaded(tmp_path):
    engine = engine_for()
    engine.fit(DATA, batch_size=10, epochs=11, callbacks=paddle.callbacks.ModelCheckpoint(save_dir=tmp_path))
    shutil.rmtree(tmp_path / "final")
    engine.load(tmp_path)
    assert engine.updates == 11


def test_paddles_progress_bar_replaces_ours(capsys):
    engine_for().fit(DATA, batch_size=5, valid_data=DATA, callbacks=[paddle.callbacks.ProgBarLogger()])
    out = capsys.readouterr().out
    assert "step 2/2 - loss" in out and "samples/s" not in out


def test_an_eager_model_in_a_process_that_turns_static():
    model = MLP_TASK.build()
    model.register_buffer("unused", paddle.ones([1]), persistable=False)
    optimizer = adamw(model)
    with static_mode():
        engine = auto.Engine(model, MLP_TASK.loss, optimizer)
        engine.fit(DATA, batch_size=4)
        assert_same_weights(engine.state_dict(), weights_of(model))
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, DATA.batches(4)))


def test_prepare_after_a_dataloader_over_a_stream_and_fetching_parameters():
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, adamw(model))
    loader = engine.dataloader(Stream(DATA), batch_size=10, mode="train")
    engine.prepare(mode="train")
    (logs,) = (engine.run(data, fetch_list=[model[0].bias, model[2].bias.name]) for data in loader)
    expected = plain_weights(MLP_TASK, adamw, DATA.batches(10))
    assert_same_weights(logs["fetches"], {model[n].bias.name: expected[f"{n}.bias"] for n in (0, 2)})


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loop_over_dataloader_and_run(num_workers):
    engine = engine_for()
    loader = engine.dataloader(DATA, batch_size=4, num_workers=num_workers, use_shared_memory=False, mode="train")
    engine.prepare(mode="train")
    assert len([engine.run(data)["loss"] for data in loader]) == len(loader) == 2
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, DATA.batches(4)[:2]))
    engine.to_mode("predict")
    outputs = [engine.run(data)["outputs"]["out0"] for data in engine.dataloader(Stream(DATA), 4, drop_last=False)]
    np.testing.assert_allclose(np.concatenate(outputs), logits_of(engine, DATA.x).numpy(), rtol=2e-5, atol=2e-6)


def test_shuffling_changes_with_the_epoch_and_survives_a_resume(tmp_path):
    def epoch(engine):
        (data,) = engine.dataloader(DATA, batch_size=10, shuffle=True)
        engine.run(data)
        return data[0]["input0"][:, 0].tolist()

    engine, resumed = engine_for(), engine_for(seed=1)
    first = epoch(engine)
    engine.save(tmp_path)
    resumed.load(tmp_path)
    assert first != epoch(engine) == epoch(resumed)
    assert sorted(first) == sorted(DATA.x[:, 0])


def test_prepare_and_run_with_a_feed():
    engine, feed = engine_for(), {"y": DATA.y, "x": DATA.x.astype("float64")}
    engine.prepare(InputSpec([10, 7], "float32", "x"), InputSpec([10], "int64", "y"), mode="train")
    logs = engine.run(feed=feed, fetch_list=["0.bias"])
    expected = plain_weights(MLP_TASK, adamw, DATA.batches(10))
    assert_same_weights(logs["fetches"], {"0.bias": expected["0.bias"]})
    assert engine.run(feed=feed, mode="eval")["loss"] < logs["loss"]
    assert engine.updates == 1
    with pytest.raises(auto.ModelError, match=r"has \['x'\], but needs \['x', 'y'\]"):
        engine.run(feed={"x": DATA.x})


def test_an_engine_over_a_static_program():
    with static_mode(), paddle.static.program_guard(main := paddle.static.Program(), paddle.static.Program()):
        paddle.seed(0)
        logits, loss = network(-1)
        engine = auto.Engine(loss=loss, optimizer=momentum())
        engine.prepare(main_program=main, mode="train")
        logs = [engine.run(feed=feed, fetch_list=[logits]) for feed in feeds([4, 3])]
        assert "matmul_grad" in str(engine.main_program)
    fetched, weights = plain_run([4, 3])
    np.testing.assert_allclose(logs[1]["fetches"]["fetch0"], fetched[1][1], rtol=2e-5, atol=2e-6)
    assert_same_weights(dict(sorted(engine.state_dict().items())), weights)


def test_programs_are_pir():
    def kinds(program):
        return [op.name() for op in program.global_block().ops]

    engine = engine_for()
    engine.step(DATA.x, DATA.y)
    assert "pd_op.tanh_grad" in kinds(engine.main_program)
    assert len(engine.serial_main_program.global_block().all_parameters()) == 8
    assert [value.name for value in engine.get_feed_list()] == engine.get_feed_name_list() == ["input0", "label0"]
    assert (engine.inputs[0].shape, engine.fetch_vars["loss"][0].shape) == ([10, 7], [])
    engine.to_mode("predict")
    assert "pd_op.tanh" in kinds(engine.main_program) and "pd_op.tanh_grad" not in kinds(engine.main_program)
    assert not engine.labels and not kinds(engine.startup_program)


@pytest.mark.parametrize("name", [name for name in vars(stock.Engine) if name[0] != "_"])
def test_paddles_public_names_and_arguments(name):
    theirs = getattr(stock.Engine, name)
    if isinstance(theirs, property):
        assert name in dir(engine_for())
        return
    own, theirs = (inspect.signature(each).parameters.values() for each in (getattr(auto.Engine, name), theirs))
    own = [
        (p.name, list(p.default) if type(p.default) is tuple else p.default) for p in own if p.kind != p.KEYWORD_ONLY
    ]
    assert own == [(p.name, p.default) for p in theirs]


class Digits(paddle.io.Dataset):
    """In place of MNIST, which is a download."""

    def __init__(self, mode, transform):
        self.images, self.transform = np.random.default_rng(0).uniform(0, 255, (5, 28, 28)).astype("float32"), transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), np.array([index])


@pytest.mark.parametrize("name", ["", "fit", "evaluate", "predict", "save", "load"])
def test_the_examples_in_paddles_docstrings(name, tmp_path, monkeypatch):
    lines = re.findall(r"^\s*(?:>>>|\.\.\.) (.*)", getattr(stock.Engine, name, stock.Engine).__doc__, re.MULTILINE)
    source = textwrap.dedent("\n".join(lines)).replace("paddle.distributed.fleet import", "autostrategy import")
    monkeypatch.setattr(paddle.vision.datasets, "MNIST", Digits)
    monkeypatch.chdir(tmp_path)
    exec(source, found := {})
    assert found["engine"].updates == {"": 2, "fit": 2, "save": 1, "load": 1}.get(name, 0)
    assert found["engine"].get_feed_name_list()[0] == "input0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"save_freq": 0}, "save_freq is 0"),
        ({"keep": 2}, "pass save_dir"),
        ({"callbacks": [print]}, "not a callback"),
        ({"train_data": iter([])}, "pass a paddle.io.Dataset"),
        ({"train_data": Samples(0)}, "empty"),
        ({"train_data": Stream(Samples(0))}, "no samples in epoch 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(auto.ModelError, match=message):
        engine_for().fit(**{"train_data": DATA, **options})


@pytest.mark.slow
def test_memory_is_flat_over_5000_updates():
    # By malloc's count, as resident memory also rises when the system has taken pages back and they are read again.
    allocated = runpy.run_path(str(ROOT / "benchmarks" / "memory_growth.py"))["allocated"]

    def measure():
        return allocated(), sys.getallocatedblocks()

    model = nn.Linear(7, 5)
    engine = auto.Engine(model, MLP_TASK.loss, warm_adamw(model), paddle.metric.Accuracy())
    engine.fit(Samples(400), batch_size=2, verbose=0)
    data, before = Samples(10000), measure()
    engine.fit(data, batch_size=2, verbose=0)
    nbytes, blocks = np.subtract(measure(), before)
    assert nbytes < 1 << 20 and blocks < 1000  # under 210 bytes, and no object, for each update


class OwnLoss(nn.Layer):
    def __init__(self, returns):
        super().__init__()
        self.net, self.returns = MLP_TASK.build(), returns

    def forward(self, x, y):
        logits = self.net(x)
        return self.returns(nn.functional.cross_entropy(logits, y), logits)


@pytest.mark.parametrize(
    ("returns", "has_loss"),
    [
        (lambda loss, logits: loss, True),
        (lambda loss, logits: (loss.reshape([1]), logits), True),
        (lambda loss, logits: {"logits": logits, "loss": loss}, True),
        (lambda loss, logits: logits[:, :1], False),
        (lambda loss, logits: {"mean": logits.mean(), "logits": logits}, False),
    ],
)
def test_evaluate_returns_the_loss_that_a_model_computes(returns, has_loss):
    model = OwnLoss(returns)
    engine = auto.Engine(model, None, adamw(model), strategy={"gradient_merge": {"enable": True, "k_steps": 2}})
    expected = MLP_TASK.loss(model.net(paddle.to_tensor(DATA.x)), paddle.to_tensor(DATA.y)).item()
    logs = engine.evaluate(DATA, 2, batch_size=3, verbose=0)
    assert logs.get("loss") == (pytest.approx(expected, rel=2e-5) if has_loss else None)
