"""The detector example on two ranks, against eager Paddle with PaddleDetection's own average."""

import runpy

import numpy as np
import paddle
from census.case import map_arrays
from launching import run_ranks
from paths import ROOT
from ppdet.optimizer import ModelEMA

from autostrategy import auto

EXAMPLE = ROOT / "examples/detector"
IMAGES, BATCH = 12, 4


def arrays(weights):
    return {key: value.numpy().copy() for key, value in weights.items()}


def test_the_export_holds_the_average_that_paddle_detection_keeps_on_one_device(tmp_path):
    options = ["--output", tmp_path, "--images", IMAGES, "--batch-size", BATCH, "--epochs", 1]
    log = run_ranks(EXAMPLE / "train.py", 2, EXAMPLE / "strategy.yaml", *options, timeout=600).logs[0]

    example = runpy.run_path(str(EXAMPLE / "train.py"))
    model = example["build_model"]()
    optimizer, start = example["build_optimizer"](model), arrays(model.state_dict())
    # PP-YOLOE's own configurations leave this constant out too.
    average = ModelEMA(model, auto.Strategy(EXAMPLE / "strategy.yaml").ema.decay, ema_black_list=["proj_conv.weight"])
    for first in range(0, IMAGES, BATCH):
        batch = example["collate"]([example["draw"](seed) for seed in range(first, first + BATCH)])
        model(map_arrays(paddle.to_tensor, batch))["loss"].backward()
        optimizer.step()
        optimizer.clear_grad()
        average.update()

    exported = paddle.load(str(tmp_path / "detector.pdparams"), return_numpy=True)
    expected, last = arrays(average.apply()), arrays(model.state_dict())
    assert exported.keys() == expected.keys()
    for key, value in expected.items():
        # The census's bound, 0.1% of the tensor's change, beside the rounding of the values themselves.
        bound = 1e-3 * np.abs(last[key] - start[key]).max() + 1e-6
        np.testing.assert_allclose(exported[key], value, rtol=1e-6, atol=bound, err_msg=key)
    assert sum(np.abs(exported[key] - last[key]).max() > 1e-4 for key in last) > len(last) / 4
    assert "mAP at an overlap of 0.5: 0." in log


def test_the_score_is_one_for_all_shapes_and_half_for_one_kind():
    example = runpy.run_path(str(EXAMPLE / "train.py"))
    samples = [example["draw"](seed) for seed in range(8)]

    class Finds(paddle.nn.Layer):
        """Every shape, but with its corners moved by this many pixels if it is an ellipse."""

        def __init__(self, shift):
            super().__init__()
            self.shift = shift

        def forward(self, batch):
            classes, real = batch["gt_class"].astype("float32"), batch["pad_gt_mask"][..., 0] == 1
            rows = paddle.concat([classes, batch["pad_gt_mask"], batch["gt_bbox"] + self.shift * classes], -1)
            return {"bbox": rows[real], "bbox_num": real.sum(1)}

    scores = [example["mean_average_precision"](Finds(shift), samples) for shift in (0, 100)]
    np.testing.assert_allclose(scores, [1, 0.5])
