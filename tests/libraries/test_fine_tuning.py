"""A whole fine-tuning job, on a model and a dataset class that are not ours."""

import time
from contextlib import suppress

import numpy as np
import psutil
from launching import run_ranks
from parity import ATOL, assert_same_weights, weights_of
from PIL import Image
from workers.fine_tuning import prepared

from autostrategy import auto


def survivors(folder):
    found = []
    for pid, started in map(str.split, set((folder / "processes").read_text().splitlines())):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if process.create_time() == float(started) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_a_resnet_that_is_killed_and_resumed_ends_with_plain_paddles_weights(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(11):
        (folder := tmp_path / "images" / f"class{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (72, 72, 3), "uint8")).save(folder / f"{index}.png")

    assert run_ranks("fine_tuning.py", 2, tmp_path, 5, timeout=400, check=False).returncode
    resumed = run_ranks("fine_tuning.py", 2, tmp_path, timeout=400)
    assert "after 1 epochs and 1 steps" in resumed.logs[0]
    deadline = time.monotonic() + 10
    while survivors(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not survivors(tmp_path)

    # In a process of its own: other tests change how this one rounds, and so on which side of a ReLU's kink it lands.
    run_ranks("fine_tuning.py", 1, tmp_path, "eager", timeout=400)
    before, expected = weights_of(prepared(tmp_path)[0]), dict(np.load(tmp_path / "eager.npz"))
    assert np.abs(expected["conv1.weight"] - before["conv1.weight"]).max() > 100 * ATOL
    engine = auto.Engine(prepared(tmp_path)[0])
    engine.load(tmp_path / "saved", load_optimizer=False)
    assert_same_weights(engine.state_dict(), expected)
