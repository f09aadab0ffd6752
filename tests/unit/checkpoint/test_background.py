"""Saves that are finished while training goes on."""

import fcntl
import os
import shutil
import threading
from dataclasses import replace

import pytest
from kills import killed_at, lines_run
from parity import MLP_TASK, adamw, assert_same_weights
from saved import AfterUpdate, Samples, assert_identical, engine_for, plain_weights, train
from weight_files import with_frozen

from autostrategy import auto
from autostrategy.checkpoint import background, lock, manifest, rotation, save, shards
from autostrategy.checkpoint.reader import Checkpoint

BATCHES = MLP_TASK.batches([6] * 4)


@pytest.fixture
def slow_disk(monkeypatch):
    """Nothing is written until it is set."""
    gate, write = threading.Event(), shards.write
    monkeypatch.setattr(shards, "write", lambda *args: gate.wait(60) and write(*args))
    yield gate
    gate.set()


def test_it_holds_the_state_of_its_call_and_the_lock_to_its_end(tmp_path, slow_disk):
    engine, resumed = engine_for(), engine_for(seed=1)
    train(engine, BATCHES[:2])
    pending = engine.save(tmp_path, background=True)
    losses = train(engine, BATCHES[2:])
    assert not pending.done() and not (tmp_path / manifest.NAME).exists()
    with (tmp_path / manifest.LOCK).open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    slow_disk.set()
    resumed.load(tmp_path)  # which waits
    assert pending.done() and not (tmp_path / manifest.LOCK).exists()
    assert train(resumed, BATCHES[2:]) == losses
    assert_identical(resumed.state_dict(), engine.state_dict())


def test_a_failure_is_raised_once_and_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    engine = engine_for()
    engine.save(tmp_path, background=True).wait()
    before = sorted(os.listdir(tmp_path))
    train(engine, BATCHES[:1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        with pytest.raises(auto.CheckpointError, match="free space"):
            engine.save(tmp_path, background=True).wait()
        assert sorted(os.listdir(tmp_path)) == before
        with pytest.raises(auto.CheckpointError, match="epoch0-step1 failed"):
            engine.fit(Samples(8), batch_size=4, save_dir=tmp_path / "run", save_steps=1, save_in_background=True)
    engine.load(tmp_path)
    assert engine.updates == 0


def test_fit_resumes_from_them_and_leaves_none_under_way(tmp_path):
    def interrupt(engine):
        raise KeyboardInterrupt

    data, options = Samples(8), {"save_steps": 1, "keep": 2, "save_in_background": True, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        engine_for().fit(
            data, batch_size=4, epochs=3, save_dir=tmp_path, callbacks=AfterUpdate(4, interrupt), **options
        )
    assert sorted(os.listdir(tmp_path)) == ["epoch0", "epoch1-step1"]
    engine = engine_for(seed=1)
    engine.fit(data, batch_size=4, epochs=3, save_dir=tmp_path, **options)
    assert sorted(os.listdir(tmp_path)) == ["epoch2", "epoch2-step2", "final"]
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, 3 * data.batches(4)))


@pytest.mark.slow
def test_a_kill_at_any_of_200_points_leaves_a_whole_checkpoint_and_its_base(tmp_path):
    """The save goes over the base of another checkpoint, and the pruning that follows deletes that one."""
    run, copy, weights = tmp_path / "run", tmp_path / "copy", {}
    engine = engine_for(replace(MLP_TASK, make=lambda: with_frozen(MLP_TASK.make())))
    for updates in (1, 2, 3):
        train(engine, BATCHES[:1])
        weights[updates] = engine.state_dict()
        if updates < 3:
            engine.save(run / f"epoch{updates}")
    shutil.copytree(run, copy)

    def work():
        options = {"standalone": False, "in_background": True, "afterwards": lambda: rotation.prune(run, 1)}
        save.save(engine._session, run / "epoch1", {}, **options).wait()

    def put_back():
        shutil.rmtree(run)
        shutil.copytree(copy, run)

    found, modules = [], (background, lock, manifest, rotation, save, shards)
    lines = lines_run(work, *modules)
    assert lines >= 250
    for point in range(200):
        put_back()
        assert killed_at(point * (lines - 10) // 200, work, *modules)  # two threads may take their turns otherwise
        saved = [Checkpoint(folder) for _, folder in rotation.saved(run)]
        for checkpoint in saved:
            expected = weights[checkpoint.manifest["counters"]["updates"]]
            assert_identical({key: checkpoint.read(key) for key in expected}, expected)
        found.append(tuple(checkpoint.manifest["counters"]["updates"] for checkpoint in saved))
    assert set(found) == {(1, 2), (2, 3), (3,)}
