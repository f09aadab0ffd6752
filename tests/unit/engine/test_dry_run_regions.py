"""What a dry run says of eager regions and guards."""

import inspect
import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from parity import adamw, features
from python_models import MODELS, WIDTH, Net

from autostrategy import auto
from autostrategy.engine import dry_run_text
from autostrategy.engine.dry_run import DryRun
from autostrategy.report.contents import contents

BATCH = features(7)(np.random.default_rng(0), 8)
NET_FLOPS = 2 * 8 * (7 * WIDTH + 4 * 2 * WIDTH * 16 + WIDTH * 5)


def dry_run(model, strategy=None, batch=BATCH, ranks=1, device=None):
    engine = auto.Engine(model, F.cross_entropy, adamw(model), strategy=strategy)
    return DryRun(engine._session, engine._runner.batch(*batch), ranks, None, device)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + next(i for i, line in enumerate(lines) if words in line)}"


class Computes(Net):
    def middle(self, h, x):
        h.numpy()
        return h + self.compute(h).mean()


def ones(*shape):
    return paddle.ones(shape)


def lstm():
    layer = nn.LSTM(2, 3)
    return lambda h: layer(h.reshape([8, 4, 2]))[0]


@pytest.mark.parametrize(
    ("make", "pairs"),
    [
        (lambda: lambda h: h @ ones(8, 3), 8 * 8 * 3),
        (lambda: lambda h: h.matmul(ones(3, 8), transpose_y=True), 8 * 8 * 3),
        (lambda: lambda h: paddle.matmul(x=ones(8, 3), y=h, transpose_x=True), 3 * 8 * 8),
        (lambda: lambda h: F.linear(h, ones(8, 5), ones(5)), 8 * 8 * 5),
        (lambda: lambda h: paddle.bmm(h.reshape([2, 4, 8]), ones(2, 8, 3)), 2 * 4 * 8 * 3),
        (lambda: lambda h: paddle.addmm(ones(8, 3), h, ones(8, 3)), 8 * 8 * 3),
        (lambda: lambda h: paddle.einsum("...j,jk->...k", h, ones(8, 3)), 8 * 8 * 3),
        (lambda: lambda h: F.conv2d(h.reshape([2, 2, 4, 4]), ones(5, 2, 3, 3)), 2 * 5 * 4 * 2 * 9),
        (lambda: lambda h: F.conv2d_transpose(h.reshape([2, 2, 4, 4]), ones(2, 5, 3, 3)), 64 * 5 * 9),
        (lstm, 8 * 4 * 12 * (2 + 3 + 2)),
    ],
)
def test_the_products_of_a_region_count_against_the_compiled_share(make, pairs):
    model = Computes()
    model.compute = make()
    assert dry_run(model).compiled_flops == pytest.approx(NET_FLOPS / (NET_FLOPS + 2 * pairs))


def test_a_region_is_listed_with_its_line_cause_and_time():
    model = MODELS["CallsLayers"]()
    run = dry_run(model, {"gradient_merge": {"enable": True, "k_steps": 2}}, ranks=2, device="gpu")
    report, text = json.loads(json.dumps(run.to_json())), dry_run_text.text(run, diff=True, pir=True)
    (region,) = report["regions"]
    assert region["line"] == line_of(model.middle, "numpy()") and "numpy()" in region["cause"]
    assert report["compiled_flops"] == 1 and 0 < region["time_share"] < 1
    assert f"{region['line']}: {region['cause']}\n    1 call, 0.0% of the FLOPs" in text
    assert "stops_at=first" in text and "host code" in text and " object at " not in text
    assert contents(run, "")["regions"] == report["regions"]


def test_sizes_that_depend_on_the_data_are_said_to_be_unknown():
    paddle.seed(0)  # some weights choose as many rows in all three batches, and then no size is seen to vary
    model = MODELS["VaryingSize"]()
    engine, rng = auto.Engine(model, F.cross_entropy, adamw(model)), np.random.default_rng(0)
    for _ in range(3):
        engine.step(*features(7)(rng, 8))
    assert "sizes that depend on the data" in engine.dry_run(*BATCH, device="gpu")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_dry_run_takes_the_branch_of_its_batch(sign):
    model = MODELS["BranchOnBatch"]()
    run = dry_run(model, batch=(sign * np.abs(BATCH[0]), BATCH[1]))
    line, report = line_of(model.middle, " if "), run.to_json()
    assert report["guards"] == [{"line": line, "value": sign > 0, "checked": "before each batch"}]
    assert (report["regions"], report["compiled_flops"]) == ([], 1.0)
    text = dry_run_text.text(run)
    assert ("sin(" in text) == (sign < 0) and f"{line}: assumes that the tensor's value is {sign > 0}" in text
