"""Reading weights out of a large bucket costs their own bytes. Paddle's numpy() would copy the bucket for each."""

import copy
import gc

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from parity import adamw, sharded

from autostrategy import auto
from autostrategy.backend import host, tensors
from autostrategy.checkpoint import entries
from autostrategy.checkpoint.shards import Part
from autostrategy.graph import Bucket, Member

WIDTH, LAYERS = 128, 32
WEIGHT = 4 * WIDTH * WIDTH
X = np.ones((2, WIDTH), "float32")


def allocated():
    gc.collect()
    return core.host_memory_stat_current_value("Allocated", 0)


def most_allocated_by(work):
    before = allocated()
    tensors.peak_bytes(reset=True)
    work()
    return tensors.peak_bytes() - before


def in_one_bucket():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(LAYERS)))
    strategy = sharded(1, param_bucket_size_numel=LAYERS * WIDTH * WIDTH)
    engine = auto.Engine(model, nn.MSELoss(), adamw(model), strategy=strategy)
    engine.step(X, X)
    assert model[-1].weight.data_ptr() - model[0].weight.data_ptr() == (LAYERS - 1) * WEIGHT
    return model, engine


def test_a_save_copies_nothing_and_each_reading_of_the_weights_copies_them_alone(tmp_path):
    model, engine = in_one_bucket()
    assert most_allocated_by(lambda: engine.save(tmp_path)) < WEIGHT
    assert most_allocated_by(lambda: [weight.numpy() for weight in model.parameters()]) == LAYERS * WEIGHT
    for work in (engine.state_dict, lambda: engine.save(tmp_path / "model", training=False)):
        assert most_allocated_by(work) <= (2 * LAYERS + 4) * WEIGHT
    assert most_allocated_by(lambda: engine.load(tmp_path)) <= (LAYERS + 4) * WEIGHT


def test_the_model_keeps_its_bucket_alive_and_no_longer():
    before = allocated()
    model, engine = in_one_bucket()
    expected, twin = engine.state_dict(), copy.deepcopy(model[3])
    del engine
    tensors.full([LAYERS * WIDTH * WIDTH], 7, "float32")
    np.testing.assert_array_equal(model[3].weight.numpy(), expected["3.weight"])
    np.testing.assert_array_equal(twin.weight.numpy(), expected["3.weight"])
    del model, expected
    assert allocated() - before < LAYERS * WEIGHT


def test_a_slice_of_a_data_set_is_copied_alone():
    values = np.arange(1 << 18, dtype="float32").reshape(-1, 64)
    data = paddle.to_tensor(values)
    for index in (np.s_[5:9], np.s_[5:9, ::2], np.s_[7, 3]):
        part = data[index]
        np.testing.assert_array_equal(tensors.to_numpy(part), values[index])
        assert most_allocated_by(lambda part=part: tensors.to_numpy(part)) <= 2 * values[index].nbytes


@pytest.mark.parametrize("shape", [[], [1], [2, 3]])
@pytest.mark.parametrize("dtype", tensors.DTYPES)
def test_a_bounded_tensor_is_the_same_memory_with_the_same_type(dtype, shape):
    part = tensors.window(paddle.ones([8192]).astype(dtype), 8, 8 + int(np.prod(shape))).reshape(shape)
    found = host.bounded(part)
    assert (found.data_ptr(), found.dtype, found.shape) == (part.data_ptr(), part.dtype, shape)
    assert tensors.is_part(part) and not tensors.is_part(found)


@pytest.mark.parametrize("length", [1, 2, 5, 6, 7, 13, 40])
@pytest.mark.parametrize("start", [0, 3, 5])
def test_padding_is_left_out_wherever_the_pieces_end(start, length):
    held = np.arange(5 * 3 * 2).reshape(5, 3, 2)
    part = Part("w", "param", "int64", (5, 5, 2), start, 27, axis=1, ranges=[(3, 5)])
    pieces = np.split(held.ravel()[start:27], range(length, 27 - start, length))
    found, unpadded = entries._without_padding(part, lambda: pieces, held.shape)
    expected = [index for index in held[:, :2].ravel() if start <= index < 27]
    assert np.concatenate([piece.ravel() for piece in unpadded()]).tolist() == expected
    assert held[:, :2].ravel()[found.start : found.stop].tolist() == expected


def test_a_range_of_a_bucket_looks_at_few_members(monkeypatch):
    bucket = Bucket(0, tuple(Member(str(n), 10 * n, (8,)) for n in range(1000)), 10000, "float32", (0,), True)
    looks, end = [], Member.end.fget
    monkeypatch.setattr(Member, "end", property(lambda member: looks.append(member) or end(member)))
    found = [(member.name, low, high) for member, low, high in bucket.within(5008, 5025)]
    assert found == [("501", 5010, 5018), ("502", 5020, 5025)] and len(looks) < 20
