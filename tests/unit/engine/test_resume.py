"""`fit(save_dir=...)`."""

import json
from dataclasses import replace

import numpy as np
import paddle
import pytest
from parity import MLP_TASK, assert_same_weights, sgd
from saved import AfterUpdate, Samples, Stream, assert_identical, engine_for, noisy, plain_weights, warm_adamw

from autostrategy import auto

DATA = Samples(10)
JITTERED = {
    "dataset": lambda: Samples(10, jitter=True),
    "stream": lambda: Stream(Samples(10, jitter=True), shuffled=True),
    "loader": lambda: paddle.io.DataLoader(Samples(10), batch_size=4, shuffle=True),
}


def interrupt(engine):
    raise KeyboardInterrupt


def stop(engine):
    engine.stop_training = True


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def script(data, seed=0, **options):
    np.random.seed(seed)
    engine = engine_for(replace(MLP_TASK, make=noisy), warm_adamw, seed=seed, metrics=paddle.metric.Accuracy())
    history = engine.fit(JITTERED[data](), batch_size=4, epochs=3, valid_data=DATA, verbose=0, **options)
    return engine.state_dict(), history


@pytest.mark.parametrize(
    ("data", "save_steps", "at"),
    [("dataset", 1, 5), ("dataset", 3, 7), ("dataset", None, 5), ("stream", 2, 5), ("loader", 2, 5)],
)
def test_the_same_call_goes_on_bit_for_bit(tmp_path, data, save_steps, at):
    weights, history = script(data)
    with pytest.raises(KeyboardInterrupt):
        script(data, save_dir=tmp_path, save_steps=save_steps, callbacks=[AfterUpdate(at, interrupt)])
    for seed in (1, 2):  # the second finds nothing left to do
        found = script(data, seed, save_dir=tmp_path, save_steps=save_steps)
        assert_identical(found[0], weights)
        assert found[1] == history


def test_a_run_that_a_callback_stopped_goes_on_mid_epoch(tmp_path):
    engine_for(optimizer=sgd).fit(DATA, batch_size=4, epochs=2, save_dir=tmp_path, callbacks=AfterUpdate(1, stop))
    engine = engine_for(optimizer=sgd, seed=1)
    engine.fit(DATA, batch_size=2, save_dir=tmp_path)
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, sgd, DATA.batches(4)[:1] + DATA.batches(2)[2:]))


def test_keep_and_the_choices_of_resume(tmp_path):
    def updates(**options):
        engine = engine_for(optimizer=sgd)
        engine.fit(DATA, batch_size=4, verbose=0, **options)
        return engine.updates

    (tmp_path / "epoch9").mkdir()  # a save that was killed
    (tmp_path / "notes").mkdir()
    assert updates(epochs=4, save_dir=tmp_path, save_freq=2, save_steps=5, keep=2) == 12
    assert names(tmp_path) == ["epoch3", "epoch3-step1", "final", "notes"]
    assert updates(epochs=5, save_dir=tmp_path) == 15
    assert updates(epochs=4, steps_per_epoch=2, resume=tmp_path / "epoch3-step1") == 11
    assert updates(epochs=1, save_dir=tmp_path, resume=False, keep=1) == 3
    assert names(tmp_path) == ["epoch0", "final", "notes"]
    engine = engine_for(optimizer=sgd)
    engine.load(tmp_path)
    assert engine.updates == 3


def test_a_script_with_two_calls_resumes_in_the_right_one(tmp_path):
    def run(*callbacks):
        engine = engine_for(optimizer=sgd)
        first = engine.fit(DATA, batch_size=4, epochs=2, save_dir=tmp_path, verbose=0)
        engine.fit(DATA, batch_size=5, epochs=2, save_dir=tmp_path, verbose=0, callbacks=callbacks)
        return engine, first

    with pytest.raises(KeyboardInterrupt):
        run(AfterUpdate(9, interrupt))
    engine, first = run()
    assert len(first.history["loss"]) == 2
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, sgd, 2 * DATA.batches(4) + 2 * DATA.batches(5)))


def test_early_stopping_keeps_its_count_and_its_verdict(tmp_path):
    def run(*more):
        engine = engine_for(optimizer=sgd)
        early = paddle.callbacks.EarlyStopping(patience=2, min_delta=100, verbose=0)
        engine.fit(DATA, batch_size=10, epochs=9, valid_data=DATA, save_dir=tmp_path, callbacks=[early, *more])
        return engine.updates

    with pytest.raises(KeyboardInterrupt):
        run(AfterUpdate(3, interrupt))
    assert [run(), run()] == [3, 3]
    assert json.loads((tmp_path / "best_model" / "manifest.json").read_text())["counters"]["updates"] == 1


def test_a_damaged_newest_checkpoint_is_not_passed_over_in_silence(tmp_path):
    engine_for().fit(DATA, batch_size=10, save_dir=tmp_path)
    next((tmp_path / "final").glob("shard-*")).unlink()
    with pytest.raises(auto.CheckpointError, match=r"move .*final away"):
        engine_for().fit(DATA, batch_size=10, save_dir=tmp_path)
