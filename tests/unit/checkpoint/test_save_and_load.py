"""Saving and loading in one process."""

import json
import resource
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import paddle
import pytest
import safetensors.numpy
from kills import killed_at
from paddle import nn
from parity import GPT_TASK, MLP_TASK, adamw, assert_same_weights, eager_step, sgd, sharded, weights_of
from saved import (
    DAMAGE,
    FIXTURE,
    FIXTURE_SIZES,
    assert_identical,
    engine_for,
    noisy,
    plain_weights,
    rmsprop,
    shard_of,
    train,
    warm_adamw,
)
from static_scripts import feeds, momentum, network, plain_run, static_mode

from autostrategy import auto
from autostrategy.backend import tensors
from autostrategy.backend.state.weights import EagerWeight
from autostrategy.checkpoint import entries, manifest, rotation, shards
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.cli import main

BATCHES = MLP_TASK.batches([6] * 5)
NOISY_TASK = replace(MLP_TASK, make=noisy)


@pytest.fixture
def trained(tmp_path):
    """An engine that was saved in tmp_path after two updates, and has had a third since."""
    engine = engine_for()
    train(engine, BATCHES[:2])
    engine.save(tmp_path)
    train(engine, BATCHES[2:3])
    return engine


def nadam(model):
    return paddle.optimizer.NAdam(0.01, parameters=model.parameters())


@pytest.mark.parametrize("optimizer", [warm_adamw, rmsprop, nadam])
def test_a_resumed_run_is_bit_identical(tmp_path, optimizer):
    first = engine_for(NOISY_TASK, optimizer)
    train(first, BATCHES[:3])
    first.save(tmp_path / "a")
    losses, weights = train(first, BATCHES[3:]), first.state_dict()
    relay = engine_for(NOISY_TASK, optimizer, seed=1)
    relay.load(tmp_path / "a")
    relay.save(tmp_path / "a")  # before its first step, and over the files that it reads
    fresh = engine_for(NOISY_TASK, optimizer, seed=2)
    for engine in (first, fresh):
        engine.load(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    for engine in (relay, first, fresh):
        assert engine.updates == 3
        assert train(engine, BATCHES[3:]) == losses
        assert_identical(engine.state_dict(), weights)


def test_tensors_are_written_in_pieces(tmp_path, trained, monkeypatch):
    monkeypatch.setattr(entries, "_PIECE", 5)
    trained.save(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    assert_identical({key: checkpoint.read(key) for key in trained.state_dict()}, trained.state_dict())
    assert len(list(tmp_path.iterdir())) == 2, "the shard of the earlier save is gone"


def test_the_model_follows_a_load_and_can_then_be_changed(tmp_path, trained):
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, adamw(model))
    engine.load(tmp_path)
    assert_same_weights(weights_of(model), plain_weights(MLP_TASK, adamw, BATCHES[:2]))
    model[0].bias.set_value(np.full(12, 3, "float32"))
    assert (engine.state_dict()["0.bias"] == 3).all()


def test_lazy_weights_stay_lazy_through_save_and_load(tmp_path):
    def lazy(seed):
        paddle.seed(seed)
        with paddle.LazyGuard():
            model = MLP_TASK.make()
        return model, auto.Engine(model, MLP_TASK.loss, adamw(model))

    model, engine = lazy(0)
    engine.save(tmp_path)
    other_model, other = lazy(1)
    other.load(tmp_path)
    assert not any(param._is_initialized() for param in (*model.parameters(), *other_model.parameters()))
    for each in (engine, other):
        train(each, BATCHES[:2])
        assert_same_weights(each.state_dict(), plain_weights(MLP_TASK, adamw, BATCHES[:2]))


def test_a_rate_from_set_lr_is_restored_but_an_edited_one_is_kept(tmp_path):
    def faster(model):
        return paddle.optimizer.SGD(0.5, parameters=model.parameters())

    engine, rates = engine_for(optimizer=sgd), []
    for _ in range(2):
        engine.save(tmp_path)
        other = engine_for(optimizer=faster)
        other.load(tmp_path)
        rates.append(other.optimizer.get_lr())
        engine.optimizer.set_lr(0.003)
    assert rates == [0.5, 0.003]


@pytest.mark.parametrize("optimizer", [adamw, rmsprop])
def test_without_load_optimizer_it_starts_from_scratch(tmp_path, optimizer):
    engine, plain = engine_for(optimizer=optimizer), MLP_TASK.build()
    train(engine, BATCHES[:2])
    engine.save(tmp_path)
    plain.set_state_dict(engine.state_dict())
    engine.load(tmp_path, load_optimizer=False)
    train(engine, BATCHES[2:])
    assert_same_weights(
        engine.state_dict(), plain_weights(replace(MLP_TASK, make=lambda: plain), optimizer, BATCHES[2:])
    )


def test_another_optimizer_is_refused_and_none_is_fine(tmp_path, trained):
    with pytest.raises(auto.CheckpointError, match=r"AdamW.*SGD.*load_optimizer=False"):
        engine_for(optimizer=sgd).load(tmp_path)
    engine = engine_for(optimizer=None)
    engine.load(tmp_path)
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, adamw, BATCHES[:2]))


def test_another_model_is_refused_unless_not_strict(tmp_path, trained):
    task = replace(MLP_TASK, make=lambda: nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5)))
    engine = engine_for(task, strategy=sharded(3))
    train(engine, BATCHES[:1])
    before = engine.state_dict()
    with pytest.raises(auto.CheckpointError, match=r"the model has no 4\.weight.*strict=False"):
        engine.load(tmp_path)
    assert_identical(engine.state_dict(), before)
    engine.load(tmp_path, strict=False)
    saved = Checkpoint(tmp_path)
    assert_identical(engine.state_dict(), before | {key: saved.read(key) for key in ("0.weight", "0.bias")})


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float16", "float64", "complex64"])
def test_tensors_and_metadata_of_passes_may_come_and_go(tmp_path, trained, dtype):
    def with_mask(engine, value):
        engine._session.model.weights["mask"] = EagerWeight("mask", paddle.full([3, 2], value).astype(dtype))
        return engine

    masked = with_mask(engine_for(), 1)
    masked.load(tmp_path)  # which has no mask
    masked._session.source.counters.metadata["pruning"] = {"round": 2}
    train(masked, BATCHES[:1])
    masked.save(tmp_path)
    trained.load(tmp_path)
    assert_identical(trained.state_dict(), masked.state_dict())
    late = engine_for()
    late.load(tmp_path)
    late.save(tmp_path)
    train(with_mask(late, 0), BATCHES[:1])  # as a pass would add it, at the first compilation
    assert tensors.dtype_name(late._session.source.whole("mask").dtype) == dtype
    assert (late._session.whole("mask") == 1).all()
    assert late._session.source.counters.metadata["pruning"] == {"round": 2}
    assert safetensors.deserialize(shard_of(tmp_path).read_bytes())


def test_a_buffer_outside_state_dict_is_restored(tmp_path):
    models = [MLP_TASK.build(), MLP_TASK.build()]
    for value, model in enumerate(models):
        model.register_buffer("count", paddle.full([], value + 5), persistable=False)
    auto.Engine(models[0]).save(tmp_path)
    auto.Engine(models[1]).load(tmp_path)
    assert models[1].count.item() == 5


def test_a_static_script_resumes_before_its_startup_program_has_run(tmp_path):
    def adagrad():
        return paddle.optimizer.Adagrad(0.1, epsilon=1e-3)

    for optimizer in (momentum, adagrad):
        for seed, half in enumerate((slice(0, 2), slice(2, 4))):
            with static_mode():
                paddle.seed(seed)
                programs = paddle.static.Program(), paddle.static.Program()
                with paddle.static.program_guard(*programs):
                    _, loss = network(-1)
                trainer = auto.parallelize(loss, optimizer())
                if seed:
                    trainer.load(tmp_path)
                for feed in feeds([4] * 4)[half]:
                    trainer.run(feed)
                trainer.save(tmp_path)
                found = dict(sorted(trainer.state_dict().items()))
        assert_same_weights(found, plain_run([4] * 4, optimizer)[1])


def test_version_1_loads():
    engine, batches = engine_for(GPT_TASK, warm_adamw, seed=1), GPT_TASK.batches(FIXTURE_SIZES)
    engine.load(FIXTURE)
    train(engine, batches[2:])
    assert_same_weights(engine.state_dict(), plain_weights(GPT_TASK, warm_adamw, batches))


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_changes_nothing(tmp_path, trained, kind):
    damage, message = DAMAGE[kind]
    damage(tmp_path)
    with pytest.raises(auto.CheckpointError, match=message):
        trained.load(tmp_path)
    train(trained, BATCHES[3:])
    assert_same_weights(trained.state_dict(), plain_weights(MLP_TASK, adamw, BATCHES))


@pytest.mark.parametrize("path", ["", None, __file__])
def test_a_bad_path_is_refused(path):
    with pytest.raises(auto.CheckpointError, match="path"):
        engine_for().save(path)


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, trained):
    before, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(auto.CheckpointError, match="free space"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
            trained.save(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.iterdir()) == before
    trained.load(tmp_path)
    assert trained.updates == 2


@pytest.mark.slow
def test_a_kill_at_any_line_of_a_save_leaves_a_whole_checkpoint(tmp_path, trained):
    saved = Checkpoint(tmp_path)
    weights = {2: {key: saved.read(key) for key in trained.state_dict()}, 3: trained.state_dict()}
    files, found = {path: path.read_bytes() for path in tmp_path.iterdir()}, []
    while killed_at(len(found), lambda: trained.save(tmp_path), manifest, shards, rotation):
        checkpoint = Checkpoint(tmp_path)
        found.append(checkpoint.manifest["counters"]["updates"])
        assert_identical({key: checkpoint.read(key) for key in weights[2]}, weights[found[-1]])
        for path in tmp_path.iterdir():
            path.unlink()
        for path, data in files.items():
            path.write_bytes(data)
    assert len(found) >= 50 and found == sorted(found) and set(found) == {2, 3}


def test_the_next_save_clears_what_a_killed_one_left_and_nothing_else(tmp_path, trained):
    for name in ("shard-00ff-00003.safetensors", "mine.safetensors"):
        (tmp_path / name).write_text("x")
    trained.save(tmp_path)
    listed = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", "mine.safetensors", *listed}


def test_export_needs_no_paddle_and_the_model_loads_it(tmp_path):
    script = (
        "import sys; sys.modules['paddle'] = None; from autostrategy.cli import main\n"
        "for out in sys.argv[2:]:\n"
        "    try: main(['export', sys.argv[1], out])\n"
        "    except SystemExit as stop: assert not stop.code"
    )
    outs = tmp_path / "w.safetensors", tmp_path / "w.pdparams"
    subprocess.run([sys.executable, "-c", script, FIXTURE, *outs], check=True, timeout=60)
    expected = plain_weights(GPT_TASK, warm_adamw, GPT_TASK.batches(FIXTURE_SIZES)[:2])
    for weights in (safetensors.numpy.load_file(outs[0]), paddle.load(str(outs[1]))):
        model = GPT_TASK.build()
        assert model.set_state_dict(weights) == ([], [])
        assert_same_weights(weights_of(model), expected)


@pytest.mark.parametrize(
    ("source", "out", "message"), [(FIXTURE, "w.npz", "must end in"), ("no", "w.pdparams", "exist")]
)
def test_export_refuses_bad_input(tmp_path, capsys, source, out, message):
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path / source), str(tmp_path / out)])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("optimizer", [adamw, rmsprop])
def test_state_from_eager_training_is_saved_before_the_first_step(tmp_path, optimizer):
    with paddle.utils.unique_name.guard():
        model = MLP_TASK.build()
        eager = optimizer(model)
        eager_step(model, MLP_TASK.loss, eager, *BATCHES[0])
    own = optimizer(model)
    own.set_state_dict(eager.state_dict())
    auto.Engine(model, MLP_TASK.loss, own).save(tmp_path)
    engine = engine_for(optimizer=optimizer, seed=1)
    engine.load(tmp_path)
    train(engine, BATCHES[1:])
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, optimizer, BATCHES))


def test_moments_survive_a_save_between_a_load_and_the_first_update(tmp_path, trained):
    engine = engine_for(seed=1)
    engine.load(tmp_path)
    engine.evaluate(BATCHES[:1], batch_size=None, verbose=0)  # places the weights, but as frozen ones
    engine.save(tmp_path)
    engine.load(tmp_path)
    train(engine, BATCHES[2:3])
    assert_identical(engine.state_dict(), trained.state_dict())
