"""`fit` under SIGTERM, and the figures in its logs."""

import itertools
import multiprocessing
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import MLP_TASK, Task, clipped_sgd, sgd, tokens
from saved import AfterUpdate, Recorder, Samples, assert_identical, engine_for, noisy

from autostrategy import auto
from autostrategy.engine.fit import throughput


def terminate(_=None):
    """As launchers do: to the rank and to its workers, and more than once."""
    for process in 2 * [*(child.pid for child in multiprocessing.active_children()), os.getpid()]:
        os.kill(process, signal.SIGTERM)


class InValidation(paddle.callbacks.Callback):
    def on_eval_batch_end(self, step, logs=None):
        terminate()


@pytest.mark.parametrize(
    ("callback", "workers", "name"),
    [(AfterUpdate(4, terminate), 1, "epoch1-step1"), (InValidation(), 0, "epoch0-step3")],
)
def test_sigterm_saves_and_ends_and_the_same_call_goes_on_bit_for_bit(tmp_path, callback, workers, name):
    def script(seed, **options):
        np.random.seed(seed)
        engine, data = engine_for(replace(MLP_TASK, make=noisy), seed=seed), Samples(12, jitter=True)
        loader = paddle.io.DataLoader(data, batch_size=4, shuffle=True, num_workers=workers)
        history = engine.fit(loader, batch_size=4, epochs=2, valid_data=data, verbose=0, **options)
        return engine.state_dict(), history

    weights, history = script(0)
    with pytest.raises(SystemExit, match="143"):
        script(0, save_dir=tmp_path, save_freq=5, callbacks=callback)
    assert os.listdir(tmp_path) == [name] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    found = script(1, save_dir=tmp_path)
    assert_identical(found[0], weights)
    assert found[1] == history


def test_a_scripts_own_handler_is_kept(tmp_path):
    engine, calls = engine_for(), []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        stop = AfterUpdate(1, lambda _: signal.raise_signal(signal.SIGTERM))
        engine.fit(Samples(8), batch_size=4, save_dir=tmp_path, callbacks=stop, verbose=0)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert calls == [1] and engine.updates == 2


@pytest.fixture
def a_second_for_each_window(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))


def test_logged_steps_have_tokens_flops_and_the_share_of_the_peak(a_second_for_each_window, capsys):
    task, logs = Task(lambda: nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)), tokens(8)), Recorder()
    batches = task.batches([4, 4, 4, 4, 2])
    history = engine_for(task, sgd).fit(batches, batch_size=None, log_freq=2, callbacks=logs, peak_flops=1e6)
    assert [step.get("tokens_per_second") for step in logs.steps] == [None, 32, None, 64, 16]
    flops = 16 * 6 * 16 * 32  # each token meets each weight of the product in forward, and twice in backward
    assert (logs.steps[-1]["flops_per_second"], logs.steps[-1]["mfu"]) == pytest.approx((flops, flops / 1e6))
    assert "16 tokens/s  0.0 GFLOP/s  4.9% of peak" in capsys.readouterr().out
    assert "tokens_per_second" not in history.history


def test_flops_follow_lengths_that_vary():
    task, logs = Task(lambda: nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)), None), Recorder()
    engine, rng = engine_for(task, sgd), np.random.default_rng(0)
    engine.fit([tokens(n)(rng, 2) for n in (5, 7, 9, 11, 13, 15)], batch_size=None, log_freq=1, callbacks=logs)
    assert engine._session._plan.binding is not None
    per_token = [step["flops_per_second"] / step["tokens_per_second"] for step in logs.steps[1:]]
    assert per_token == pytest.approx(5 * [6 * 16 * 32])


def test_the_peak_comes_from_the_cluster_and_features_are_no_tokens(a_second_for_each_window, tmp_path):
    (tmp_path / "c.yaml").write_text("{device: cpu, devices: 1, memory: 1GiB, flops: 1e6}")
    engine, logs = engine_for(MLP_TASK, sgd, {"planner": {"cluster": str(tmp_path / "c.yaml")}}), Recorder()
    engine.fit(Samples(8), batch_size=4, callbacks=logs, verbose=0)
    flops = 4 * (4 * 7 * 12 + 6 * (2 * 12 * 12 + 12 * 5))  # the inputs need no gradient
    assert logs.steps[-1]["mfu"] == pytest.approx(flops / 1e6) and "tokens_per_second" not in logs.steps[-1]
    with pytest.raises(auto.ModelError, match="peak_flops is '312T'"):
        engine.fit(Samples(8), peak_flops="312T")


def test_the_gradient_norm_is_logged(capsys):
    data, model, logs = Samples(4), MLP_TASK.build(), Recorder()
    engine_for(optimizer=clipped_sgd).fit(data, batch_size=4, callbacks=logs)
    MLP_TASK.loss(model(paddle.to_tensor(data.x)), paddle.to_tensor(data.y)).backward()
    norm = np.sqrt(sum(np.square(param.grad.numpy()).sum() for param in model.parameters()))
    assert logs.steps[0]["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert f"grad norm {norm:.4g}" in capsys.readouterr().out
