"""The names of Paddle's ops, and those that they had before PIR."""

from functools import cache

import paddle
from paddle.amp import amp_lists
from paddle.base import core

# Paddle's own table maps these to a kernel that has another name than the op, or does not have them.
_RENAMED = {
    "mul": "matmul",
    "linear": "matmul",
    "linear_v2": "matmul",
    "lookup_table": "embedding",
    "cross_entropy": "cross_entropy_with_softmax",
    "cross_entropy2": "cross_entropy_with_softmax",
    "pnorm": "p_norm",
}


def current_name(name: str) -> str:
    """An op's name under PIR, without the underscore of its in-place form."""
    name = name.removeprefix("pd_op.").removesuffix("_")
    if name in _RENAMED or name in op_names():
        return _RENAMED.get(name, name)
    kernel = str(core._get_phi_kernel_name(name)).removesuffix("_with_xshape").removesuffix("_raw")
    return kernel if kernel in op_names() else name


@cache
def op_names() -> frozenset[str]:
    return frozenset(name.removesuffix("_") for name in dir(paddle._pir_ops) if not name.startswith("_"))


@cache
def old_names() -> frozenset[str]:
    """What programs before PIR could hold. Some of these ops are gone, or only in GPU builds."""
    listed = amp_lists.FP16_WHITE_LIST | amp_lists.FP16_BLACK_LIST | amp_lists.EXTRA_BLACK_LIST
    return frozenset((*core.get_all_op_names(), *_RENAMED, *listed))
