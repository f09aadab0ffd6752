"""Quantizers, schedules and masks. The expected values are DeepSpeed 0.18.9's, on the same input."""

import numpy as np
import paddle
import pytest

from autostrategy.compression.transforms.quantize import Grid, fake_quantize, highest
from autostrategy.compression.transforms.records import Rounding

X = np.array([[0.9, -0.31, 0.05, -0.62], [0.13, 0.4, -1.7, 0.77]], "float32")
DEEPSPEED = [
    (Grid(4, True, 1), None, [0.85, -0.2125, 0.0, -0.6375, 0.2125, 0.425, -1.7, 0.85]),
    (Grid(3, True, 2), None, [0.675, -0.225, 0.0, -0.675, 0.0, 0.425, -1.7, 0.85]),
    (Grid(4, False, 1), None, [0.8125, -0.325, 0.0, -0.65, 0.1625, 0.325, -1.625, 0.8125]),
    (Grid(3, False, 2), None, [0.76, -0.38, 0.0, -0.57, 0.0, 0.30875, -1.8525, 0.30875]),
    (Grid(2, True, 2), None, [0.76, 0.0, 0.0, -0.76, 0.0, 0.0, -1.235, 1.235]),
    (Grid(1, True, 2), None, [0.47, -0.47, 0.47, -0.47, 0.75, 0.75, -0.75, 0.75]),
    (Grid(4, True), (-0.5, 0.8), [0.7, -0.3, 0.0, -0.6, 0.1, 0.4, -0.8, 0.7]),
    (Grid(4, False), (-0.5, 0.8), [0.73125, -0.325, 0.08125, -0.4875, 0.1625, 0.40625, -0.4875, 0.73125]),
]


@pytest.mark.parametrize(("grid", "span", "expected"), DEEPSPEED)
def test_a_quantizer_gives_deepspeeds_values(grid, span, expected):
    np.testing.assert_allclose(fake_quantize(paddle.to_tensor(X), grid, span).numpy().ravel(), expected, atol=1e-6)
    transposed = fake_quantize(paddle.to_tensor(X.T.copy()), grid._replace(axis=1), span)
    np.testing.assert_allclose(transposed.numpy().T.ravel(), expected, atol=1e-6)


def test_a_mask_keeps_what_deepspeeds_keeps():
    assert highest(np.abs(X), 0.3).ravel().tolist() == [1, 0, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("period", "bits", "quarters"),
    [
        (0, "7655555555555", "4443210000000"),
        (1, "7665555555555", "4434321000000"),
        (3, "8877766666655", "3243243210043"),
    ],
)
def test_bits_and_the_blend_follow_deepspeeds_schedule(period, bits, quarters):
    rounding = Rounding(8, 5, period, offset=10, in_forward=False, easing=0.25)
    assert rounding.grid(10) is None
    assert [rounding.grid(n).bits for n in range(11, 24)] == list(map(int, bits))
    assert [4 * rounding.unrounded_share(n) for n in range(11, 24)] == list(map(int, quarters))


@pytest.mark.parametrize("grid", [Grid(1), Grid(2), Grid(8), Grid(8, False)])
def test_zeros_stay_zeros(grid):
    assert not fake_quantize(paddle.zeros([2, 4]), grid).numpy().any()


def test_stochastic_rounding_is_unbiased():
    rounded = fake_quantize(paddle.full([20000], 0.3), Grid(3), (-1, 1), seed=0).numpy()
    assert set(rounded) == {0.25, 0.5}
    assert rounded.mean() == pytest.approx(0.3, abs=0.003)
