"""Every rule of the table of ops, against one device.

Each example is traced and run op by op, which must give eager Paddle's results. Then each op runs on slices.
"""

from functools import cache, partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from gpu_models import PAIRS
from split_rules import EXAMPLES, Example, ids

from autostrategy.backend import tensors
from autostrategy.backend.capture import op_builder
from autostrategy.backend.capture.gpu_ops import tracing_gpu_ops
from autostrategy.backend.lower.executor import executable
from autostrategy.backend.lower.op_names import op_names
from autostrategy.graph import Value
from autostrategy.graph.ir import flatten, map_args
from autostrategy.graph.ops import TABLE, FactorKind, Trait, factors_of, operands, ports, row_of

IMAGE, VOLUME = (2, 4, 4, 4), (2, 4, 2, 2, 2)


def on(function, *shapes):
    return Example(function, shapes=shapes)


def batch_norm(x, mean, spread, scale, bias, layout="NCHW"):
    return F.batch_norm(x, mean, spread * spread, scale, bias, data_format=layout)


# With the examples of tensor parallelism, these cover the table.
ALL = EXAMPLES | {
    "ceil": Example(paddle.ceil),
    "shifted": Example(lambda x: (2 * x, 2 * x + 1, x.clip(0.5, 1))),
    "prelu": on(F.prelu, IMAGE, (4,)),
    "batch_norm": on(batch_norm, (2, 4, 3, 3), *[(4,)] * 4),
    "batch_norm_channels_last": on(partial(batch_norm, layout="NHWC"), (2, 3, 3, 4), *[(4,)] * 4),
    "conv3d": on(F.conv3d, VOLUME, (6, 4, 1, 2, 2)),
    "conv2d_transpose": on(F.conv2d_transpose, IMAGE, (4, 6, 2, 2)),
    "conv3d_transpose": on(F.conv3d_transpose, VOLUME, (4, 6, 1, 2, 2)),
    "depthwise": on(partial(F.conv2d, groups=4), IMAGE, (4, 1, 2, 2)),
    "pool3d": on(partial(F.avg_pool3d, kernel_size=2), VOLUME),
    "cumprod": Example(partial(paddle.cumprod, dim=0)),
    "flat_cumsum": Example(paddle.cumsum),
    "logcumsumexp": Example(partial(paddle.logcumsumexp, axis=0)),
    "cummax": on(lambda x: (*paddle.cummax(x, 0), *paddle.cummin(x, 0)), (4, 32)),
    "argsort": Example(partial(paddle.argsort, axis=0)),
    "topk": Example(partial(paddle.topk, k=4, axis=0)),
    "reversed": Example(lambda x: x[::-1]),
    "gather": on(lambda x, y: paddle.gather(x, ids(y, 2), 1), (2, 4), (4,)),
    "gather_nd": on(lambda x, y: paddle.gather_nd(x, ids(y, 2)), (4, 4, 2), (4, 2)),
    "take_along_axis": on(lambda x, y: paddle.take_along_axis(x, ids(y, 2), 0, False), (4, 4), (4, 4)),
    "linear_v2": on(lambda x, w, b: paddle._C_ops.linear_v2(x, w, b, False), (2, 4, 4), (4, 4), (4,)),
    "regrouped": on(lambda x: x.reshape([4, 6]), (6, 4)),
    "exact_squeeze": Example(lambda x: x.unsqueeze(1).squeeze(1)),
}
_OF_GPUS = (
    "rms_norm rotary_halves rotary_time_major flash_shared_keys sdpa packed_kernel unpadded padded_packed two_runs"
)
GPU = {f"gpu_{name}": PAIRS[name] for name in _OF_GPUS.split()}
ALL |= {name: on(pair.fused, *pair.shapes) for name, pair in GPU.items()}


def run(op, arrays, shapes=None):
    """`arrays` follow the operands. `shapes` are those of the results, if the operands are slices."""
    if op.primitive:
        return arrays[:1]
    given = [array for arg, array in zip(operands(op), arrays) if isinstance(arg, Value)]
    inputs = [value.like(shape=array.shape) for value, array in zip(op.inputs, given)]
    results = [value.like(shape=shape) for value, shape in zip(op.results, shapes or [v.shape for v in op.results])]
    feeding, giving = iter(inputs), iter(results)
    local = op.replace(args=map_args(op.args, lambda _: next(feeding)), outs=map_args(op.outs, lambda _: next(giving)))
    found = executable([local], inputs, results)([paddle.to_tensor(array) for array in given])
    return [None if tensor is None else tensors.to_numpy(tensor).copy() for tensor in found]


@cache
def traced(name):
    """The example's ops, each with an array for every port."""
    example, rng = ALL[name], np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("float32") for shape in example.shapes]
    with tracing_gpu_ops():
        sequence = op_builder.call(example.function, [Value(shape, "float32") for shape in example.shapes], {})
    reference = (name in GPU and GPU[name].plain) or example.function
    known = dict(zip(sequence.formals, arrays))
    for op in sequence.ops:
        known.update(zip(op.results, run(op, [known.get(arg) for arg in operands(op)])))
    for value, eager in zip(sequence.results, paddle.utils.flatten(reference(*map(paddle.to_tensor, arrays)))):
        assert_close(known[value], eager.numpy())
    return [(op, [known.get(port) for port in ports(op)]) for op in sequence.ops]


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def sliced(factor, arrays, chosen):
    return [
        np.compress(chosen[factor.slice_at(dim)], array, dim.axis) if dim and array is not None else array
        for array, dim in zip(arrays, factor.dims)
    ]


def zeroed(factor, array, dim, chosen):
    if dim is None:
        return array
    mask = chosen[factor.slice_at(dim)].reshape(-1, *[1] * (array.ndim - dim.axis - 1))
    return np.where(mask, array.dtype.type(), array)


def on_slice(op, factor, arrays, chosen):
    """The results for the chosen places. An op that states its sizes keeps them, and gets zeros at the other places."""
    count = len(operands(op))
    if factor.rewrites:
        given = [zeroed(factor, array, dim, ~chosen) for array, dim in zip(arrays[:count], factor.dims)]
        return sliced(factor, [*given, *run(op, given)], chosen)[count:]
    parts = sliced(factor, arrays, chosen)
    shapes = [value.shape if part is None else part.shape for value, part in zip(op.results, parts[count:])]
    return run(op, parts[:count], shapes)


def check_slices(op, factor, arrays):
    count, odd = len(operands(op)), np.arange(factor.size) % 2 == 1
    halves = [on_slice(op, factor, arrays, chosen) for chosen in (odd, ~odd)]
    if factor.kind is FactorKind.SUMMED:
        assert_close(halves[0][0] + halves[1][0], arrays[count])
        return
    for chosen, results in zip((odd, ~odd), halves):
        # At inference, the further results of batch norm are never written.
        dims = factor.dims[count:][: 1 if op.attrs.get("is_test") else None]
        for dim, found, expected in zip(dims, results, sliced(factor, arrays, chosen)[count:]):
            if dim and expected is not None:
                assert_close(found, expected)


def check_zeros(op, factor, arrays):
    """Each place has its own set of operands at zero. Where the rule promises zeros, they are there."""
    count, size, rng = len(operands(op)), factor.size, np.random.default_rng(0)
    dims = [dim if dim and array.dtype.kind == "f" else None for array, dim in zip(arrays[:count], factor.dims)]
    zeros = [(np.arange(size) == 0) | (rng.random(size) < 0.5) if dim else np.zeros(size, bool) for dim in dims]
    promised = row_of(op).zeros(op, zeros)
    if promised.any():
        given = [zeroed(factor, *each) for each in zip(arrays, dims, zeros)]
        only_zeros = factor._replace(rewrites=factor.kind is FactorKind.SUMMED)
        found = on_slice(op, only_zeros, given, promised) if only_zeros.rewrites else run(op, given)
        results = sliced(factor, [*given, *found], promised)[count:]
        # 0 / 0 counts as zero.
        assert not any(np.nan_to_num(result).any() for result in results[: len(list(flatten(op.outs[:1])))])


def check_whole(op, factor, arrays):
    """Without the first place along the axis, the op fails or gives something else than the rest of its result."""
    count, axis = len(operands(op)), factor.dims[0].axis
    rest = np.delete(arrays[0], 0, axis)
    try:
        found = run(op, [rest, *arrays[1:count]])[0]
    except (ValueError, IndexError):
        return
    is_alike = found.shape == rest.shape and arrays[count].shape == arrays[0].shape
    assert not (is_alike and np.allclose(found, np.delete(arrays[count], 0, axis)))


@pytest.mark.parametrize("name", ALL)
def test_slices_of_the_operands_give_slices_or_terms_of_the_result(name):
    for op, arrays in traced(name):
        for factor in factors_of(op):
            if factor.kind is FactorKind.WHOLE:
                check_whole(op, factor, arrays)
            elif factor.size > 1:
                check_slices(op, factor, arrays)
                if row_of(op).zeros:
                    check_zeros(op, factor, arrays)


def test_every_rule_has_an_example():
    shown = {op.kind.removesuffix("_") for name in ALL for op, _ in traced(name) if factors_of(op)}
    # No call of Paddle's makes a primitive, so the tests of the passes that do show their rules.
    assert {kind for kind, row in TABLE.items() if row.factors and Trait.PRIMITIVE not in row.traits} <= shown


def test_every_row_names_an_op():
    only_on_a_gpu = {"fused_gemm_epilogue", "gemm_epilogue", "linear_v2"}
    assert {kind for kind, row in TABLE.items() if Trait.PRIMITIVE not in row.traits} - op_names() <= only_on_a_gpu
