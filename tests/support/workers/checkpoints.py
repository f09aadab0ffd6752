"""Checkpoints and the Engine's data on real ranks."""

import fcntl
import json
import os
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.numpy
from cases import case, run_cases
from parity import GPT_TASK, MLP_TASK, adamw, assert_same_weights, merged, sgd, sharded, weights_of
from saved import (
    FIXTURE,
    FIXTURE_SIZES,
    AfterUpdate,
    Recorder,
    Samples,
    Stream,
    assert_identical,
    engine_for,
    noisy,
    plain_weights,
    rmsprop,
    train,
    warm_adamw,
)
from split_models import ODD_HEAD_TASK, OPTIMIZED
from weight_files import FOREIGN, bytes_read, foreign, lazy_engine, read_shards, stored_weights, trainable, with_frozen

from autostrategy import auto
from autostrategy.checkpoint import manifest
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.comm import launched, world

RANK, SIZE = launched()
BATCHES = GPT_TASK.batches(FIXTURE_SIZES)
STAGE3 = sharded(3, grad_bucket_size_numel=1500)
DATA = Samples(11)


@contextmanager
def shared_folder():
    group = world().group(tuple(range(SIZE)))
    with tempfile.TemporaryDirectory() as own:
        yield Path(group.exchange(own, "the folder")[0])
        group.barrier("the end of the case")


@case(4, hybrid=({"mesh": {"mp": 2}, **STAGE3}, {"mesh": {"pp": 2}, **sharded(1)}))
@case(4, replicated=(sharded(2, degree=2), {"mesh": {"pp": 2, "mp": 2}}))
def two_updates_on_each_of_two_layouts_equal_four(first, second):
    with shared_folder() as folder:
        engine = engine_for(GPT_TASK, warm_adamw, first)
        train(engine, BATCHES[:2])
        sent = world().sent_bytes
        engine.save(folder)
        assert world().sent_bytes == sent, "saving gathers nothing"
        assert len(list(folder.glob("shard-*"))) == 4
        if RANK == 0 and "mesh" in first and os.environ.get("WRITE_FIXTURE"):
            shutil.copytree(folder, os.environ["WRITE_FIXTURE"])
        engine = engine_for(GPT_TASK, warm_adamw, second, seed=1)
        engine.load(folder)
        train(engine, BATCHES[2:])
        engine.save(folder)
        checkpoint, expected = Checkpoint(folder), plain_weights(GPT_TASK, warm_adamw, BATCHES)
        assert_same_weights({key: checkpoint.read(name) for key, name in checkpoint.manifest["keys"].items()}, expected)


@case(4)
def the_padding_of_an_odd_vocabulary_is_not_saved():
    batches = ODD_HEAD_TASK.batches([4] * 3)
    with shared_folder() as folder:
        for index, strategy in enumerate([{"mesh": {"mp": 2}, **sharded(3)}, {"mesh": {"mp": 4}}, {}]):
            engine = engine_for(ODD_HEAD_TASK, adamw, strategy | OPTIMIZED, seed=index)
            if index:
                engine.load(folder)
            train(engine, batches[index : index + 1])
            engine.save(folder)
        assert_same_weights(engine.state_dict(), plain_weights(ODD_HEAD_TASK, adamw, batches))


@case(2)
def four_ranks_then_two_equal_one_device_and_export():
    engine = engine_for(GPT_TASK, warm_adamw, STAGE3, seed=1)
    engine.load(FIXTURE)
    train(engine, BATCHES[2:])
    plain = GPT_TASK.build()
    plain.set_state_dict(expected := plain_weights(GPT_TASK, warm_adamw, BATCHES))
    assert_same_weights(engine.state_dict(), expected)
    with shared_folder() as folder:
        engine.save(folder / "model", training=False)
        inputs = paddle.to_tensor(BATCHES[0][0][:3])
        found = paddle.jit.load(str(folder / "model"))(inputs)
        np.testing.assert_allclose(found.numpy(), plain(inputs).numpy(), rtol=2e-5, atol=2e-6)


AMP = {"amp": {"enable": True, "level": "o2", "dtype": "float16", "incr_every_n_steps": 3, "init_loss_scaling": 4}}


@case(2, offload=(STAGE3, adamw, True), amp=(AMP | sharded(2), adamw), stages=({"mesh": {"pp": 2}}, rmsprop))
def a_resume_is_bit_identical(strategy, optimizer, offloads=False):
    task, batches = replace(MLP_TASK, make=noisy), MLP_TASK.batches([8] * 4)
    with shared_folder() as folder:
        if offloads:
            nvme = {"device": "nvme", "nvme_path": str(folder), "buffer_count": 2}
            strategy = strategy | {"offload": {"optimizer": nvme, "param": nvme | {"max_in_cpu": 0}}}
        engine, fresh = (engine_for(task, optimizer, strategy, seed) for seed in (0, 1))
        train(engine, batches[:2])
        engine.save(folder / "saved")
        losses, weights = train(engine, batches[2:]), engine.state_dict()
        counters = engine._session.source.counters
        for each in (fresh, engine):
            each.load(folder / "saved")
            assert train(each, batches[2:]) == losses
            assert_identical(each.state_dict(), weights)
            assert each._session.source.counters == counters


@case(2)
def one_ranks_full_disk_or_bad_shard_stops_all_and_changes_nothing():
    engine, batches = engine_for(strategy=sharded(2), seed=RANK), DATA.batches(4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with shared_folder() as folder:
        engine.save(folder)  # rank 0's weights
        train(engine, batches[:1])
        with pytest.raises(auto.CheckpointError, match="failed on rank 1"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if RANK else limits[0], limits[1]))
                engine.save(folder)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        engine.load(folder)
        train(engine, batches[:1])
        with pytest.raises(auto.CheckpointError, match="all hosts share"):
            engine.save(folder / f"host{RANK}")
        engine.save(folder)
        last = folder / list(json.loads((folder / "manifest.json").read_text())["shards"])[1]
        if RANK == 0:
            last.write_bytes(last.read_bytes()[:-4] + b"oops")
        train(engine, batches[1:2])
        with pytest.raises(auto.CheckpointError, match=last.name):
            engine.load(folder)
        train(engine, batches[2:])
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, batches))


@case(2)
def a_folder_in_use_stops_all():
    engine = engine_for()
    with shared_folder() as folder, (folder / manifest.LOCK).open("a") as other:
        if RANK == 1:
            fcntl.flock(other, fcntl.LOCK_EX)
        world().group(tuple(range(SIZE))).barrier("the other job's start")
        with pytest.raises(auto.CheckpointError, match="in use by another job"):
            engine.save(folder)


@case(2, own_shares={"split_data": False}, shards={"dataset": {"enable": True, "num_shards": 2}})
@case(4, shards_read_twice={"dataset": {"enable": True, "num_shards": 2}})
def ranks_read_their_own_data_of_unequal_length(strategy):
    data = Samples(9)
    own = Stream(data, [[0, 1, 4, 5, 7, 8], [2, 3, 6]][RANK * 2 // SIZE])
    engine = engine_for(optimizer=sgd, strategy=strategy, metrics=paddle.metric.Accuracy())
    engine.fit(own, batch_size=4, verbose=0)
    plain = MLP_TASK.build()
    plain.set_state_dict(
        plain_weights(MLP_TASK, sgd, [(data.x[a:b], data.y[a:b]) for a, b in ((0, 4), (4, 7), (7, 9))])
    )
    assert_same_weights(engine.state_dict(), {key: value.numpy() for key, value in plain.state_dict().items()})
    logits = plain(paddle.to_tensor(data.x)).numpy()
    assert engine.evaluate(own, batch_size=4, verbose=0)["acc"] == np.mean(logits.argmax(1) == data.y)
    outputs = np.concatenate([out for (out,) in engine.predict(own, batch_size=4, verbose=0)])
    np.testing.assert_allclose(outputs, logits, rtol=2e-5, atol=2e-6)
    assert [engine.run(feed)["batch_size"] for feed in engine.dataloader(own, 4, drop_last=False)] == [4, 3, 2]


@case(2)
def a_callback_on_one_rank_stops_all():
    engine = engine_for()
    stopper = AfterUpdate(2, lambda engine: setattr(engine, "stop_training", RANK == 1))
    with shared_folder() as folder:
        saver = paddle.callbacks.ModelCheckpoint(save_dir=str(folder))
        engine.fit(DATA, batch_size=4, epochs=2, callbacks=[stopper, saver], verbose=0)
        assert Checkpoint(folder / "final").manifest["counters"]["updates"] == 2


HYBRID = {"mesh": {"mp": 2}, **STAGE3}


@case(4, stage3=(GPT_TASK, STAGE3), hybrid=(ODD_HEAD_TASK, HYBRID | OPTIMIZED))
@case(2, stages=(GPT_TASK, {"mesh": {"pp": 2}}), masters=(MLP_TASK, AMP | sharded(1)))
def a_lazy_model_reads_its_parts_of_foreign_files_and_exports_them_again(task, strategy):
    weights, batches = weights_of(task.build()), task.batches([4, 4])
    with shared_folder() as folder:
        if RANK == 0:
            safetensors.numpy.save_file(foreign(weights), folder / "in.safetensors")
        engine = lazy_engine(task, strategy)
        engine.load(folder / "in.safetensors", **FOREIGN)
        with bytes_read() as counted:
            engine.evaluate(batches[:1], batch_size=None, verbose=0)
        if strategy is STAGE3:  # a transposed matrix is read through, and only the rank's columns are kept
            assert counted["kept"] < 0.4 * sum(array.nbytes for array in weights.values())
        if "amp" not in strategy:  # which rounds the weights that nothing trains yet
            assert_identical(engine.state_dict(), weights)
        train(engine, batches[:1])
        engine.load(folder / "in.safetensors", **FOREIGN)
        assert_identical(engine.state_dict(), weights)
        train(engine, batches)
        engine.export(folder / "out", max_shard_size=2000, **FOREIGN)
        assert_identical(read_shards(folder / "out"), foreign(engine.state_dict()))
        if "amp" not in strategy:
            assert_same_weights(engine.state_dict(), plain_weights(task, adamw, batches))


@case(2)
def a_full_disk_in_an_export_stops_all():
    engine, limits = engine_for(strategy=STAGE3), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(engine, DATA.batches(4)[:1])
    with shared_folder() as folder:
        with pytest.raises(auto.CheckpointError, match="failed on rank 0"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
                engine.export(folder / "w.safetensors")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(folder.iterdir())
    train(engine, DATA.batches(4)[1:])
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, DATA.batches(4)))


@case(4)
def adapters_go_on_under_other_layouts_in_the_background_with_one_base():
    task = replace(GPT_TASK, make=lambda: with_frozen(GPT_TASK.make()))
    with shared_folder() as folder:
        if RANK == 0:
            safetensors.numpy.save_file(foreign(weights_of(task.build())), folder / "base.safetensors")
        for index, strategy in enumerate([HYBRID, {"mesh": {"pp": 2}}]):
            engine = lazy_engine(task, strategy)
            engine.load(folder / ("0" if index else "base.safetensors"), **({} if index else FOREIGN))
            train(engine, BATCHES[2 * index : 2 * index + 1])
            pending = engine.save(folder / str(index), background=True)
            train(engine, BATCHES[2 * index + 1 : 2 * index + 2])
            pending.wait()
            assert Checkpoint(folder / str(index)).manifest["counters"]["updates"] == 2 * index + 1
            engine.save(folder / str(index))
            assert stored_weights(folder / str(index)) == trainable(task.build())
        checkpoint = Checkpoint(folder / "1")
        found = {key: checkpoint.read(name) for key, name in checkpoint.manifest["keys"].items()}
        assert_same_weights(found, plain_weights(task, adamw, BATCHES))


@case(2)
def a_failure_in_the_background_on_one_rank_reaches_all():
    engine = engine_for(strategy=sharded(2))
    train(engine, DATA.batches(4)[:1])
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr(os, "fsync", lambda _: os.close(-1))
        engine.save(folder, background=True)
        with pytest.raises(auto.CheckpointError, match="failed on rank 1"):
            engine.save(folder)
        assert not manifest.shard_files(folder)
        world().group(tuple(range(SIZE))).barrier("the look at the folder")


@case(2, split={"mesh": {"mp": 2}}, stages={"mesh": {"pp": 2}}, merged=merged(2, recompute={"enable": True}))
def the_flops_in_the_logs_are_one_devices(strategy):
    logs = Recorder()
    engine_for(GPT_TASK, sgd, strategy).fit(BATCHES[:2], batch_size=None, callbacks=logs, verbose=0, peak_flops=1e9)
    last = logs.steps[-1]
    # Six for each weight of a product, and twelve for each feature of each key. mp repeats no more than the head.
    per_token = 6 * (4 * 12 * 16 * 16 + 16 * 32) + 4 * 12 * 16 * 8
    assert last["flops_per_second"] / last["tokens_per_second"] == pytest.approx(per_token, rel=0.05)
    assert last["mfu"] == pytest.approx(last["flops_per_second"] / 2e9)


@case(2)
def sigterm_to_one_rank_saves_and_ends_all():
    terminate = AfterUpdate(2, lambda _: RANK == 1 and signal.raise_signal(signal.SIGTERM))
    with shared_folder() as folder:
        with pytest.raises(SystemExit, match="143"):
            engine_for(strategy=STAGE3).fit(DATA, batch_size=4, save_dir=folder, callbacks=terminate, verbose=0)
        assert Checkpoint(folder / "epoch0-step2").manifest["counters"]["updates"] == 2


if __name__ == "__main__":
    run_cases()
