import gc
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from parity import MLP_TASK, Task, adamw, assert_matches, assert_same_weights, features, merged, sharded, weights_of
from static_scripts import assert_static_matches
from swapping import compiled, engine_for, full_disk, swapped

from autostrategy import auto
from autostrategy.backend import host, tensors
from autostrategy.engine import dry_run_text
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph.storage import Offload
from autostrategy.runtime.offload.store import OffloadStore
from autostrategy.runtime.offload.swap_file import SwapFile
from autostrategy.runtime.profiler.events import Profiler

WIDE_TASK = Task(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))), features(256))
WIDE_BYTES = 4 * 16 * 257 * 256
ONE_LAYER = {"grad_bucket_size_numel": 257 * 256}
BATCH, WIDE_BATCH = MLP_TASK.batches([4])[0], WIDE_TASK.batches([2])[0]
PIPELINED = {"pipeline_read": True, "pipeline_write": True}


def lamb(model):
    return paddle.optimizer.Lamb(0.01, epsilon=1e-3, parameters=model.parameters(), grad_clip=nn.ClipGradByNorm(0.1))


def dry_run(strategy, device="cpu"):
    return DryRun(engine_for(strategy)._session, Batch.of(*BATCH), 2, 0, device)


def allocated():
    gc.collect()
    tensors.peak_bytes(reset=True)
    return tensors.peak_bytes()


def swap_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.swap"))


@pytest.mark.parametrize(
    ("optimizer", "fields"),
    [
        (adamw, {"stage": 1, "optimizer": {"fast_init": True, "buffer_count": 0}}),
        (adamw, {"param": {"buffer_size": 23}, "optimizer": {"pipeline_read": True, "ratio": 0.6}}),
        (adamw, {"param": {"buffer_size": 23, "max_in_cpu": 0}, "optimizer": {"pipeline_write": True}}),
        (lamb, {"param": {"buffer_size": 23}, "optimizer": PIPELINED}),
        (lamb, {"param": {"buffer_count": 0, "buffer_size": 0}, "optimizer": False}),
    ],
)
def test_updates_through_files_match_plain_paddle(tmp_path, optimizer, fields):
    assert_matches(MLP_TASK, merged(2, **swapped(tmp_path / "new" / "folder", **fields)), optimizer, sizes=(8, 8, 8))


def test_a_static_script_swaps_too(tmp_path):
    assert_static_matches(swapped(tmp_path), declared=-1, sizes=(8, 8))


def test_low_precision_weights_and_their_masters_swap_without_changing_a_bit(tmp_path):
    amp = {"amp": {"enable": True, "level": "o2", "dtype": "bfloat16"}}
    engines = [engine_for(amp | strategy) for strategy in (sharded(3), swapped(tmp_path))]
    for engine in 2 * engines:
        engine.step(*BATCH)
    np.testing.assert_equal(*(engine.state_dict() for engine in engines))


@pytest.mark.parametrize(
    ("fields", "copies_in_files"),
    [
        ({"stage": 1}, 2),
        ({"stage": 2, "optimizer": {"ratio": 0.5}}, 1.5),
        ({"param": {"max_in_cpu": 0}, "optimizer": PIPELINED}, 4),
        ({}, 4 - 1 / 16),
    ],
)
def test_what_is_in_the_files_is_not_in_memory_as_the_dry_run_says(tmp_path, fields, copies_in_files):
    before = allocated()
    engine = engine_for(swapped(tmp_path, **fields, **ONE_LAYER), WIDE_TASK)
    engine.step(*WIDE_BATCH)
    assert swap_bytes(tmp_path) == copies_in_files * WIDE_BYTES
    assert allocated() - before == pytest.approx((4 - copies_in_files) * WIDE_BYTES, abs=0.01 * WIDE_BYTES)
    engine.step(*WIDE_BATCH)
    predicted = DryRun(engine._session, Batch.of(*WIDE_BATCH), 1, 0, None).estimator(0)
    assert predicted.offloaded_bytes(0) == swap_bytes(tmp_path)
    assert predicted.figures(0).peak_bytes == pytest.approx(tensors.peak_bytes() - before, rel=0.1)


def test_the_dry_run_shows_swaps_and_makes_no_file(tmp_path):
    text = dry_run_text.text(dry_run(swapped(tmp_path / "swap")))
    assert re.search(r"(v\d+) = swap_in\(bucket=bucket0\).*\n.* = all_gather\(\1,", text)
    assert "swap_in=[param, grad, moment1, moment2], swap_out=[param, moment1, moment2]" in text
    assert not (tmp_path / "swap").exists()


@pytest.mark.parametrize(("fields", "ahead"), [({}, True), ({"buffer_count": 1}, False), ({"buffer_size": 50}, False)])
def test_a_bucket_is_read_ahead_if_a_buffer_can_take_it(tmp_path, fields, ahead):
    text = dry_run_text.text(dry_run(swapped(tmp_path, param=fields)))
    assert (text.index("swap_in(bucket=bucket1)") < text.index("matmul(")) == ahead


def test_cpu_offload_copies_on_a_gpu_and_says_that_it_has_no_effect_on_a_cpu():
    strategy = sharded(3) | {"offload": {"param": {"device": "cpu"}, "optimizer": {"device": "cpu"}}}
    gpu, cpu = dry_run(strategy, "gpu"), dry_run(strategy)
    text = dry_run_text.text(gpu)
    assert "= copy_to_device(bucket=bucket0)" in text and "copy_to_host=[param, moment1, moment2]" in text
    assert (gpu.figures()[0].param_bytes, gpu.figures()[0].optimizer_bytes, gpu.notes) == (0, 0, [])
    assert "copy_to" not in dry_run_text.text(cpu) and cpu.figures() == dry_run(sharded(3)).figures()
    assert [note.split(" has no effect")[0] for note in cpu.notes] == [
        "offload.param.device",
        "offload.optimizer.device",
    ]


@pytest.mark.parametrize(
    ("fields", "idle"),
    [
        ({"pin_memory": True}, "pin_memory"),
        ({"ratio": 0}, "device"),
        ({"buffer_count": 9}, "buffer_count"),
        ({"buffer_count": 2, **PIPELINED}, "pipeline_write"),
    ],
)
def test_a_field_without_effect_is_reported(tmp_path, fields, idle):
    (note,) = dry_run(swapped(tmp_path, optimizer=fields)).notes
    assert note.startswith(f"offload.optimizer.{idle} has no effect")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slot_in_host_memory_gives_back_what_it_was_given(dtype):
    slot = OffloadStore(0, Profiler()).slot(10, 20, dtype, Offload(share=0.5))
    slot.write(12, tensors.from_numpy(np.arange(1, 7, dtype="float32")))
    assert tensors.to_numpy(slot.read(11, 19)).tolist() == [0, 1, 2, 3, 4, 5, 6, 0]


def test_the_bytes_of_a_window_are_those_of_its_range():
    flat = tensors.from_numpy(np.arange(8, dtype="int32"))
    assert np.frombuffer(host.memory(tensors.window(flat, 2, 5)), "int32").tolist() == [2, 3, 4]


def test_fast_init_leaves_zeros_off_the_disk(tmp_path):
    taken = {}
    for fast in (False, True):
        engine = engine_for(swapped(tmp_path / str(fast), 2, optimizer={"fast_init": fast}), WIDE_TASK)
        compiled(engine, WIDE_BATCH)._session.state()
        taken[fast] = sum(512 * path.stat().st_blocks for path in (tmp_path / str(fast)).iterdir())
    assert taken[True] < 0.01 * WIDE_BYTES and taken[False] >= 3 * WIDE_BYTES


def test_two_engines_share_a_folder_and_take_their_files_with_them(tmp_path):
    first = assert_matches(MLP_TASK, swapped(tmp_path), adamw, sizes=(4,))
    weights, one = first.state_dict(), swap_bytes(tmp_path)
    second = assert_matches(MLP_TASK, swapped(tmp_path), adamw, sizes=(4, 4))
    assert swap_bytes(tmp_path) == 2 * one
    np.testing.assert_equal(first.state_dict(), weights)
    del first, second
    gc.collect()
    assert not list(tmp_path.iterdir())


OWNER = """
import os, runpy, sys
file = runpy.run_path(sys.argv[1])["SwapFile"](sys.argv[2], 0)
if os.fork() == 0:
    sys.exit()
os.wait()
print(os.path.exists(file.path), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_file_outlives_a_fork_but_not_its_process(tmp_path, ending):
    command = [sys.executable, "-c", OWNER, sys.modules[SwapFile.__module__].__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as owner:
        assert owner.stdout.readline() == b"True\n"
        if ending:
            os.killpg(owner.pid, ending)  # as the launcher does
    deadline = time.monotonic() + 20
    while ending and list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list(tmp_path.iterdir())


def test_the_next_job_removes_leftovers_and_nothing_else(tmp_path):
    running = SwapFile(tmp_path, 0)
    (tmp_path / "autostrategy-rank3-left.swap").write_text("from a machine that lost power")
    (tmp_path / "notes.swap").write_text("the user's")
    following = SwapFile(tmp_path, 0)
    assert set(tmp_path.iterdir()) == {Path(running.path), Path(following.path), tmp_path / "notes.swap"}


def test_an_unusable_folder_is_refused_and_leaves_the_model_whole(tmp_path):
    (tmp_path / "file").touch()
    model = MLP_TASK.build()
    for folder in (tmp_path / "file" / "swap", tmp_path):
        engine = compiled(auto.Engine(model, MLP_TASK.loss, adamw(model), strategy=swapped(folder)), BATCH)
        with full_disk(), pytest.raises(auto.StrategyError, match=rf"offload.param.nvme_path: .* {folder} .*free"):
            engine.step(*BATCH)
    assert os.listdir(tmp_path) == ["file"]
    np.testing.assert_equal(weights_of(model), weights_of(MLP_TASK.build()))


def test_a_failed_write_of_gradients_drops_the_update_and_training_can_go_on(tmp_path):
    engine, twin = engine_for(swapped(tmp_path)), engine_for(swapped(tmp_path))
    engine.step(*BATCH)
    with full_disk(), pytest.raises(OSError, match=r"cannot write its swap file .* no weight was changed"):
        engine.step(*MLP_TASK.batches([4, 4])[1])
    for each in (engine, twin, twin):
        each.step(*BATCH)
    np.testing.assert_equal(engine.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("include", "copies"),
    [
        (None, 4),
        (["optim_states"], 2),
        ("hp_params", 1),
        (["lp_params", "lp_grads"], 2),
        (["contiguous_grad_buffer"], 1),
    ],
)
def test_parked_state_leaves_memory_and_comes_back_unchanged(tmp_path, include, copies):
    engine, twin = engine_for({}, WIDE_TASK), engine_for({}, WIDE_TASK)
    for each in (engine, twin):
        each.step(*WIDE_BATCH)
    before = allocated()
    engine.offload_states(include, nvme_path=tmp_path)
    assert before - allocated() == pytest.approx(copies * WIDE_BYTES, rel=0.01)
    np.testing.assert_equal(engine.state_dict(), twin.state_dict())
    engine.reload_states()
    assert not list(tmp_path.iterdir())
    assert engine.step(*WIDE_BATCH) == twin.step(*WIDE_BATCH)
    np.testing.assert_equal(engine.state_dict(), twin.state_dict())


def test_predicting_reloads_the_weights_alone_and_the_model_follows_again(tmp_path):
    model = WIDE_TASK.build()
    engine = auto.Engine(model, WIDE_TASK.loss, adamw(model))
    engine.step(*WIDE_BATCH)
    engine.offload_states(nvme_path=tmp_path)
    with pytest.raises(auto.ModelError, match="released"):
        model(paddle.to_tensor(WIDE_BATCH[0]))
    before = allocated()
    ((outputs,),) = engine.predict(list(zip(*WIDE_BATCH)), batch_size=2, verbose=0)
    assert allocated() - before == pytest.approx(WIDE_BYTES, rel=0.01)
    np.testing.assert_allclose(outputs, model(paddle.to_tensor(WIDE_BATCH[0])).numpy(), atol=1e-5)


def test_parking_on_a_full_disk_loses_nothing(tmp_path):
    engine, twin = engine_for({}), engine_for({})
    engine.step(*BATCH)
    with full_disk(), pytest.raises(OSError, match=r"offload_states\(nvme_path"):
        engine.offload_states(nvme_path=tmp_path)
    for each in (engine, twin, twin):
        each.step(*BATCH)
    np.testing.assert_equal(engine.state_dict(), twin.state_dict())


def test_evaluating_a_checkpoint_leaves_its_moments_on_disk_for_the_next_update(tmp_path):
    saved = engine_for({}, WIDE_TASK)
    saved.step(*WIDE_BATCH)
    saved.save(tmp_path / "checkpoint")
    before = allocated()
    engine = engine_for(swapped(tmp_path), WIDE_TASK)
    engine.load(tmp_path / "checkpoint")
    engine.evaluate(list(zip(*WIDE_BATCH)), batch_size=2, verbose=0)
    assert allocated() - before < 0.1 * WIDE_BYTES
    for each in (engine, saved):
        each.step(*WIDE_BATCH)
    assert_same_weights(engine.state_dict(), saved.state_dict())


def test_a_misspelt_kind_of_state_is_refused():
    with pytest.raises(auto.StrategyError, match='did you mean "optim_states"'):
        engine_for({}).offload_states(["optim_state"])
