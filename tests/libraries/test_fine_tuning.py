"""A whole fine-tuning job, on a model and a dataset class that are not ours."""

import time
from contextlib import suppress

import numpy as np
import paddle
import psutil
from launching import run_ranks
from parity import ATOL, assert_same_weights, eager_step, weights_of
from PIL import Image
from workers.fine_tuning import EPOCHS, prepared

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

    model, optimizer, loader = prepared(tmp_path)
    before = weights_of(model)
    for _ in range(EPOCHS):
        for images, labels in loader:
            eager_step(model, paddle.nn.CrossEntropyLoss(), optimizer, images.numpy(), labels.numpy())
    expected = weights_of(model)
    assert np.abs(expected["conv1.weight"] - before["conv1.weight"]).max() > 100 * ATOL
    engine = auto.Engine(prepared(tmp_path)[0])
    engine.load(tmp_path / "saved", load_optimizer=False)
    assert_same_weights(engine.state_dict(), expected)
