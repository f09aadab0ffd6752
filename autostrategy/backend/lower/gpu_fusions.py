"""Paddle's fused GPU ops, in a form that a program can hold under any build of Paddle."""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.base.libpaddle import pir

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Op

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int64": "i64"}
_FLASH_CAPABILITIES = (8, 0), (12, 1)  # the first and the last that Paddle's own attention gives it


def linear(x: Any, weight: Any, bias: Any, transpose_weight: bool) -> Any:
    return _C_ops.fused_gemm_epilogue(x, weight, bias, False, transpose_weight, "none")[0]


def swiglu(gate: Any, up: Any) -> Any:
    return _C_ops.swiglu(gate, up)


def layer_norm(x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    return paddle.nn.functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon)


def rms_norm(x: Any, scale: Any, epsilon: float) -> Any:
    results = [_like(x), ([math.prod(x.shape[:-1])], "float32")]
    return _append("rms_norm", [x, scale], results, normalized_shape=x.shape[-1:], epsilon=epsilon)[0]


def rotary(x: Any, cos: Any, sin: Any, axis: int) -> Any:
    """Turn feature i with i + half. The positions lie along `axis`, 1 or 2, and the tables are for one half."""
    x = x.transpose([0, 2, 1, 3]) if axis == 2 else x
    x = x if x.dtype == cos.dtype else x.cast(cos.dtype)
    sin, cos = (paddle.concat([table, table], -1).reshape([1, x.shape[1], 1, x.shape[3]]) for table in (sin, cos))
    options = {"use_neox_rotary_style": False, "time_major": False, "rotary_emb_base": 10000.0}
    out = _append(
        "fused_rotary_position_embedding", [x, None, None, sin, cos, None], [_like(x), None, None], **options
    )[0]
    return out.transpose([0, 2, 1, 3]) if axis == 2 else out


def has_flash_attention() -> bool:
    """A dry run without a GPU assumes a recent one."""
    first, last = _FLASH_CAPABILITIES
    return modes.device() != "gpu" or first <= tuple(paddle.device.cuda.get_device_capability()) <= last


def attention(q: Any, k: Any, v: Any, scale: float, causal: bool, keys_turned: bool) -> Any:
    """Over [batch, heads, seq, dim]; keys that are turned have their last two axes swapped."""
    batch, heads, queries, dim = q.shape
    if not math.isclose(scale * math.sqrt(dim), 1, rel_tol=1e-6):  # the op has no other scale
        q = paddle.scale(q, scale * math.sqrt(dim))
    by_position = [0, 2, 1, 3]
    q, k, v = (
        q.transpose(by_position),
        k.transpose([0, 3, 1, 2] if keys_turned else by_position),
        v.transpose(by_position),
    )
    rows, columns = (-(-size // 128) * 128 for size in (queries, k.shape[1]))
    results = [
        _like(q),
        ([batch, heads, rows, columns], _like(q)[1]),
        ([batch, heads, rows], "float32"),
        ([2], "int64"),
    ]
    options = {"dropout": 0.0, "causal": causal, "return_softmax": False, "is_test": False, "rng_name": ""}
    return _append("flash_attn", [q, k, v, None, None], results, **options)[0].transpose(by_position)


def add_weight_gradient(target: Tensor, x: Tensor, grad: Tensor) -> None:
    """target += x.T @ grad, over all leading axes. `target` has their type, or float32."""
    tensors.assign(target, _C_ops.fused_linear_param_grad_add(x, grad, target, None, target.dtype != x.dtype, False)[0])


def _like(value: Any) -> tuple[list[int], str]:
    return list(value.shape), tensors.dtype_name(value.dtype)


def _rms_norm_gradient(op: Any, inputs: Any, outputs: Any, grads: Any, stops: Any) -> Any:
    (x,), (scale,) = inputs
    operands, results = [x, scale, outputs[1][0], grads[0][0]], [_like(x), _like(scale)]
    found = _append("rms_norm_grad", operands, results, **_attrs(op, "normalized_shape", "epsilon"))
    return [[grad] for grad in found]


def _rotary_gradient(op: Any, inputs: Any, outputs: Any, grads: Any, stops: Any) -> Any:
    (x,), _, _, (sin,), (cos,), _ = inputs
    operands = [sin, cos, None, grads[0][0], None, None]
    options = _attrs(op, "use_neox_rotary_style", "time_major", "rotary_emb_base")
    return [_append("fused_rotary_position_embedding_grad", operands, [_like(x), None, None], **options)[:1]]


def _attention_gradient(op: Any, inputs: Any, outputs: Any, grads: Any, stops: Any) -> Any:
    parts = [sources[0] for sources in inputs[:3]]
    # The kernel reads its dropout's state on the host, where a value from another program may not stay.
    no_state = paddle._pir_ops.full([2], 0, tensors.DTYPES["int64"], paddle.CPUPlace())
    operands = [*parts, outputs[0][0], outputs[2][0], no_state, None, grads[0][0]]
    found = _append("flash_attn_grad", operands, list(map(_like, parts)), **_attrs(op, "dropout", "causal"))
    return [[grad] for grad in found]


def own_gradient(op: Op) -> Callable[..., Any] | None:
    """The rule for an op in the form that this module emits; Paddle's own needs the kernel to be in the build."""
    present = [arg is not None for arg in op.args]
    if op.kind == "rms_norm" and all(present):
        return _rms_norm_gradient
    if op.kind == "fused_rotary_position_embedding" and present == [True, False, False, True, True, False]:
        return _rotary_gradient
    if op.kind == "flash_attn" and not any(present[3:]) and not op.attrs["dropout"]:
        return _attention_gradient
    return None


def _attrs(op: Any, *names: str) -> dict[str, Any]:
    return {name: op.attrs()[name] for name in names}


def _append(name: str, operands: Sequence[Any], results: Sequence[Any], **attrs: Any) -> Sequence[Any]:
    """Add an op to the program being built. The attributes are in the order of Paddle's function for it.

    That function refuses an op for which the build has no kernel. Paddle's loader takes any, so for a dry run the op
    is written as a saved program, with these types of `results`, and cloned from there.
    """
    if tensors.has_kernel(name, _like(operands[0])[1]):
        return getattr(paddle._pir_ops, name)(*operands, *attrs.values())
    stand_ins = [
        {
            "#": "1.data",
            "A": [
                {"N": "name", "AT": {"#": "0.a_str", "D": f"in{index}"}},
                {"N": "shape", "AT": {"#": "1.a_intarray", "D": []}},
                {"N": "dtype", "AT": {"#": "1.a_dtype", "D": "float32"}},
                {"N": "place", "AT": {"#": "1.a_place", "D": [0, 0, ""]}},
            ],
            "I": [],
            "O": [_result(index, ([], "float32"))],
            "OA": [],
        }
        for index in range(1, len(operands) + 1)
    ]
    op = {
        "#": f"1.{name}",
        "A": [{"N": key, "AT": _attribute(key, value)} for key, value in attrs.items()],
        "I": [{"%": 0 if operand is None else index} for index, operand in enumerate(operands, 1)],
        "O": [_result(index, result) for index, result in enumerate(results, len(operands) + 1)],
        "OA": [],
    }
    loaded, mapping = _loaded([*stand_ins, op]), pir.IrMapping()
    *sources, original = loaded.global_block().ops
    for source, operand in zip(sources, operands):
        if operand is not None:
            mapping.add(source.result(0), operand)
    return original.clone(mapping, pir.CloneOptions(False, True, False)).results()


def _attribute(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [_attribute(key, item) for item in value]}
    kinds = {bool: "bool", str: "str", int: "i64", float: "f64" if key == "epsilon" else "f32"}
    return {"#": f"0.a_{kinds[type(value)]}", "D": value}


def _result(number: int, kind: tuple[list[int], str] | None) -> dict[str, Any]:
    if kind is None:
        return {"%": number, "TT": {"#": "NULL"}}
    return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": f"0.t_{_TYPES[kind[1]]}"}, kind[0], "NCHW", [], 0]}}


def _loaded(ops: list[dict[str, Any]]) -> Any:
    program = paddle.static.Program()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.json")
        core.serialize_pir_program(program, str(path))
        saved = json.loads(path.read_text())
        saved["program"]["regions"][0]["blocks"][0]["ops"] = ops
        path.write_text(json.dumps(saved))
        core.deserialize_pir_program(str(path), program)
    return program
