"""What the backend assumes of Paddle. If an upgrade fails one of these, look there first."""

import numpy as np
import paddle
import pytest
from paddle.base import core

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture import marks, op_builder
from autostrategy.backend.lower import executor
from autostrategy.backend.state.weights import EagerWeight
from autostrategy.graph import Meta, Value

MATRIX = Value((2, 3), "float32")


def run(snippet, *arrays):
    program = executor.executable(snippet.ops, snippet.formals, snippet.results)
    return [tensors.to_numpy(result) for result in program([tensors.from_numpy(array) for array in arrays])]


def test_windows_views_and_aliases_share_memory():
    flat = paddle.zeros([6])
    tensors.view(tensors.alias(tensors.window(flat, 2, 6).reshape([2, 2])))[1] = 7
    tensors.assign(tensors.window(flat, 0, 1), paddle.ones([1], "float64"))
    assert flat.tolist() == [1, 0, 0, 0, 7, 7]


def test_a_parameter_follows_a_buffer_through_set_value_and_keeps_its_shape_when_released():
    layer, flat = paddle.nn.Linear(2, 2), paddle.zeros([6])
    weight = EagerWeight("weight", layer.weight)
    weight.follow(tensors.window(flat, 2, 6))
    layer.weight.set_value(np.ones((2, 2), "float32"))
    assert flat.tolist() == [0, 0, 1, 1, 1, 1]
    weight.release()
    assert list(layer.weight.shape) == [2, 2] and not layer.weight._is_initialized()


def test_a_cloned_op_runs_at_another_shape_and_reuses_no_result():
    (op,) = op_builder.call(paddle.exp, (MATRIX,), {}).ops
    x, y = Value((5,), "float32"), Value((5,), "float32")
    program = executor.executable([op.replace(args=(x,), outs=(y,))], [x], [y])
    (first,), (second,) = program([paddle.zeros([5])]), program([paddle.full([5], -np.inf)])
    assert (first.tolist(), second.tolist()) == ([1] * 5, [0] * 5)


def test_the_items_of_a_list_can_leave_a_program():
    parts = run(op_builder.call(paddle.split, (MATRIX, 3, 1), {}), np.arange(6, dtype="float32").reshape(2, 3))
    assert [part.ravel().tolist() for part in parts] == [[0, 3], [1, 4], [2, 5]]


def test_a_gradient_says_which_operands_it_needs_for_their_shape_only():
    (op,) = op_builder.call(paddle.reshape, (MATRIX, [6]), {}).ops
    (backward,) = op_builder.gradient(op, [op.result], [True]).ops
    assert backward.args[0] == Meta((2, 3), "float32")


def test_the_static_gradient_of_an_assignment_ignores_the_assignment():
    """Why the backend has a rule of its own for it."""
    with modes.building(paddle.static.Program()):
        x = paddle.static.data("x", [3])
        x.stop_gradient = False
        (grad,) = paddle.static.gradients(paddle.static.setitem(x, 0, 1.0), x)
        assert grad.get_defining_op().num_operands() == 1


def test_op_ids_count_up_across_programs():
    ids = []
    for _ in range(2):
        with modes.building(paddle.static.Program()):
            paddle.ones([2])
            ids.append(marks.last_op_id())
    assert ids[0] < ids[1]


def test_seeding_an_op_leaves_the_users_random_numbers_alone():
    paddle.seed(3)
    expected = paddle.rand([2]).tolist()
    paddle.seed(3)
    with executor.seeded(9):
        paddle.rand([2])
    assert (executor.initial_seed(), paddle.rand([2]).tolist()) == (3, expected)


def test_the_log_level_can_be_set_after_import():
    with modes.quiet():
        assert {level.value for level in modes._log_levels()} == {2}


def test_the_allocator_reports_its_peak():
    tensors.peak_bytes(reset=True)
    before = tensors.peak_bytes()
    paddle.zeros([1 << 20])
    assert tensors.peak_bytes() - before == pytest.approx(4 << 20, rel=0.01)


def test_a_cpu_has_no_low_precision_matmul():
    if core.is_compiled_with_cuda():
        pytest.skip("this is about CPU builds")
    assert [tensors.has_kernel("matmul", dtype) for dtype in ("float32", "float16", "bfloat16")] == [True, False, False]
