"""The shrunk model is smaller, and gives the outputs of eager Paddle on the masked weights."""

import numpy as np
import paddle
import pytest
from paddle import nn

from autostrategy.backend import inference, tensors
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.compression.export import Grid, shrink
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama

RANDOM = np.random.default_rng(0)


def masked(model, zeros):
    """Random weights, with zeros at the index given for each name."""
    for name, tensor in model.state_dict().items():
        array = RANDOM.normal(0, 0.5, tensor.shape).astype("float32")
        if name in zeros:
            array[zeros[name]] = 0
        tensor.set_value(np.abs(array) + 0.1 if name.endswith("_variance") else array)
    return model


def shrunk(model, x, folder, grids=None, open_axes=1):
    """The stored arrays and the graph, after a check of the saved model's outputs."""
    model.eval()
    graph = LayerModel(model, None).trace("predict", [Spec((-1,) * open_axes + x.shape[open_axes:], x.dtype.name)])
    read = inference.variables_read(graph)
    result = shrink(graph, {n: t.numpy() for n, t in model.state_dict().items() if n in read}, grids or {})
    arrays = {name: tensors.from_numpy(array) for name, array in result.arrays.items()}
    inference.save(result.graph, ["x"], arrays, folder / "model")
    found = paddle.jit.load(str(folder / "model"))(paddle.to_tensor(x))
    np.testing.assert_allclose(found.numpy(), model(paddle.to_tensor(x)).numpy(), rtol=1e-4, atol=1e-5)
    return result.arrays, result.graph


def floats(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def gathers(graph):
    return sum(op.kind == "index_select" for op in graph.ops)


@pytest.mark.parametrize("activation, kept", [(nn.GELU, 3), (nn.Sigmoid, 5)])
def test_a_zero_feature_goes_from_its_reader_only_if_it_stays_zero(tmp_path, activation, kept):
    zeros = {"0.weight": np.s_[:, :2], "0.bias": np.s_[:2], "2.weight": 5}
    model = masked(nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, 2)), zeros)
    arrays, _ = shrunk(model, floats(3, 4), tmp_path)
    assert (arrays["0.weight"].shape, arrays["2.weight"].shape) == ((4, 3), (kept, 2))


@pytest.mark.parametrize("dead", [np.s_[:2], np.s_[:]])
def test_rows_before_a_layer_norm_or_an_output_are_scattered(tmp_path, dead):
    zeros = {"0.weight": np.s_[:, dead], "0.bias": dead, "2.weight": np.s_[:, 1]}
    model = masked(nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)), zeros)
    arrays, _ = shrunk(model, floats(3, 4), tmp_path)
    assert arrays["0.weight"].shape == ((4, 4) if dead.stop else (1, 1)) and arrays["2.weight"].shape == (6, 2)


def test_channels_are_followed_through_norm_pooling_depthwise_and_flatten(tmp_path):
    layers = nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.PReLU(4), nn.MaxPool2D(2), nn.Conv2D(4, 4, 2, groups=4)
    model = masked(nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(16, 3)), {"7.weight": np.s_[4:12]})
    arrays, graph = shrunk(model, floats(3, 1, 8, 8), tmp_path)
    assert [arrays[name].shape[0] for name in ("0.weight", "1._mean", "4.weight", "7.weight")] == [2, 2, 2, 8]
    assert gathers(graph) == 0


@pytest.mark.parametrize("norm_too", [False, True])
def test_a_channel_that_batch_norm_shifts_still_reaches_its_reader(tmp_path, norm_too):
    zeros = dict.fromkeys(["0.weight", "0.bias", *(["1.weight", "1.bias"] if norm_too else [])], 1)
    model = masked(nn.Sequential(nn.Conv1D(2, 4, 3), nn.BatchNorm1D(4), nn.Conv1D(4, 2, 3, padding=1)), zeros)
    arrays, _ = shrunk(model, floats(3, 2, 8), tmp_path)
    assert (arrays["0.weight"].shape[0], arrays["2.weight"].shape[1]) == (3, 3 if norm_too else 4)


def test_a_head_goes_from_a_fused_projection(tmp_path):
    model = masked(GPT(16, 12, 3, 1, 6), {"blocks.0.attn.out.weight": np.s_[4:8]})
    arrays, graph = shrunk(model, RANDOM.integers(0, 16, (3, 6)), tmp_path)
    assert arrays["blocks.0.attn.qkv.weight"].shape == (12, 24) and gathers(graph) == 0


def test_a_head_whose_values_are_zero_goes_with_an_open_sequence_length(tmp_path):
    model = masked(
        nn.TransformerEncoderLayer(8, 2, 8), {f"self_attn.v_proj.{n}": np.s_[..., :4] for n in ("weight", "bias")}
    )
    arrays, graph = shrunk(model, floats(3, 5, 8), tmp_path, open_axes=2)
    assert [arrays[f"self_attn.{n}_proj.weight"].shape for n in ("q", "k", "v", "out")] == [(8, 4)] * 3 + [(4, 8)]
    assert gathers(graph) == 0


class Between(nn.Layer):
    def __init__(self, function, width):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(4, 8), function, nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize(
    "function, width, kept",
    [
        (lambda x: paddle.concat([x, x.tanh()], 1), 8, 4),
        (lambda x: paddle.concat([x, x.exp()], 1), 8, 8),
        (lambda x: paddle.add(*paddle.split(paddle.concat([x, x], 1), 2, 1)), 8, 4),
        (lambda x: x.reshape([-1, 4]), 4, 2),
        (lambda x: x.sum(-1, keepdim=True), 1, 1),
    ],
    ids=["joined", "joined with ones", "split", "folded into the rows", "summed"],
)
def test_zero_features_are_followed_beside_an_open_length(tmp_path, function, width, kept):
    model = masked(Between(function, width), {"first.weight": np.s_[:, ::2], "first.bias": np.s_[::2]})
    arrays, _ = shrunk(model, floats(3, 5, 4), tmp_path, open_axes=2)
    assert (arrays["first.weight"].shape[1], arrays["last.weight"].shape[0]) == (4, kept)


@pytest.mark.parametrize("build", [lambda: GPT(16, 16, 2, 1, 6), lambda: Llama(16, 16, 4, 2, 1, 6)])
def test_rows_that_are_zero_anywhere_change_no_output(tmp_path, build):
    model = build()
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    zeros = {name: np.s_[..., RANDOM.random(shape[-1]) < 0.4] for name, shape in shapes.items()}
    arrays, _ = shrunk(masked(model, zeros), RANDOM.integers(0, 16, (3, 6)), tmp_path)
    assert sum(arrays[name].size for name in shapes) < 0.7 * sum(np.prod(shape) for shape in shapes.values())


@pytest.mark.parametrize(
    "bits, groups, lopsided", [(8, 1, 0), (8, 30, 1), (4, 3, 1), (2, 4, 0), (1, 60, 0), (12, 1, 0)]
)
def test_integers_take_their_bits_and_no_more(tmp_path, bits, groups, lopsided):
    def per_group(numbers):
        return np.repeat(numbers, 600 // groups).reshape(30, 20).T

    steps = per_group(RANDOM.uniform(1, 2, groups) / 2**bits).astype("float32")
    levels = RANDOM.integers(0, 2**bits, (20, 30)) - per_group(2 ** (bits - 1) + lopsided * np.arange(groups))
    model = nn.Linear(20, 30)
    model.weight.set_value((levels * steps).astype("float32"))
    arrays, _ = shrunk(model, floats(3, 20), tmp_path, {"weight": Grid(bits, steps)})
    assert arrays["weight"].dtype.kind in "iu" and arrays["weight"].nbytes == 600 * (bits if bits <= 8 else 16) // 8
