"""Tracing a model that was written for a GPU, to the same ops under any build of Paddle."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
from paddle import _C_ops, _pir_ops
from paddle.nn import functional
from paddle.nn.attention.sdpa import SDPBackend, _get_enabled_backends, _set_enabled_backends
from paddle.nn.functional import sdpa
from paddle.pir.core import _convert_into_value

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture import marks
from autostrategy.backend.capture.patching import Replacement, replaced
from autostrategy.backend.lower import formulas, gpu_fusions
from autostrategy.backend.lower.declared_kernels import declare_kernels
from autostrategy.graph.dtypes import LOW_PRECISION

SYNCHRONIZED = "sync_batch_norm"  # marks the ops of an nn.SyncBatchNorm

_flash = sys.modules["paddle.nn.functional.flash_attention"]  # a function hides the module's name
_math_attention, _get_flags = _flash._math_attention, paddle.get_flags
_GPU_FLAGS = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}
_LARGEST_FLASH_HEAD = 256
_LARGEST_EPSILON = 1e-3  # that `rms_norm` takes


@contextmanager
def tracing_gpu_ops() -> Iterator[None]:
    """Within, Paddle builds low-precision and fused ops whether or not it has their kernels."""
    declare_kernels()
    replacements: list[Replacement] = [
        (_C_ops, name, partial(_if_static, new, getattr(_C_ops, name))) for name, new in _OPS.items()
    ]
    if modes.device() == "cpu":
        plain = partial(_if_static, _attention, _math_attention)
        replacements += [(_flash, "_math_attention", plain), (sdpa, "_math_attention", plain)]
        replacements += [(sdpa, "select_sdp_for_sdpa", partial(_if_static, _backend, sdpa.select_sdp_for_sdpa))]
    if not paddle.is_compiled_with_cuda():
        replacements += [(paddle, "get_flags", _flags), (paddle.base.framework, "get_flags", _flags)]
    with ExitStack() as stack:
        if modes.device() == "cpu":  # a GPU's default, which the model's own `sdpa_kernel` narrows
            stack.callback(_set_enabled_backends, _get_enabled_backends())
            _set_enabled_backends(list(SDPBackend))
        stack.enter_context(replaced(replacements))
        yield


def _if_static(replacement: Callable[..., Any], original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A replacement returns None for what it leaves to Paddle."""
    found = None if paddle.in_dynamic_mode() else replacement(*map(_convert_into_value, args), **options)
    return original(*args, **options) if found is None else found


def _flags(flags: Any) -> dict[str, Any]:
    names = list(flags) if isinstance(flags, list | tuple) else [flags]
    known = [name for name in names if name not in _GPU_FLAGS]
    return {name: _GPU_FLAGS[name] for name in names if name in _GPU_FLAGS} | (_get_flags(known) if known else {})


def _fuses(backend: SDPBackend, *shapes: Any) -> bool:
    is_sized = all(shape[0] and min(shape[1:]) > 0 and shape[3] % 8 == 0 for shape in shapes)
    return is_sized and backend in _get_enabled_backends()


def _suits_flash(q: Any, k: Any, v: Any, causal: bool, scale: float | None) -> bool:
    """Takes shapes. With more keys than queries, its causal mask is not that of Paddle's other attentions."""
    has_own_scale = scale and not math.isclose(scale**-2, q[3], rel_tol=1e-6)
    is_plain = not has_own_scale and q[3] == v[3] <= _LARGEST_FLASH_HEAD and (not causal or q[1] == k[1])
    return is_plain and _fuses(SDPBackend.FLASH_ATTENTION, q, k, v)


def _backend(call: Any) -> str:
    """Flash attention reads shared keys in place, and Paddle repeats them before it calls any other."""
    shapes = call.query_shape, call.key_shape, call.value_shape
    is_low = tensors.dtype_name(call.dtype[0]) in LOW_PRECISION
    if is_low and call.attn_mask_shape is None and _suits_flash(*shapes, call.is_causal, call.scale):
        return "flash_attn"
    return "math"


def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout_rate: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    training: bool = True,
    scale: float | None = None,
) -> Any:
    """The op that a GPU would choose where a CPU falls back to the formula."""
    if return_softmax or (scale or 0) < 0:
        return None
    mask = None if causal else mask
    is_flash = tensors.dtype_name(q.dtype) in LOW_PRECISION or q.shape[2] != k.shape[2]
    if is_flash and mask is None and _suits_flash(q.shape, k.shape, v.shape, causal, scale):
        return _C_ops.flash_attn(q, k, v, None, None, dropout_rate, causal, False, not training, "")[0], None
    if q.shape[:3:2] != k.shape[:3:2] or not _fuses(SDPBackend.EFFICIENT_ATTENTION, q.shape, k.shape, v.shape):
        return None
    settings = -1, -1, causal, float(dropout_rate), float(scale or -1), not training
    return _C_ops.memory_efficient_attention(q, k, v, mask, None, None, None, None, *settings)[0], None


def _fused_attention(name: str, *args: Any) -> Any:
    return gpu_fusions.with_kernels_types(getattr(_pir_ops, name)(*args))


def _linear(x: Any, weight: Any, bias: Any, turns_x: bool, turns_weight: bool, activation: str) -> Any:
    """Tensor parallelism adds a bias after its sum, and `fuse_linear` joins the two ops again where it can."""
    finish = {"none": lambda y: y, "relu": functional.relu, "gelu": partial(functional.gelu, approximate=True)}
    if activation not in finish:
        return None
    return finish[activation](paddle.matmul(x, weight, turns_x, turns_weight) + bias), None


def _rms_norm(x: Any, scale: Any, shape: Any, epsilon: float) -> Any:
    if scale is not None and scale.dtype != x.dtype:  # the kernel takes one type
        out, inverse = _rms_norm(x.astype("float32"), scale.astype("float32"), shape, epsilon)
        return out.astype(x.dtype), inverse
    out, inverse = (_pir_ops.rms_norm if epsilon <= _LARGEST_EPSILON else formulas.rms_norm)(x, scale, shape, epsilon)
    inverse.stop_gradient = True
    return out, inverse


def _rms_norm_ext(x: Any, scale: Any, epsilon: float) -> Any:
    """Its result has the type of its scale."""
    out, inverse = _rms_norm(x.astype("float32") if scale.dtype == paddle.float32 else x, scale, x.shape[-1:], epsilon)
    return out.astype(scale.dtype), inverse.flatten()


def _summed(x: Any, bias: Any, residual: Any, alpha: float = 1.0) -> Any:
    x = x if residual is None else x + (residual if alpha == 1 else residual * alpha)
    return x if bias is None else x + bias


def _residual_rms_norm(
    x: Any, bias: Any, residual: Any, scale: Any, shift: Any, epsilon: float, axis: int, quant_scale: float, *_: Any
) -> Any:
    if quant_scale > 0:
        return None
    total, shape = _summed(x, bias, residual), x.shape[axis:]
    out, inverse = _rms_norm(total, scale.reshape(shape) if len(shape) > 1 else scale, shape, epsilon)
    out = out if shift is None else out + (shift.reshape(shape) if len(shape) > 1 else shift).astype(out.dtype)
    return out, None if residual is None else total, inverse


def _residual_layer_norm(
    x: Any, bias: Any, residual: Any, scale: Any, shift: Any, epsilon: float, alpha: float, axis: int, *quant: float
) -> Any:
    """Paddle's own op has no gradient. Without a scale and a shift it only adds."""
    if quant[0] > 0:
        return None
    total = _summed(x, bias, residual, alpha)
    out, mean, variance = _pir_ops.layer_norm(total, scale, shift, epsilon, axis % x.ndim).get_defining_op().results()
    mean.stop_gradient = variance.stop_gradient = True
    return total if scale is None and shift is None else out, total, mean.flatten(), variance.flatten()


def _rotary(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    """One op for each, since their heads may differ in number, and so in whether they can be split."""
    turn = _pir_ops.fused_rotary_position_embedding
    return tuple(None if x is None else turn(x, None, None, *rest)[0] for x in (q, k, v))


def _sync_batch_norm(
    x: Any, mean: Any, variance: Any, scale: Any, bias: Any, is_test: bool, momentum: float, epsilon: float, *rest: Any
) -> Any:
    """Paddle's op would reduce over all ranks, also those that hold other layers or the same samples."""
    with marks.marking(SYNCHRONIZED, ""):
        out = functional.batch_norm(x, mean, variance, scale, bias, not is_test, momentum, epsilon, rest[0])
    return out, mean, variance, None, None, None


_ATTENTIONS = (
    "flash_attn flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked flashmask_attention "
    "memory_efficient_attention"
)
_OPS: dict[str, Callable[..., Any]] = {
    **{name: partial(_fused_attention, name) for name in _ATTENTIONS.split()},
    "fused_gemm_epilogue": _linear,
    "rms_norm": _rms_norm,
    "fused_rms_norm_ext": _rms_norm_ext,
    "fused_rms_norm_quant": _residual_rms_norm,
    "fused_bias_residual_layernorm": _residual_layer_norm,
    "fused_rotary_position_embedding": _rotary,
    "sync_batch_norm_": _sync_batch_norm,
}
