"""Ranks divide the reading of a dataset, and still get the batches of one device."""

import multiprocessing

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from loading import COUNT, LOADERS, Data, X, Y, centred, counted_noise, fitted, plain_training, shuffled
from paddle import io
from parity import MLP_TASK, assert_same_weights, merged, sgd
from saved import AfterUpdate, assert_identical, engine_for, plain_weights
from workers.checkpoints import shared_folder

from autostrategy import auto
from autostrategy.comm import launched, world

RANK, SIZE = launched()
PIPELINE = {"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 2}}
KINDS = LOADERS | {"counter": shuffled(counted_noise)}
DIVIDED = {"shuffled", "collate", "random_collate", "by_epoch", "workers", "workers_collate"}


def reads_of_all(data):
    return world().group(tuple(range(SIZE))).exchange(data.reads.value, "the reads")


@case(2, **{name: name for name in KINDS})
def fit_equals_a_plain_loop(name):
    loader = KINDS[name]()
    assert_same_weights(fitted(loader, merged(2)).state_dict(), plain_training(KINDS[name]))
    assert not multiprocessing.active_children()
    if name in DIVIDED:
        assert sum(reads_of_all(loader.dataset)) <= 3 * (COUNT + 2)  # the probe of each pass


@case(4, rows=("shuffled", 2), samples=("collate", 2), worker_rows=("workers", 2), workers=("workers_collate", 1))
def a_pipelines_stages_read_alike(name, copies):
    loader = KINDS[name]()
    assert_same_weights(fitted(loader, PIPELINE).state_dict(), plain_training(KINDS[name]))
    assert sum(reads_of_all(loader.dataset)) <= 3 * copies * (COUNT + 3)


@case(2, counter=("shuffled", 1), given_up=("counter", 0))
def a_dataset_that_counts_its_reads_gets_a_note_where_they_are_divided(name, notes):
    told = fitted(KINDS[name]())._session._told
    assert sum("changes its calls as it is read" in text for text in told) == notes


@case(2)
def random_transforms_are_divided_by_worker():
    make = shuffled(lambda data, index: np.random.rand(), num_workers=2)
    loader = make()
    assert_same_weights(fitted(loader, PIPELINE).state_dict(), plain_training(make))
    assert reads_of_all(loader.dataset) == [3 * 12, 3 * (10 + 1)]


@case(4, even=8, uneven=7, one_each=4, short_last=5, small=2)
def metrics_and_predictions_cover_the_whole_batch(size):
    data, plain = Data(), MLP_TASK.build()
    engine = fitted(data, epochs=1, batch_size=size, metrics=paddle.metric.Accuracy())
    plain.set_state_dict(
        plain_weights(MLP_TASK, sgd, [(X[a : a + size], Y[a : a + size]) for a in range(0, COUNT, size)])
    )
    logits = plain(paddle.to_tensor(X)).numpy()
    assert engine.evaluate(data, batch_size=size, verbose=0)["acc"] == np.mean(logits.argmax(1) == Y)
    outputs = np.concatenate([out for (out,) in engine.predict(data, batch_size=size, verbose=0)])
    np.testing.assert_allclose(outputs, logits, rtol=2e-5, atol=2e-6)


@case(2, here=0, workers=2)
def dataloader_gives_whole_batches(num_workers):
    data = Data()
    loader = engine_for().dataloader(data, batch_size=10, num_workers=num_workers, collate_fn=centred)
    data.reads.value = 0
    for step, (feed,) in enumerate(loader):
        rows = X[10 * step : 10 * step + 10]
        np.testing.assert_array_equal(feed["input0"], rows - rows.mean(0))
    assert max(reads_of_all(data)) == 11


@case(2, rows="shuffled", noise="global_noise", workers="workers_noise", persistent="persistent")
def a_resume_on_another_layout_equals_the_unbroken_run(name):
    def interrupt(engine):
        raise KeyboardInterrupt

    with shared_folder() as folder:
        saves = {"save_dir": folder, "save_steps": 1, "keep": 1}
        with pytest.raises(KeyboardInterrupt):
            fitted(KINDS[name](), callbacks=AfterUpdate(7, interrupt), **saves)
        assert_same_weights(fitted(KINDS[name](), PIPELINE, seed=1, **saves).state_dict(), plain_training(KINDS[name]))


@case(2, dp=({}, 0), pp=(PIPELINE, 0), mp=({"mesh": {"mp": 2}}, 0), workers=({}, 2))
def shuffles_that_drift_apart_are_refused(strategy, num_workers):
    class Plot(paddle.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            engines.append(self.model)
            if RANK == 0:
                np.random.rand()

    engines = []
    with pytest.raises(auto.ModelError, match="the ranks have different batches"):
        fitted(shuffled(num_workers=num_workers)(), strategy, callbacks=Plot())
    assert engines[0].updates == 4 and not multiprocessing.active_children()


@case(2, here=0, workers=2)
def different_datasets_are_refused_at_once(num_workers):
    engine = engine_for()
    with pytest.raises(auto.ModelError, match=r"different batches.*split_data: false"):
        engine.fit(io.DataLoader(Data(lambda data, index: RANK), batch_size=6, num_workers=num_workers), verbose=0)
    assert engine.updates == 0


@case(4, whole={}, shares={"split_data": False, **PIPELINE})
def every_step_is_compared(strategy):
    engine = engine_for(strategy=strategy)
    engine.step(X, Y)
    before, changed = engine.state_dict(), X.copy()
    changed[5, 5] += RANK == 3
    with pytest.raises(auto.ModelError, match=r"different batches: inputs is .* on rank 3"):
        engine.step(changed, Y)
    assert_identical(engine.state_dict(), before)


@case(2, here=(0, FileNotFoundError), workers=(2, auto.ModelError))
def a_sample_that_fails_stops_every_rank_with_its_error(num_workers, error):
    def missing(data, index):
        if index == 11:
            raise FileNotFoundError("cat.jpg")
        return 0

    with pytest.raises(error, match=r"cat\.jpg"):
        fitted(io.DataLoader(Data(missing), batch_size=6, num_workers=num_workers))


@case(2)
def keys_in_another_order_on_one_rank_are_refused_on_all():
    data = [{"y": -x, "x": x} if index % 8 > 3 else {"x": x, "y": -x} for index, x in enumerate(X)]
    model = paddle.nn.Linear(7, 7)
    with pytest.raises(auto.ModelError, match="keep them in one order"):
        auto.Engine(model, paddle.nn.MSELoss(), sgd(model)).fit(data, batch_size=8, verbose=0)


if __name__ == "__main__":
    run_cases()
