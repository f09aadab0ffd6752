"""Datasets and DataLoaders give plain Paddle's batches, across a resume too, and leave no worker behind."""

import gc
import multiprocessing

import numpy as np
import paddle
import pytest
from loading import COUNT, LOADERS, Data, X, Y, fitted, global_noise, plain_training, shuffled
from paddle import io
from parity import MLP_TASK, assert_same_weights, sgd
from saved import AfterUpdate, assert_identical, engine_for

from autostrategy import auto


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def interrupt(engine):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_fit_equals_a_plain_loop_with_saves_and_resumes_too(name, tmp_path):
    unbroken = fitted(LOADERS[name]()).state_dict()
    assert_same_weights(unbroken, plain_training(LOADERS[name]))
    saves = {"save_dir": tmp_path, "save_steps": 1, "keep": 1}
    for seed, last in ((0, 3), (1, 6)):  # each run draws other numbers until it resumes
        with pytest.raises(KeyboardInterrupt):
            fitted(LOADERS[name](), seed=seed, callbacks=AfterUpdate(last + 1, interrupt), **saves)
    assert_identical(fitted(LOADERS[name](), seed=3, **saves).state_dict(), unbroken)


class Subclassed(io.DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x * 2, y


class Counting(paddle.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        assert not multiprocessing.active_children()


@pytest.mark.parametrize("kind", [io.DataLoader, Subclassed])
def test_workers_end_with_a_pass_however_it_ends(kind):
    loader = kind(Data(), batch_size=2, num_workers=2)
    engine = fitted(loader, epochs=2, steps_per_epoch=3, valid_data=loader, valid_steps=1, callbacks=Counting())
    engine.fit(loader, callbacks=AfterUpdate(7, lambda engine: setattr(engine, "stop_training", True)), verbose=0)
    assert len(engine.predict(loader, steps=2, verbose=0)) == 2
    with pytest.raises(KeyboardInterrupt) as kept:  # its traceback holds the frames of the loop
        engine.fit(loader, callbacks=AfterUpdate(8, interrupt), verbose=0)
    assert kept.traceback and not multiprocessing.active_children()


def test_a_subclass_keeps_its_own_way_of_reading():
    def make():
        return Subclassed(Data(), batch_size=6)

    assert_same_weights(fitted(make()).state_dict(), plain_training(make))


def test_leaving_a_loop_over_dataloader_ends_its_workers():
    engine = engine_for()
    for data in engine.dataloader(Data(), batch_size=2, num_workers=2):
        assert len(multiprocessing.active_children()) == 2
        engine.run(data)
        break


def test_a_workers_error_shows_the_users_line():
    def missing(data, index):
        raise FileNotFoundError("cat.jpg")

    with pytest.raises(auto.ModelError, match=r"(?s)worker.*in missing.*FileNotFoundError: cat.jpg"):
        fitted(shuffled(missing, num_workers=1)())


def test_workers_pass_on_scalars():
    class Net(paddle.nn.Layer):
        def forward(self, x, scale):
            return x * scale

    def collate(samples):
        return np.stack([x for x, _ in samples]), np.array(2, "float32")

    loader = io.DataLoader(Data(), batch_size=COUNT, collate_fn=collate, num_workers=1)
    np.testing.assert_array_equal(auto.Engine(Net()).predict(loader, 2, verbose=0)[0][0], 2 * X)


def test_an_engine_that_waits_for_the_collector_does_not_crash_a_fork():
    gc.disable()
    try:
        fitted(list(zip(X, Y)), batch_size=COUNT, epochs=1)
        fork = multiprocessing.get_context("fork").Process(target=gc.collect)
        fork.start()
        fork.join(60)
    finally:
        gc.enable()
    fork.kill()
    assert fork.exitcode == 0


@pytest.mark.parametrize(("valid_freq", "values"), [(None, 4), (1, 4), (2, 2)])
def test_reduce_on_plateau_gets_one_value_an_epoch(valid_freq, values):
    class Recording(paddle.optimizer.lr.ReduceOnPlateau):
        def step(self, metrics, epoch=None):
            seen.append(metrics)

    class Losses(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs=None):
            losses.append(logs["loss"])

    seen, losses, model = [], [], MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, paddle.optimizer.SGD(Recording(0.1), parameters=model.parameters()))
    valid = {"valid_data": Data(), "valid_freq": valid_freq} if valid_freq else {}
    history = engine.fit(Data(), batch_size=16, epochs=4, callbacks=Losses(), verbose=0, **valid).history
    means = np.average(np.reshape(losses, (4, 2)), axis=1, weights=[16, 6])
    assert len(seen) == values
    np.testing.assert_allclose(seen, history["val_loss"] if valid_freq else means, rtol=1e-12)


def test_fit_holds_its_save_dir_between_saves(tmp_path):
    def second_job():
        with pytest.raises(auto.CheckpointError, match=f"in use by process {multiprocessing.parent_process().pid}"):
            engine_for(optimizer=sgd).fit(Data(global_noise), save_dir=tmp_path)

    def try_it(engine):
        job = multiprocessing.get_context("fork").Process(target=second_job)
        job.start()
        job.join(60)
        job.kill()
        statuses.append(job.exitcode)

    statuses = []
    fitted(Data(), batch_size=COUNT, epochs=1, save_dir=tmp_path, callbacks=AfterUpdate(1, try_it))
    assert statuses == [0]


class Growing(Data):
    length = 4

    def __len__(self):
        return self.length


@pytest.mark.parametrize("when", ["on_epoch_begin", "on_epoch_end"])
@pytest.mark.parametrize("as_loader", [False, True])
def test_each_epoch_has_the_length_that_the_dataset_has_then(when, as_loader):
    data, grow, engine = Growing(), paddle.callbacks.Callback(), engine_for()
    setattr(grow, when, lambda *_: setattr(data, "length", data.length + 2))
    given = io.DataLoader(data, batch_size=2) if as_loader else data
    engine.fit(given, batch_size=2, epochs=3, callbacks=[grow], verbose=0)
    assert engine.updates == (3 + 4 + 5 if when == "on_epoch_begin" else 2 + 3 + 4)


def test_a_sampler_that_is_longer_than_it_says_is_reported(capsys):
    class Modest(io.BatchSampler):
        def __len__(self):
            return 2

    engine = engine_for()
    engine.fit(io.DataLoader(Data(), batch_sampler=Modest(Data(), batch_size=2)), epochs=2, verbose=0)
    assert engine.updates == 4 and capsys.readouterr().err.count("more batches than its __len__ says") == 1


@pytest.mark.parametrize("kind", [io.DataLoader, Subclassed])
def test_too_many_workers_are_refused_before_any_starts(kind):
    with pytest.raises(auto.ModelError, match="num_workers"):
        engine_for().fit(kind(Data(), batch_size=2, num_workers=257), verbose=0)
