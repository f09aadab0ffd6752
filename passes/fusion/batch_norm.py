"""Batch norm as two ops: one takes the statistics, and the other applies them, a residual and an activation.

The running statistics are stored straight after the first, so the second is free to move down to its activation.
"""

from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value

from .activations import ACTIVATIONS, activation_of, described
from .base import KernelFusion, Match, is_dense, rewritten
from .kernel import kernel
from .patterns import either, named, op


def _statistics(op: Op, mean: Any, variance: Any, *given: Any) -> None:
    *after, x, running_mean, running_variance = given
    kernels.batch_norm.statistics(mean, variance, x)
    momentum = np.float32(op.attrs["momentum"])
    with np.errstate(all="ignore"):
        for new, old, own in zip(after, (running_mean, running_variance), (mean, variance)):
            new[...] = old * momentum + own * (1 - momentum)


def _normalize(op: Op, *given: Any) -> None:
    kernels.batch_norm.normalize(*given, op.attrs["epsilon"], activation_of(op))  # type: ignore[call-arg]


def _normalize_grad(op: Op, *given: Any) -> None:
    kernels.batch_norm.normalize_grad(*given, op.attrs["epsilon"], activation_of(op), op.attrs["frozen"])  # type: ignore[call-arg]


def _gradient(rewriter: Rewriter, op: Op, grad: Value, wanted: list[bool]) -> list[Any]:
    """That of the input includes the paths through the statistics."""
    x, _, _, *others = op.args
    served = (wanted[3] and op.attrs["_paired"], wanted[4] and op.attrs["_paired"], wanted[5])
    outs = [x.like(), *(arg.like() if want else None for arg, want in zip(others, served))]
    rewriter.emit(_NORMALIZE_GRAD, [*op.args, grad], outs, **op.attrs)
    return [outs[0], None, None, *outs[1:]]


_STATISTICS = kernel("batch_statistics", _statistics)
_NORMALIZE = kernel("fused_batch_norm", _normalize, _gradient)
_NORMALIZE_GRAD = kernel("fused_batch_norm_grad", _normalize_grad)


def _apart(match: Match) -> list[Op] | None:
    root, attrs = match.root, match.root.attrs
    (x, mean, variance, *weights), (y, *running) = root.args, root.outs[:3]
    frozen = bool(attrs["use_global_stats"] or attrs["is_test"])
    if not is_dense(*filter(None, root.args)) or len(x.shape) < 3 or all(size == 1 for size in x.shape[2:]):
        return None
    if (attrs["is_test"] and attrs["trainable_statistics"]) or not match.is_inner(*root.results[1 if frozen else 3 :]):
        return None
    ops = []
    if not frozen:
        outs = [mean.like(dtype="float32"), variance.like(dtype="float32"), *running]
        ops.append(match.fused(_STATISTICS, [x, mean, variance], outs, momentum=attrs["momentum"]))
        mean, variance = outs[:2]
    # Paddle trains the scale and the bias together or not at all.
    settings = {"epsilon": attrs["epsilon"], "frozen": frozen, "_paired": match.facts.requires_grad.issuperset(weights)}
    return [*ops, match.fused(_NORMALIZE, [x, mean, variance, *weights, None], [y], **settings)]


def _joined(match: Match) -> Op | None:
    norm, residual = match.maker("normalized"), match["residual"]
    if residual is not None and (
        not is_dense(residual) or residual.shape != norm.result.shape or residual is norm.result
    ):
        return None
    fused = match.fused(_NORMALIZE, [*norm.args[:-1], residual], **norm.attrs, activation=described(match.root))
    return fused.replace(scope=norm.scope, source=norm.source)


_NORMALIZED = named("normalized", op(_NORMALIZE.kind))
_ACTIVATED = op(ACTIVATIONS, either(_NORMALIZED, op("add", _NORMALIZED, "residual")))


@register_pass("fuse_batch_norm")
class FuseBatchNorm(KernelFusion):
    aliases = ("fuse_bn_act", "fuse_bn_add_act", "fuse_resunit")
    after = ("constants",)
    provides = ("fused_batch_norm",)
    rules = ((op("batch_norm", data_format="NCHW"), _apart),)

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        apart = super().rewrite(graph, context)
        return graph if apart is graph else rewritten(apart, context, ((_ACTIVATED, _joined),), through_casts=True)
