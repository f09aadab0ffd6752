"""Paddle's ops as the older format spells them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autostrategy.backend.legacy.program import LegacyProgram, UnsupportedError, type_code
from autostrategy.backend.legacy.settings import misread_setting
from autostrategy.graph import Const, Op, Value


class _Row(NamedTuple):
    """An operand is named by its slot, or as `attribute:type` if it must be a constant."""

    kind: str
    operands: str = "X"
    results: str = "Out"
    renamed: Mapping[str, str] = {}


_SAME_NAME = "abs assign cast cos erf exp floor gelu log log_softmax mish relu relu6 round rsqrt sigmoid sign silu sin "
_SAME_NAME += "softmax softplus sqrt square swish tanh elu"
_ELEMENTWISE = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min"}
_COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
_CONVOLUTIONS = "conv2d depthwise_conv2d conv3d"
_ROWS = {
    **{kind: _Row(kind) for kind in _SAME_NAME.split()},
    **{kind: _Row(kind, "X Y") for kind in _COMPARISONS.split()},
    **{kind: _Row(kind, "Input Filter", "Output") for kind in _CONVOLUTIONS.split()},
    **{kind: _Row(f"elementwise_{short}", "X Y") for kind, short in _ELEMENTWISE.items()},
    **{kind: _Row(f"{kind}_v2", "X OutSize SizeTensor Scale") for kind in ("nearest_interp", "bilinear_interp")},
    "clip": _Row("clip", "X min:float max:float"),
    "concat": _Row("concat", "X axis:int"),
    "conv2d_transpose": _Row("conv2d_transpose", "Input Filter output_size:ints", "Output"),
    "detach": _Row("assign"),
    "embedding": _Row("lookup_table_v2", "Ids W", renamed={"sparse": "is_sparse"}),
    "flatten": _Row("flatten_contiguous_range"),
    "full_like": _Row("fill_any_like", "X value:float"),
    "group_norm": _Row("group_norm", "X Scale Bias", "Y Mean Variance", {"data_format": "data_layout"}),
    "hardsigmoid": _Row("hard_sigmoid"),
    "hardswish": _Row("hard_swish"),
    "index_select": _Row("index_select", "X Index", renamed={"axis": "dim"}),
    "layer_norm": _Row("layer_norm", "X Scale Bias", "Y Mean Variance"),
    "leaky_relu": _Row("leaky_relu", renamed={"negative_slope": "alpha"}),
    "load": _Row("assign"),
    "matmul": _Row("matmul_v2", "X Y", renamed={"transpose_x": "trans_x", "transpose_y": "trans_y"}),
    "pad3d": _Row("pad3d", "X paddings:ints", renamed={"pad_value": "value"}),
    "pool2d": _Row("pool2d", "X ksize:ints"),
    "prelu": _Row("prelu", "X Alpha"),
    "scale": _Row("scale", "X scale:float"),
    "slice": _Row("slice", "Input starts:ints ends:ints"),
    "split": _Row("split", "X sections:ints axis:int"),
    "split_with_num": _Row("split", "X axis:int"),
    "squeeze": _Row("squeeze2", "X axes:ints"),
    "stack": _Row("stack", results="Y"),
    "transpose": _Row("transpose2", renamed={"perm": "axis"}),
    "unsqueeze": _Row("unsqueeze2", "X axes:ints"),
    "where": _Row("where", "Condition X Y"),
}
_WITH_XSHAPE = ("flatten_contiguous_range", "reshape2", "squeeze2", "transpose2", "unsqueeze2")
_LARGEST = 2**31 - 1  # lists of integers are 32 bits wide, and a slice's open end is not


def kind_of(op: Op) -> str:
    return op.kind.removesuffix("_")


def translate(program: LegacyProgram, op: Op) -> None:
    """Add `op`, which defines the same values as in its graph."""
    if setting := misread_setting(op):
        raise UnsupportedError(f"the op {op.kind} with {setting}")
    if kind_of(op) in _RULES:
        _RULES[kind_of(op)](program, op)
    elif kind_of(op) in _ROWS:
        _by_row(program, op, _ROWS[kind_of(op)])
    else:
        raise UnsupportedError(f"the op {op.kind}")


def reshaped(program: LegacyProgram, x: Value, shape: tuple[int, ...]) -> Value:
    """A size of -1 keeps that of the same axis."""
    result = x.like(shape=shape)
    program.add("reshape2", {"X": x}, {"Out": result, "XShape": x.like()}, shape=[max(size, 0) for size in shape])
    return result


def _by_row(program: LegacyProgram, op: Op, row: _Row, **more: Any) -> None:
    attrs = {row.renamed.get(name, name): value for name, value in op.attrs.items() if name != "place"} | more
    inputs: dict[str, list[Value]] = {}
    for operand, arg in zip(row.operands.split(), op.args):
        name, _, form = operand.partition(":")
        if form:
            attrs[name] = _attribute(op, arg, form)
        elif arg is not None:
            inputs[name] = [_tensor(program, op, item) for item in (arg if isinstance(arg, tuple) else [arg])]
    if "dtype" in attrs or row.kind == "cast":
        attrs["dtype"] = type_code(op.result.dtype)
    if row.kind == "cast":
        attrs.update(in_dtype=type_code(op.args[0].dtype), out_dtype=attrs.pop("dtype"))
    if row.kind.endswith("_interp_v2"):
        attrs["data_layout"] = attrs.pop("data_format")
    outputs = {slot: out for slot, out in zip(row.results.split(), op.outs) if out is not None}
    program.add(row.kind, inputs, outputs | ({"XShape": op.result.like()} if row.kind in _WITH_XSHAPE else {}), **attrs)


def _attribute(op: Op, arg: Any, form: str) -> Any:
    if isinstance(arg, tuple) and all(isinstance(item, Const) for item in arg):
        numbers = np.ravel([item.value for item in arg])
    elif isinstance(arg, Const):
        numbers = np.ravel(arg.value)
    else:
        raise UnsupportedError(f"the op {op.kind} with a computed argument")
    if form == "float":
        return float(numbers[0])
    integers = [max(-_LARGEST, min(int(number), _LARGEST)) for number in numbers]
    return integers if form == "ints" else integers[0]


def _tensor(program: LegacyProgram, op: Op, arg: Any) -> Value:
    if isinstance(arg, Value):
        return arg
    if not isinstance(arg, Const):
        raise UnsupportedError(f"the op {op.kind} with an operand that has only a shape")
    if isinstance(arg.value, tuple):
        return program.constant(np.array(arg.value, arg.dtype).reshape(arg.shape))
    result = Value(arg.shape, arg.dtype)
    _fill(program, result, arg.value)
    return result


def _fill(program: LegacyProgram, result: Value, number: float) -> None:
    attrs = {"shape": list(result.shape), "dtype": type_code(result.dtype), "value": float(number)}
    text = str(number if result.is_float else int(number))  # `value` has only float32's digits
    program.add("fill_constant", {}, {"Out": result}, str_value=text, **attrs)


def _with_target(kind: str) -> Callable[[LegacyProgram, Op], None]:
    def rule(program: LegacyProgram, op: Op) -> None:
        x, target = op.args
        if isinstance(target, Value):
            codes = {"in_dtype": type_code(target.dtype), "out_dtype": type_code("int32")}
            narrow = program.apply("cast", target, None, target.like(dtype="int32"), **codes)
            _by_row(program, op.replace(args=(x, narrow)), _Row(kind, "X Shape"))
        else:
            _by_row(program, op, _Row(kind, "X shape:ints"))

    return rule


def _reduction(program: LegacyProgram, op: Op) -> None:
    axes = _attribute(op, op.args[1], "ints")
    attrs = {"dim": axes or [0], "keep_dim": op.attrs["keepdim"], "reduce_all": not axes}
    if op.result.dtype != op.args[0].dtype:
        raise UnsupportedError(f"the op {op.kind} with a change of type")
    program.add(f"reduce_{op.kind}", {"X": op.args[0]}, {"Out": op.result}, **attrs)


def _batch_norm(program: LegacyProgram, op: Op) -> None:
    _, mean, variance = op.args[:3]
    if None in op.args or not uses_running_statistics(op):
        raise UnsupportedError("a batch norm without weights or running statistics")
    saved = {slot: mean.like() for slot in ("SavedMean", "SavedVariance")}
    inputs = dict(zip(("X", "Mean", "Variance", "Scale", "Bias"), op.args))
    outputs = {"Y": op.result, "MeanOut": mean, "VarianceOut": variance, **saved}
    attrs = {"epsilon": op.attrs["epsilon"], "data_layout": op.attrs["data_format"]}
    program.add("batch_norm", inputs, outputs, is_test=True, use_global_stats=True, **attrs)


def uses_running_statistics(norm: Op) -> bool:
    return norm.attrs["use_global_stats"] or (norm.attrs["is_test"] and not norm.attrs["trainable_statistics"])


def _dropout(program: LegacyProgram, op: Op) -> None:
    kept = 1.0 if op.attrs["mode"] == "upscale_in_train" else 1 - _attribute(op, op.args[2], "float")
    program.add("scale", {"X": op.args[0]}, {"Out": op.result}, scale=kept)


def _shape(program: LegacyProgram, op: Op) -> None:
    narrow = op.result.like(dtype="int32")
    program.add("shape", {"Input": _tensor(program, op, op.args[0])}, {"Out": narrow})
    codes = {"in_dtype": type_code("int32"), "out_dtype": type_code(op.result.dtype)}
    program.add("cast", {"X": narrow}, {"Out": op.result}, **codes)


def _arange(program: LegacyProgram, op: Op) -> None:
    if any(isinstance(arg, Value) and arg.dtype != op.result.dtype for arg in op.args):
        raise UnsupportedError("the op arange with bounds of another type")
    bounds = [Const(arg.value, op.result.dtype) if isinstance(arg, Const) else arg for arg in op.args]
    _by_row(program, op.replace(args=tuple(bounds), attrs={}), _Row("range", "Start End Step"))


_RULES: dict[str, Callable[[LegacyProgram, Op], None]] = {
    "arange": _arange,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "expand": _with_target("expand_v2"),
    "full": lambda program, op: _fill(program, op.result, op.attrs["value"]),
    "reshape": _with_target("reshape2"),
    "tril": lambda program, op: _by_row(program, op, _Row("tril_triu"), lower=True),
    "triu": lambda program, op: _by_row(program, op, _Row("tril_triu"), lower=False),
    **dict.fromkeys(("shape", "shape64"), _shape),
    **dict.fromkeys(("max", "mean", "min", "sum"), _reduction),
}
