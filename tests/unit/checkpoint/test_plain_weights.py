"""Loading and exporting the weights files of other tools."""

import json
import os
import pickle
import resource
import tracemalloc

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
from paddle import nn
from parity import MLP_TASK, adamw, assert_same_weights, sharded, weights_of
from saved import assert_identical, edit, engine_for, plain_weights, train
from weight_files import FOREIGN, foreign, lazy_engine, read_shards

from autostrategy import auto
from autostrategy.checkpoint.plain import reading, stored
from autostrategy.runtime.state import training_state

BATCHES = MLP_TASK.batches([6] * 3)
WEIGHTS = weights_of(MLP_TASK.build())
INDEX = "model.safetensors.index.json"


def one_file(folder, weights=WEIGHTS):
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder / "model.safetensors"


def shards(folder, weights=WEIGHTS):
    places = {key: f"model-0000{1 + key.endswith('bias')}-of-00002.safetensors" for key in weights}
    for name in set(places.values()):
        safetensors.numpy.save_file({key: weights[key] for key in weights if places[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder / INDEX


def pickled(folder, content=WEIGHTS, protocol=4):
    (folder / "model.pdparams").write_bytes(pickle.dumps(content, protocol))
    return folder / "model.pdparams"


def by_paddle(folder, protocol=4, **more):
    paddle.save(MLP_TASK.build().state_dict() | more, str(folder / "model.pdparams"), protocol)
    return folder / "model.pdparams"


WRITERS = {
    "file": one_file,
    "its folder": lambda folder: one_file(folder).parent,
    "index": shards,
    "the index's folder": lambda folder: shards(folder).parent,
    "paddle.save": by_paddle,
    "an old protocol": lambda folder: by_paddle(folder, 2),
    "with other values": lambda folder: by_paddle(folder, epoch=3, best=np.float32(0.5)),
    "column-major": lambda folder: pickled(folder, {key: np.asfortranarray(a) for key, a in WEIGHTS.items()}),
    "protocol 5": lambda folder: pickled(folder, protocol=5),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_of_file_loads(tmp_path, kind):
    paddle.seed(1)
    model = MLP_TASK.make()
    auto.Engine(model).load(WRITERS[kind](tmp_path))
    assert_identical(weights_of(model), WEIGHTS)


def test_a_lazy_model_trains_from_a_foreign_file_in_small_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(training_state, "_LEAST_READ", 30)
    monkeypatch.setattr(stored, "_BLOCK", 100)
    engine = lazy_engine(MLP_TASK, sharded(3))
    for _ in range(2):  # the second time, the optimizer starts afresh
        engine.load(shards(tmp_path, foreign(WEIGHTS)), **FOREIGN)
        train(engine, BATCHES)
        assert engine.updates == 3
        assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, BATCHES))


@pytest.mark.parametrize("write", [one_file, pickled])
def test_a_part_is_read_without_the_rest(tmp_path, write):
    whole = np.arange(1 << 21, dtype="float32").reshape(1024, -1)
    path, rows, columns = write(tmp_path, {"w": whole}), np.r_[3:9, 500:700], np.r_[0:4, 90:99]
    tracemalloc.start()
    try:
        tensor = reading.tensors_at(path)["w"]
        found = tensor.read({0: rows, 1: columns}), tensor.transposed().read({0: columns})
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 3
    finally:
        tracemalloc.stop()
    np.testing.assert_equal(found, (whole[rows][:, columns], whole.T[columns]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_files_load(tmp_path, dtype):
    rounded = {key: array.astype(ml_dtypes.bfloat16) for key, array in WEIGHTS.items()}
    bits = {key: array.view("uint16") for key, array in rounded.items()}
    for write, content in ((one_file, rounded), (one_file, bits), (pickled, bits)):
        model = MLP_TASK.make()
        model.to(dtype=dtype)
        engine = auto.Engine(model)
        engine.load(write(tmp_path, content))
        assert_identical(engine.state_dict(), {key: array.astype("float32") for key, array in rounded.items()})


def test_one_key_of_a_tie_is_enough_and_two_must_agree(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias_attr=False), nn.Linear(2, 2, bias_attr=False))
    model[1].weight, eye = model[0].weight, np.eye(2, dtype="float32")
    engine = auto.Engine(model)
    engine.load(one_file(tmp_path, {"1.weight": eye}))
    with pytest.raises(auto.CheckpointError, match=r"1\.weight and 0\.weight differ in the file"):
        engine.load(one_file(tmp_path, {"0.weight": 2 * eye, "1.weight": 3 * eye}))
    np.testing.assert_array_equal(model[0].weight.numpy(), eye)


class RunsCode:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder / "ran"),)


def edited(write, change):
    return lambda folder: edit(path := write(folder), change) or path


def with_keys(**changes):
    return lambda folder: one_file(folder, {key: a for key, a in (WEIGHTS | changes).items() if a is not None})


BAD = {
    "keys": (with_keys(**{"0.bias": None, "x": np.ones(1)}), r"file lacks 0\.bias; the model has no x.*strict=False"),
    "shape": (with_keys(**{"0.weight": np.ones((12, 7))}), r"0\.weight has the shape \[12, 7\].*add it to transpose"),
    "integers": (with_keys(**{"0.bias": np.ones(12, "int8")}), r"0\.bias is int8 in the file"),
    "cut": (edited(one_file, lambda data: data[:-1]), "cut short"),
    "empty": (edited(one_file, lambda data: b""), "cut short"),
    "pointer": (edited(one_file, lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "cut pickle": (edited(by_paddle, lambda data: data[:900]), r"model\.pdparams cannot be read"),
    "no pickle": (edited(by_paddle, lambda data: b"<html>"), "not a file of paddle.save"),
    "code": (lambda folder: pickled(folder, {"w": RunsCode(folder)}), r"mkdir.*would run its code"),
    "nested": (lambda folder: pickled(folder, {"model": WEIGHTS}), "not a dict of arrays"),
    "index": (edited(shards, lambda data: data[:-2]), "not JSON"),
    "no map": (edited(shards, lambda data: b"[]"), "weight_map"),
    "no shard": (edited(shards, lambda data: data.replace(b"01-of", b"03-of")), "00003-of.*not in its folder"),
    "wrong shard": (edited(shards, lambda data: data.replace(b"01-of", b"02-of")), r"0\.weight.*which lacks it"),
    "outside": (edited(shards, lambda data: data.replace(b'"model-', b'"../model-')), "only .* beside it"),
    "two sets": (lambda folder: (one_file(folder), by_paddle(folder))[0].parent, "several sets"),
    "other kind": (lambda folder: one_file(folder).rename(folder / "model.bin"), r"no kind.*\.safetensors"),
    "absent": (lambda folder: folder / "model.safetensors", "does not exist"),
}


@pytest.fixture(scope="module")
def trained():
    engine = engine_for(strategy=sharded(3))
    train(engine, BATCHES)
    return engine, plain_weights(MLP_TASK, adamw, BATCHES)


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, trained, kind):
    (engine, expected), (write, message) = trained, BAD[kind]
    with pytest.raises(auto.CheckpointError, match=message):
        engine.load(write(tmp_path))
    assert engine.updates == 3 and not (tmp_path / "ran").exists()
    assert_same_weights(engine.state_dict(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {r"^\d": "0"}}, r"both 0\.weight and 2\.weight"),
        ({"rename": {"(": ""}}, "not a regular expression"),
        ({"rename": {"0": r"\1"}}, "cannot replace"),
        ({"rename": "model."}, "pass a dict"),
        ({"rename": lambda key: 3}, "into 3"),
        ({"rename": {"": None}}, "rename"),
        ({"transpose": ["weight", "proj"]}, "'proj' matches no matrix"),
        ({"transpose": True}, "pass regular expressions"),
    ],
)
def test_a_bad_mapping_is_refused_both_ways(tmp_path, trained, options, message):
    with pytest.raises(auto.CheckpointError, match=message):
        trained[0].load(one_file(tmp_path), strict=False, **options)
    with pytest.raises(auto.CheckpointError, match=message):
        trained[0].export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_file_that_changes_before_it_is_read_is_named(tmp_path):
    engine = lazy_engine(MLP_TASK)
    engine.load(path := one_file(tmp_path))
    os.truncate(path, 1000)
    with pytest.raises(auto.CheckpointError, match="changed after it was opened"):
        engine.state_dict()


def test_an_export_has_shards_of_the_size_asked_for_and_replaces_the_last(tmp_path, trained):
    engine, weights = trained[0], trained[0].state_dict()
    (tmp_path / "config.json").write_text("{}")
    engine.export(tmp_path, max_shard_size="700B", **FOREIGN)
    assert_identical(read_shards(tmp_path), foreign(weights))
    sizes = [sum(a.nbytes for a in safetensors.numpy.load_file(p).values()) for p in sorted(tmp_path.glob("model-*"))]
    assert sizes == [384, 624, 624, 260]
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == sum(sizes)
    engine.export(tmp_path, dtype="bfloat16", metadata={"format": "pt"})
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model-00001-of-00001.safetensors", INDEX]
    assert_identical(read_shards(tmp_path), {key: array.astype(ml_dtypes.bfloat16) for key, array in weights.items()})
    with safetensors.safe_open(tmp_path / "model-00001-of-00001.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
    engine.export(tmp_path / "w.pdparams")
    assert_identical(paddle.load(str(tmp_path / "w.pdparams"), return_numpy=True), weights)


def test_a_failed_export_leaves_the_last(tmp_path, trained):
    engine_for().export(tmp_path)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(auto.CheckpointError, match="free space"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
            trained[0].export(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == before
    assert_identical(read_shards(tmp_path), WEIGHTS)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out", {"dtype": "int8"}, "choose one of"),
        ("out", {"max_shard_size": 0}, "max_shard_size"),
        ("out", {"metadata": {"step": 3}}, "strings"),
        ("out.npz", {}, "must end in"),
        (".", {}, "in place of the shards"),
        ("model.safetensors/out", {}, "check the path"),
    ],
)
def test_a_bad_export_is_refused(tmp_path, trained, out, options, message):
    one_file(tmp_path)
    with pytest.raises(auto.CheckpointError, match=message):
        trained[0].export(tmp_path / out, **options)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_lazy_weights_are_exported_as_the_seed_draws_them(tmp_path):
    engine = lazy_engine(MLP_TASK)
    paddle.seed(0)
    engine.export(tmp_path, rename={"^[02]": None})
    assert_identical(read_shards(tmp_path), {key: array for key, array in WEIGHTS.items() if key[0] in "46"})


def test_the_command_takes_the_same_options(tmp_path, trained, command):
    trained[0].save(tmp_path / "run")
    options = ["--rename", "^=model.", "--transpose", "weight$", "--dtype", "float16", "--max-shard-size", "1kB"]
    assert "8 tensors" in command("export", tmp_path / "run", tmp_path / "out", *options)
    expected = {key: array.astype("float16") for key, array in foreign(trained[0].state_dict()).items()}
    assert_identical(read_shards(tmp_path / "out"), expected)
    assert "has no =" in command("export", tmp_path / "run", tmp_path / "out", "--rename", "x", status=2)
    with pytest.raises(auto.CheckpointError, match="leave out rename"):
        trained[0].load(tmp_path / "run", **FOREIGN)
