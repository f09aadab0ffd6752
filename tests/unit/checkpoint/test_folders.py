"""A save_dir over days: who may write to it, and damaged checkpoints in it."""

import errno
import fcntl
import os
import shutil
import signal
import socket
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
from parity import MLP_TASK, adamw, assert_same_weights
from saved import DAMAGE, Samples, engine_for, plain_weights, train

from autostrategy import auto
from autostrategy.checkpoint import manifest, rotation, shards, weights_file
from autostrategy.checkpoint.lock import locked
from autostrategy.comm import world

DATA = Samples(4)
KINDS = ["cut", "foreign", "newer", "edited", "missing", "truncated"]


def alone():
    return world().group((0,))


@contextmanager
def another_job(folder):
    """A process that holds `folder`, and has forked a worker that lives to the end of the block."""
    (ready, tell), (wait, end), group = os.pipe(), os.pipe(), alone()
    if (holder := os.fork()) == 0:
        try:
            os.close(end)
            with locked(group, folder):
                if os.fork() == 0:
                    os.write(tell, b"x")
                os.read(wait, 1)
        finally:
            os._exit(0)
    os.close(tell)
    try:
        assert os.read(ready, 1)
        yield holder
    finally:
        for descriptor in (ready, wait, end):
            os.close(descriptor)


def is_locked(folder):
    with (folder / manifest.LOCK).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_second_job_is_told_the_holder_until_that_dies(tmp_path):
    engine = engine_for()
    with another_job(tmp_path) as holder:
        for folder in (tmp_path, tmp_path / "epoch3"):
            named = rf"process {holder} on {socket.gethostname()} since \d{{4}}-.*\(.*python.*another folder"
            with pytest.raises(auto.CheckpointError, match=named):
                engine.save(folder)
        assert [path.name for path in tmp_path.iterdir()] == [manifest.LOCK]
        engine.save(tmp_path / "mine")
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
        engine.save(tmp_path)
    assert not (tmp_path / manifest.LOCK).exists()


def test_the_lock_lasts_to_the_end_of_the_outermost_block(tmp_path):
    folder = tmp_path / "out"
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(KeyError), locked(alone(), folder):
        engine_for().save(tmp_path / "link")
        shutil.copytree(folder, tmp_path / "backup")  # which opens and closes the lock's file
        assert is_locked(folder) and not is_locked(tmp_path / "backup")
        raise KeyError
    assert not (folder / manifest.LOCK).exists()


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    engine = engine_for()
    monkeypatch.setattr(fcntl, "flock", unsupported)
    engine.save(tmp_path)
    assert rotation.find(tmp_path) == tmp_path


def test_a_save_does_not_undo_what_another_thread_draws(tmp_path, monkeypatch):
    write, drawn = shards.write, []
    monkeypatch.setattr(shards, "write", lambda *args: drawn.append(np.random.rand()) or write(*args))
    engine = engine_for(strategy={"sharding": {"enable": True, "stage": 3}})
    np.random.seed(0)
    for _ in range(2):
        engine.save(tmp_path)
        train(engine, DATA.batches(4))
    assert [*drawn, np.random.rand()] == list(np.random.RandomState(0).rand(3))


def fit(folder, epochs, **options):
    engine = engine_for()
    engine.fit(DATA, batch_size=4, epochs=epochs, save_dir=folder, verbose=0, **options)
    return engine


def after(updates):
    return plain_weights(MLP_TASK, adamw, updates * DATA.batches(4))


def names(folder):
    return [path.name for _, path in rotation.saved(folder)]


@pytest.fixture(scope="module")
def three_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    fit(folder, 3)
    shutil.rmtree(folder / "final")
    return folder


@pytest.fixture
def saves(three_epochs, tmp_path):
    return shutil.copytree(three_epochs, tmp_path / "saves")


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_older_checkpoint_blocks_nothing_and_is_not_kept_for_a_sound_one(saves, tmp_path, kind):
    DAMAGE[kind][0](saves / "epoch1")
    weights_file.export(saves, tmp_path / "w.safetensors")
    assert_same_weights(dict(sorted(safetensors.numpy.load_file(tmp_path / "w.safetensors").items())), sort(after(3)))
    rotation.prune(saves, 2)
    assert names(saves) == ["epoch0", "epoch1", "epoch2"]
    engine = fit(saves, 4, keep=2)
    assert_same_weights(engine.state_dict(), after(4))
    assert sorted(path.name for path in saves.iterdir()) == ["epoch2", "epoch3", "final"]


def sort(weights):
    return dict(sorted(weights.items()))


@pytest.mark.parametrize("kind", ["cut", "missing"])
def test_a_damaged_newest_checkpoint_is_an_error_whatever_its_name(saves, kind):
    fit(saves, 1, resume=False)
    shutil.rmtree(saves / "final")
    DAMAGE[kind][0](saves / "epoch0")
    with pytest.raises(auto.CheckpointError, match=r"epoch0.*damaged"):
        fit(saves, 4)
    rotation.prune(saves, 1)
    assert names(saves) == ["epoch2", "epoch0"]


@pytest.mark.parametrize(
    ("name", "written", "newest"), [("epoch1", 0, "epoch2"), ("epoch1", 2**32, "epoch1"), ("epoch2", 0, "epoch2")]
)
def test_without_a_recorded_age_the_name_and_the_time_must_both_say_older(saves, name, written, newest):
    for kind in ("cut", "zeroed"):
        DAMAGE[kind][0](saves / name)
    os.utime(*manifest.shard_files(saves / name), (written, written))
    rotation.prune(saves, 1)
    assert rotation.find(saves).name == newest and name in names(saves)


def test_a_save_does_not_read_the_earlier_ones(saves, monkeypatch):
    read, folders = manifest.read, []
    monkeypatch.setattr(manifest, "read", lambda folder: folders.append(folder.name) or read(folder))
    fit(saves, 9)
    assert folders.count("epoch0") <= 2 and "epoch3" not in folders
    assert [serial for serial, _ in rotation.saved(saves)] == [1, 2, 3, *range(4, 11)]
