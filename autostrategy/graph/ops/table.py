"""The table of ops. An op's in-place form, whose name ends in an underscore, shares its row."""

from collections.abc import Callable
from typing import NamedTuple

from autostrategy.graph.ir import Op, Value
from autostrategy.graph.ops import flops, rules, zeros
from autostrategy.graph.ops.factors import Factor, FactorKind, ports
from autostrategy.graph.ops.rules import along, elementwise, reducing
from autostrategy.graph.ops.traits import Trait as T
from autostrategy.graph.ops.zeros import ZeroRule


class Row(NamedTuple):
    factors: rules.Rule | None = None
    zeros: ZeroRule | None = None  # without one, pruning's export gives the op whole tensors
    traits: T = T.NONE
    flops: Callable[[Op], float] | None = None
    low_ports: tuple[int, int] | None = None  # if it mixes types: how many first operands and results amp may narrow
    scale: int | None = None  # the operand that is a norm's scale; its bias comes next
    scratch: tuple[int, ...] = ()  # the results that only its gradient can read, whatever type Paddle says they have


_MOVES = T.COPIES | T.GRADIENT_COPIES
_VIEW = T.LINEAR | T.KEEPS_PADDING
_CONVOLVES = T.CONVOLUTION | T.LOW_PRECISION
_FULL = T.FULL_PRECISION
_CONV, _TRANSPOSED = rules.convolution("nk"), rules.convolution("kn")


def _attention(mask: int, low_ports: tuple[int, int]) -> Row:
    traits = T.LOW_PRECISION | T.RANDOM | T.HOST_STATE
    return Row(rules.attention(mask), traits=traits, flops=flops.attention, low_ports=low_ports)


_ROWS = {
    # Elementwise
    "abs celu elu floor gelu hardswish leaky_relu mish relu relu6 round selu sign silu sin sqrt swish": Row(
        elementwise, zeros.first
    ),
    "ceil": Row(elementwise, zeros.first, T.REPLICATED),
    "square": Row(elementwise, zeros.first, _FULL),
    "tanh": Row(elementwise, zeros.first, T.KEEPS_PADDING),
    "cos erf hardsigmoid hardtanh sigmoid where": Row(elementwise, zeros.never),
    "exp log rsqrt softplus": Row(elementwise, zeros.never, _FULL),
    "elementwise_pow expm1 log1p reciprocal": Row(elementwise, traits=_FULL),
    "logsigmoid masked_fill softsign": Row(elementwise),
    "equal greater_equal greater_than less_equal less_than not_equal": Row(elementwise),
    "bitwise_and bitwise_not bitwise_or logical_and logical_not logical_or": Row(elementwise),
    "add": Row(elementwise, zeros.both, T.ARITHMETIC | T.ADDITIVE | T.KEEPS_PADDING | T.SPLITS_GRADIENTS),
    "subtract": Row(elementwise, zeros.both, T.ARITHMETIC | T.ADDITIVE | T.KEEPS_PADDING),
    "add_n": Row(elementwise, traits=T.ADDITIVE),
    "multiply": Row(elementwise, zeros.either, T.ARITHMETIC | T.LINEAR | T.KEEPS_PADDING),
    "divide": Row(elementwise, zeros.first, T.ARITHMETIC),
    "scale": Row(elementwise, zeros.scale, T.ARITHMETIC | T.KEEPS_PADDING),
    "pow": Row(elementwise, zeros.never, T.ARITHMETIC | _FULL),
    "maximum minimum": Row(elementwise, zeros.both, T.ARITHMETIC),
    "clip": Row(elementwise, zeros.clip, T.ARITHMETIC),
    "cast": Row(elementwise, zeros.first, T.ANY_TYPE | T.KEEPS_PADDING),
    "assign": Row(elementwise, zeros.first, _VIEW | T.COPIES | T.KEEPS_FILL),
    "dropout": Row(elementwise, zeros.first, T.RANDOM),
    "swiglu": Row(rules.swiglu),
    "prelu": Row(rules.per_channel, zeros.first, T.REPLICATED),
    "acos asin atanh cosh erfinv log2 log10 sinh tan tanh_shrink": Row(traits=_FULL),
    # Products
    "matmul": Row(
        rules.matmul, zeros.either, T.LOW_PRECISION | T.SUMS | T.KEEPS_PADDING | T.SPLITS_GRADIENTS, flops.matmul
    ),
    "bmm": Row(rules.matmul, zeros.either, T.LOW_PRECISION, flops.matmul),
    "einsum": Row(rules.einsum, traits=T.LOW_PRECISION),
    "addmm baddbmm gemm_epilogue mv": Row(traits=T.LOW_PRECISION),
    "dot": Row(traits=T.SUMS),
    "fused_gemm_epilogue": Row(traits=T.LOW_PRECISION, flops=flops.linear),
    "linear_v2": Row(rules.by_row, traits=T.LOW_PRECISION, flops=flops.linear),
    "rnn": Row(traits=T.RANDOM, flops=flops.rnn, scratch=(1, 3)),
    # Attention
    "flash_attn": _attention(mask=4, low_ports=(5, 2)),
    "flash_attn_qkvpacked": _attention(mask=2, low_ports=(3, 2)),
    "flash_attn_unpadded": _attention(mask=6, low_ports=(7, 2)),
    "flash_attn_varlen_qkvpacked": _attention(mask=4, low_ports=(5, 2)),
    "flashmask_attention": _attention(mask=3, low_ports=(3, 2)),
    "memory_efficient_attention": _attention(mask=3, low_ports=(4, 1)),
    "fused_rotary_position_embedding": Row(rules.rotary),
    # Convolutions, pooling and resizing
    "conv2d": Row(_CONV, zeros.either, _CONVOLVES | T.SPLITS_GRADIENTS, flops.convolution),
    "conv3d depthwise_conv2d": Row(
        _CONV, zeros.either, _CONVOLVES | T.SPLITS_GRADIENTS | T.REPLICATED, flops.convolution
    ),
    "conv2d_transpose": Row(
        _TRANSPOSED, zeros.either, _CONVOLVES | T.SPLITS_GRADIENTS | T.REPLICATED, flops.convolution
    ),
    "conv3d_transpose": Row(_TRANSPOSED, zeros.either, _CONVOLVES | T.REPLICATED, flops.convolution),
    "depthwise_conv2d_transpose": Row(traits=_CONVOLVES, flops=flops.convolution),
    "conv2d_transpose_bias depthwise_conv2d_bias depthwise_conv3d_bias": Row(flops=flops.convolution),
    "pool2d": Row(rules.pool, zeros.first),
    "pool3d": Row(rules.pool, zeros.first, T.REPLICATED),
    "bicubic_interp bilinear_interp linear_interp nearest_interp trilinear_interp": Row(traits=_FULL),
    # Norms
    "layer_norm": Row(rules.layer_norm, traits=T.FULL_IN_O1, low_ports=(1, 1), scale=1),
    "rms_norm": Row(rules.rms_norm, traits=T.FULL_IN_O1, low_ports=(2, 1)),
    "batch_norm": Row(rules.per_channel, zeros.batch_norm, T.PAIRS_GRADIENTS | T.REPLICATED, low_ports=(1, 1), scale=3),
    "instance_norm": Row(traits=T.FULL_IN_O1 | T.PAIRS_GRADIENTS, low_ports=(1, 1), scale=1),
    "group_norm": Row(traits=T.FULL_IN_O1, low_ports=(3, 1), scale=1),
    # Reductions and losses
    "sum": Row(reducing(1, sums=True), zeros.first, T.LINEAR | T.SUMS | _FULL),
    "mean": Row(reducing(1), zeros.first, T.LINEAR | T.AVERAGES | _FULL),
    "mean_all": Row(traits=T.LINEAR | T.AVERAGES | _FULL),
    "max": Row(reducing(1), zeros.first),
    "argmax min": Row(reducing(1)),
    "logsumexp nansum std var": Row(reducing("axis"), traits=_FULL),
    "squared_l2_norm": Row(traits=T.SUMS | _FULL),
    "dist frobenius_norm norm p_norm prod renorm": Row(traits=_FULL),
    "cross_entropy_with_softmax": Row(along("axis", count=2), traits=_FULL),
    "bce_loss hsigmoid_loss huber_loss kldiv_loss log_loss margin_cross_entropy nll_loss": Row(traits=_FULL),
    "sigmoid_cross_entropy_with_logits warpctc warprnnt": Row(traits=_FULL),
    # Along an axis
    "softmax": Row(along("axis"), zeros.never, T.FULL_IN_O1),
    "log_softmax": Row(along("axis"), zeros.never, _FULL),
    "cumsum": Row(along(1), traits=_FULL),
    "cumprod": Row(along("dim"), traits=_FULL | T.REPLICATED),
    "logcumsumexp": Row(along("axis"), traits=_FULL | T.REPLICATED),
    "argsort cummax cummin topk": Row(along("axis"), traits=T.REPLICATED),
    "flip roll": Row(along("axis")),
    "tril triu": Row(rules.triangle, traits=T.COPIES | T.KEEPS_FILL),
    # By index
    "embedding": Row(rules.embedding, zeros.second, T.READS_ROWS | T.COPIES),
    "index_select": Row(along("axis"), traits=T.PICKS | T.COPIES),
    "gather": Row(rules.picking(2), traits=T.PICKS | T.COPIES | T.REPLICATED),
    "gather_nd": Row(rules.gather_nd, traits=T.PICKS | T.REPLICATED),
    "take_along_axis": Row(rules.picking("axis"), traits=T.PICKS | T.REPLICATED),
    "bincount nms nonzero unique unique_consecutive": Row(traits=T.SIZED_BY_VALUES),
    # Layouts
    "reshape": Row(rules.reshape, zeros.first, _VIEW | _MOVES | T.KEEPS_FILL),
    "flatten": Row(rules.flatten, zeros.first, _VIEW),
    "squeeze": Row(rules.squeeze, zeros.first, _VIEW | _MOVES),
    "unsqueeze": Row(rules.unsqueeze, zeros.first, _VIEW | T.GRADIENT_COPIES | T.KEEPS_FILL),
    "transpose": Row(rules.transpose, zeros.first, _VIEW | _MOVES),
    "slice": Row(rules.slicing, zeros.first, _VIEW | _MOVES | T.KEEPS_FILL),
    "strided_slice": Row(rules.strided_slice, traits=T.COPIES),
    "concat": Row(rules.concat, zeros.concat, T.ADDITIVE | _MOVES),
    "split split_with_num": Row(rules.split, zeros.first, T.COPIES),
    "stack": Row(rules.stack, traits=T.ADDITIVE | _MOVES),
    "unbind": Row(rules.unstack, traits=T.COPIES),
    "unstack": Row(rules.unstack),
    "expand": Row(rules.expand, traits=T.COPIES | T.KEEPS_FILL),
    "tile": Row(rules.tile, traits=T.COPIES | T.KEEPS_FILL),
    "repeat_interleave": Row(rules.repeat_interleave),
    # Shapes and filled tensors
    "shape shape64": Row(traits=T.GIVES_SHAPE | T.ANY_TYPE | T.COPIES),
    "numel": Row(traits=T.ANY_TYPE | T.COPIES),
    "full": Row(traits=T.FILLS),
    "full_like": Row(elementwise, traits=T.FILLS | T.ANY_TYPE),
    "empty_like": Row(traits=T.FILLS | T.ANY_TYPE),
    # Other random ops
    "gaussian gaussian_inplace randint random randperm truncated_gaussian_random uniform uniform_inplace": Row(
        traits=T.RANDOM
    ),
    "bernoulli binomial dirichlet exponential multinomial poisson standard_gamma": Row(traits=T.RANDOM),
    "class_center_sample fractional_max_pool2d fractional_max_pool3d": Row(traits=T.RANDOM),
    "gumbel_softmax rrelu": Row(traits=T.RANDOM),
    # Ours, which capture puts among Paddle's
    "detach": Row(elementwise, zeros.first, T.PRIMITIVE | _VIEW),
    "load": Row(elementwise, zeros.first, T.PRIMITIVE | T.REPLICATED),
    "chosen": Row(elementwise, traits=T.PRIMITIVE),
    "annotation": Row(traits=T.PRIMITIVE | T.ANY_TYPE),
    # Context parallelism's, through which tensor parallelism follows heads and features
    "own_part all_gather_parts all_to_all_parts zero_padding": Row(rules.dealing, traits=T.PRIMITIVE),
}
TABLE = {kind: row for kinds, row in _ROWS.items() for kind in kinds.split()}
_UNKNOWN = Row()


def row_of(op: Op) -> Row:
    """An empty one for an op that the table does not have."""
    row = TABLE.get(op.kind.removesuffix("_"), _UNKNOWN)
    return row if (T.PRIMITIVE in row.traits) == (op.primitive is not None) else _UNKNOWN


def has(op: Op, trait: T) -> bool:
    return trait in row_of(op).traits


def kinds_with(trait: T) -> frozenset[str]:
    return frozenset(kind for kind, row in TABLE.items() if trait in row.traits)


def factors_of(op: Op) -> list[Factor]:
    """A factor that passes or is summed has fixed lengths, and no constant operand has it."""
    rule, tensors = row_of(op).factors, ports(op)
    return [
        factor
        for factor in (rule(op) if rule else ())
        if factor.kind is FactorKind.WHOLE
        or all(type(tensor) is Value and dim.length >= 0 for tensor, dim in zip(tensors, factor.dims) if dim)
    ]
