"""Checkpoints that leave frozen weights to an earlier checkpoint or to the file that was loaded."""

import hashlib
import json
import os
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
from parity import MLP_TASK, adamw, assert_same_weights, sharded, weights_of
from paths import FIXTURES
from saved import Samples, assert_identical, edit, engine_for, plain_weights, train
from weight_files import FOREIGN, foreign, lazy_engine, stored_weights, trainable, with_frozen

from autostrategy import auto
from autostrategy.checkpoint.reader import Checkpoint

TASK = replace(MLP_TASK, make=lambda: with_frozen(MLP_TASK.make()))
BATCHES = TASK.batches([6] * 4)
WEIGHTS, TRAINED = weights_of(TASK.build()), trainable(TASK.build())


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def weights_in(folder):
    checkpoint = Checkpoint(folder)
    return {key: checkpoint.read(key) for key in WEIGHTS}


@pytest.fixture
def tuned(tmp_path):
    """An engine that began from tmp_path/hub/base.safetensors, and was saved in tmp_path/run after two updates."""
    (tmp_path / "hub").mkdir()
    safetensors.numpy.save_file(foreign(WEIGHTS), tmp_path / "hub/base.safetensors")
    engine = lazy_engine(TASK)
    engine.load(tmp_path / "hub", **FOREIGN)
    train(engine, BATCHES[:2])
    engine.save(tmp_path / "run")
    if fixture := os.environ.get("WRITE_FIXTURE"):
        shutil.copytree(tmp_path, fixture, dirs_exist_ok=True)
    return engine


def test_the_loaded_file_is_the_base_and_a_resume_keeps_it(tmp_path, tuned):
    (line,) = manifest_of(tmp_path / "run")["base"]["files"]
    assert line["sha256"] == hashlib.sha256((tmp_path / "hub/base.safetensors").read_bytes()).hexdigest()
    engine = lazy_engine(TASK, sharded(3))
    engine.load(tmp_path / "run")
    train(engine, BATCHES[2:])
    engine.save(tmp_path / "later")
    assert stored_weights(tmp_path / "run") == stored_weights(tmp_path / "later") == TRAINED
    shutil.rmtree(tmp_path / "run")
    assert_same_weights(weights_in(tmp_path / "later"), plain_weights(TASK, adamw, BATCHES))


def test_version_2_loads():
    engine = lazy_engine(TASK)
    engine.load(FIXTURES / "checkpoint-v2/run")
    train(engine, BATCHES[2:])
    assert_same_weights(engine.state_dict(), plain_weights(TASK, adamw, BATCHES))


def test_a_base_that_has_moved_or_changed_is_named_and_can_be_given(tmp_path, tuned, command):
    weights, moved = tuned.state_dict(), (tmp_path / "hub").rename(tmp_path / "moved")
    engine = engine_for(TASK, seed=1)
    before = engine.state_dict()
    with pytest.raises(auto.CheckpointError, match=r"hub/base\.safetensors.*sha256.*is missing.*as base"):
        engine.load(tmp_path / "run")
    edit(shutil.copytree(moved, tmp_path / "other") / "base.safetensors", lambda data: data[:-1] + b"x")
    with pytest.raises(auto.CheckpointError, match=r"other/base\.safetensors has another"):
        engine.load(tmp_path / "run", base=tmp_path / "other")
    assert_identical(engine.state_dict(), before)
    engine.load(tmp_path / "run", base=moved / "base.safetensors")
    assert_identical(engine.state_dict(), weights)
    script = lazy_engine(TASK)  # which loads its base from the new place, and then resumes
    script.load(moved, **FOREIGN)
    script.load(tmp_path / "run")
    assert_identical(script.state_dict(), weights)
    command("export", tmp_path / "run", tmp_path / "w.pdparams", "--base", moved)
    assert_identical(paddle.load(str(tmp_path / "w.pdparams"), return_numpy=True), weights)


@pytest.mark.parametrize("change", [os.remove, lambda path: edit(path, lambda data: data[:-1] + b"x")])
def test_a_base_that_is_lost_in_training_is_stored_after_all(tmp_path, tuned, change):
    change(tmp_path / "hub/base.safetensors")
    tuned.save(tmp_path / "run")
    assert manifest_of(tmp_path / "run")["version"] == 1
    assert_identical(weights_in(tmp_path / "run"), tuned.state_dict())


def test_a_standalone_checkpoint_needs_no_base_and_an_export_spares_one(tmp_path, tuned, command):
    base = tmp_path / "hub/base.safetensors"
    with pytest.raises(auto.CheckpointError, match="checkpoints that need it"):
        tuned.export(base)
    assert "checkpoints that need it" in command("export", tmp_path / "run", base, status=2)
    tuned.save(tmp_path / "whole", standalone=True)
    assert manifest_of(tmp_path / "whole")["version"] == 1 and stored_weights(tmp_path / "whole") == WEIGHTS.keys()


def test_an_adapter_is_exported_alone_and_loads_over_its_base(tmp_path, tuned, command):
    tuned.export(tmp_path / "a.safetensors", trainable_only=True)
    command("export", tmp_path / "run", tmp_path / "b.safetensors", "--trainable-only")
    assert safetensors.numpy.load_file(tmp_path / "a.safetensors").keys() == TRAINED
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    engine = lazy_engine(TASK)
    engine.load(tmp_path / "hub", **FOREIGN)
    engine.load(tmp_path / "a.safetensors", strict=False)
    engine.evaluate(BATCHES[:1], batch_size=None, verbose=0)
    assert_identical(engine.state_dict(), tuned.state_dict())
    old = command("export", FIXTURES / "checkpoint-v1", tmp_path / "c", "--trainable-only", status=2)
    assert "does not record" in old


def test_a_frozen_weight_that_was_written_to_is_stored(tmp_path):
    model = TASK.build()
    engine = auto.Engine(model, TASK.loss, adamw(model))
    train(engine, BATCHES[:1])
    engine.save(tmp_path / "first")
    model[0].weight[3, 4] = 7
    engine.save(tmp_path / "second")
    assert [manifest_of(tmp_path / name)["version"] for name in ("first", "second")] == [1, 2]
    assert stored_weights(tmp_path / "second") == TRAINED | {"0.weight"}
    assert_identical(weights_in(tmp_path / "second"), weights_of(model))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_weights_that_amp_keeps_rounded_have_their_base_too(tmp_path, dtype):
    safetensors.numpy.save_file({key: a.astype(dtype) for key, a in WEIGHTS.items()}, tmp_path / "base.safetensors")
    first, second = (lazy_engine(TASK, {"amp": {"enable": True, "level": "o2", "dtype": "bfloat16"}}) for _ in "12")
    first.load(tmp_path)
    train(first, BATCHES[:1])
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    assert stored_weights(tmp_path / "run") == TRAINED
    assert train(second, BATCHES[1:]) == train(first, BATCHES[1:])


def test_writing_over_a_base_leaves_what_others_need_and_no_longer(tmp_path):
    first, second = tmp_path / "first", tmp_path / "elsewhere/second"
    engine, other = engine_for(TASK), engine_for(TASK, seed=1)
    for folder in (first, first, second):
        train(engine, BATCHES[:1])
        engine.save(folder)
        assert_identical(weights_in(folder), engine.state_dict())
    assert stored_weights(first) == stored_weights(second) == TRAINED
    other.save(first, standalone=True)
    assert_identical(weights_in(second), engine.state_dict())
    shutil.rmtree(second)
    other.save(first, standalone=True)
    assert len(list(first.glob("shard-*"))) == 1


def test_keep_spares_a_base_for_as_long_as_it_is_one(tmp_path):
    def fit(seed, epochs, **options):
        engine = engine_for(TASK, seed=seed)
        engine.fit(data, batch_size=4, epochs=epochs, save_dir=tmp_path / "run", keep=1, verbose=0, **options)
        return sorted(os.listdir(tmp_path / "run"))

    data = Samples(4)
    assert fit(0, 3) == ["epoch0", "epoch2", "final"]
    assert fit(1, 5) == ["epoch0", "epoch4", "final"]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_same_weights(weights_in(moved / "final"), plain_weights(TASK, adamw, 5 * data.batches(4)))
    moved.rename(tmp_path / "run")
    assert fit(1, 2, resume=False, save_freq=2) == ["epoch1", "final"]
    assert fit(1, 4, save_freq=2) == ["epoch1", "epoch3", "final"]
    shutil.rmtree(tmp_path / "run/epoch1")
    with pytest.raises(auto.CheckpointError, match=r"epoch1/shard-.*is missing"):
        fit(1, 5)


def test_few_frozen_weights_are_not_worth_a_base(tmp_path):
    model = MLP_TASK.build()
    model[0].weight.stop_gradient = True
    engine = auto.Engine(model, TASK.loss, adamw(model))
    for name in "ab":
        engine.save(tmp_path / name)
    assert manifest_of(tmp_path / "b")["version"] == 1
    np.testing.assert_equal(weights_in(tmp_path / "b"), WEIGHTS)
