"""Which ops run in low precision, and which in float32."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from autostrategy.backend.lower.op_names import current_name, old_names, op_names
from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.strategy.execution import AmpConfig

_PRODUCTS = frozenset(
    "matmul bmm mv addmm baddbmm einsum conv2d conv3d conv2d_transpose conv3d_transpose depthwise_conv2d "
    "depthwise_conv2d_transpose fused_gemm_epilogue gemm_epilogue flash_attn".split()
)
# Long sums, losses, and functions whose results leave the range of float16.
_FRAGILE = frozenset(
    "sum nansum mean mean_all prod cumsum cumprod logsumexp logcumsumexp dist norm p_norm frobenius_norm "
    "squared_l2_norm renorm var std exp expm1 log log2 log10 log1p pow elementwise_pow square reciprocal rsqrt tan "
    "acos asin sinh cosh atanh erfinv softplus tanh_shrink log_softmax cross_entropy_with_softmax nll_loss bce_loss "
    "sigmoid_cross_entropy_with_logits huber_loss kldiv_loss log_loss hsigmoid_loss margin_cross_entropy warpctc "
    "warprnnt linear_interp bilinear_interp bicubic_interp trilinear_interp nearest_interp".split()
)
# These sum in float32 inside their kernels, so o2 and o3 let them read and write low precision.
_CAUTIOUS = frozenset({"softmax", "layer_norm", "group_norm", "instance_norm"})

# Ops that mix types: how many of their first operands and results may be low. The rest are statistics and scales.
MIXED = {
    "layer_norm": (1, 1),
    "batch_norm": (1, 1),
    "instance_norm": (1, 1),
    "group_norm": (3, 1),
    "flash_attn": (5, 2),
}


class Lists(NamedTuple):
    white: frozenset[str]
    black: frozenset[str]


def lists_for(config: AmpConfig, graph: Graph, context: Context) -> Lists:
    kinds = {current_name(op.kind) for op in graph.ops}
    white, black = (
        _checked(getattr(config, field), kinds, context.where(f"amp.{field}"))
        for field in ("custom_white_list", "custom_black_list")
    )
    if both := sorted(white & black):
        raise StrategyError(
            f"{context.where('amp.custom_black_list')}: {both[0]} is in custom_white_list too, under another of its "
            "names; keep it in one list"
        )
    fragile = _FRAGILE | _CAUTIOUS if config.level == "o1" else _FRAGILE
    return Lists((_PRODUCTS | white) - black, (fragile | black) - white)


def _checked(names: Iterable[str], kinds: set[str], place: str) -> frozenset[str]:
    for name in names:
        if current_name(name) not in kinds | op_names() and name not in old_names():
            near = difflib.get_close_matches(name, kinds, 1) or difflib.get_close_matches(name, op_names(), 3)
            advice = f"did you mean {' or '.join(near)}?" if near else "dry-run prints the names of the model's ops"
            raise StrategyError(f"{place}: Paddle has no op named {name!r}; {advice}")
    return frozenset(map(current_name, names))
