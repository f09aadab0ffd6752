import dataclasses
import subprocess
import sys

import numpy as np
import paddle
import pytest

from autostrategy.errors import ModelError
from autostrategy.models import MODELS, recipe
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama, rotate

SMALL = {
    "gpt-tiny": {"width": 64, "layers": 2, "seq_len": 16},
    "llama-tiny": {"width": 64, "layers": 2, "hidden": 48, "seq_len": 16},
    "mlp": {"width": 256, "layers": 3},
    "resnet18": {"batch_size": 2},
}


def small(name):
    return dataclasses.replace(recipe(name), **SMALL[name])


def batch(dataset, start, size):
    samples = [dataset[index] for index in range(start, start + size)]
    return [paddle.to_tensor(np.stack(column)) for column in zip(*samples)]


def test_names_and_shapes_need_no_paddle():
    code = (
        "import sys; from autostrategy.models import MODELS;"
        "[each.shapes() for each in MODELS.values()]; assert 'paddle' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ModelError, match='did you mean "gpt-tiny"'):
        recipe("gpt_tiny")


@pytest.mark.parametrize(
    ("name", "published"),
    [("gpt2", 124e6), ("gpt3-1.3b", 1.3e9), ("gpt3-6.7b", 6.7e9), ("gpt3-175b", 175e9)],
)
def test_large_models_build_lazily_at_their_published_size(name, published):
    with paddle.LazyGuard():
        model = recipe(name).build()
    assert sum(np.prod(p.shape) for p in model.parameters()) == pytest.approx(published, rel=0.015)


@pytest.mark.parametrize("name", MODELS)
def test_samples_repeat_and_have_the_declared_shapes(name):
    first, second = recipe(name).dataset(3), recipe(name).dataset(5)
    inputs, labels = recipe(name).shapes(batch_size=3)
    assert len(list(first)) == 3
    for array, again, (shape, dtype) in zip(first[2], second[2], inputs + labels, strict=True):
        assert (array.shape, array.dtype) == (shape[1:], dtype)
        np.testing.assert_array_equal(array, again)


@pytest.mark.parametrize("name", SMALL)
def test_the_traced_model_agrees_with_the_eager_one(name):
    chosen = small(name)
    model, loss = chosen.build(), chosen.loss()
    x, y = batch(chosen.dataset(2), 0, 2)

    @paddle.jit.to_static(full_graph=True, backend=None)
    def traced(x, y):
        return loss(model(x), y)

    np.testing.assert_allclose(traced(x, y).numpy(), loss(model(x), y).numpy(), rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt-tiny", "llama-tiny", "mlp"])
def test_the_loss_falls(name):
    paddle.seed(0)
    chosen = small(name)
    model, size = chosen.build(), chosen.batch_size
    optimizer, dataset, losses = chosen.optimizer(model), chosen.dataset(30 * size), []
    for step in range(30):
        x, y = batch(dataset, step * size, size)
        value = chosen.loss()(model(x), y)
        value.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(value.item())
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])


@pytest.mark.parametrize("build", [lambda: GPT(11, 16, 2, 2, 8), lambda: Llama(11, 16, 4, 2, 2, 24)])
def test_a_token_changes_no_earlier_prediction(build):
    model = build()
    first, second = model(paddle.to_tensor([[1, 2, 3, 4], [1, 2, 9, 4]])).numpy()
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-5


def test_rotary_positions_multiply_by_a_complex_phase():
    x = np.random.default_rng(0).standard_normal((1, 2, 5, 6), np.float32)
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * np.outer(range(5), 1e4 ** (-np.arange(3) / 3)))
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    np.testing.assert_allclose(rotate(paddle.to_tensor(x)).numpy(), expected, atol=1e-5)


def test_the_shortest_text_gives_its_only_window(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"abc\xff")
    x, y = recipe("gpt-tiny").dataset(4, 3, tmp_path / "a.txt")[3]
    assert (bytes(x.tolist()), bytes(y.tolist())) == (b"abc", b"bc\xff")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gpt-tiny", None, "no such file"),
        ("gpt-tiny", b"", "empty"),
        ("llama-tiny", b"x" * 128, "needs 129 bytes"),
        ("mlp", b"text", "takes no text"),
        ("resnet18", b"text", "takes no text"),
    ],
)
def test_unusable_data_is_refused_with_the_file_and_the_cause(tmp_path, name, content, cause):
    path = tmp_path / "corpus.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"corpus\.txt: .*{cause}.*--data"):
        recipe(name).dataset(4, None, path)


def test_a_size_below_one_is_refused():
    with pytest.raises(ModelError, match="--seq-len is 0"):
        recipe("gpt-tiny").shapes(4, 0)
