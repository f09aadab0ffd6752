"""Unscaling, clipping, decay and the optimizer's step in one pass over each weight."""

from collections.abc import Mapping
from typing import Any

from autostrategy import kernels
from autostrategy.backend import tensors
from autostrategy.backend.state.optimizers import ParamHyperparams
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.graph import Graph, Op
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.primitives.optimizer import GRADIENT_NORMS, LAMB_TRUST, UPDATE
from autostrategy.graph.storage import TILE
from autostrategy.runtime.optim.arithmetic import Arithmetic, Powers, clipped
from autostrategy.runtime.primitives.optimizer import with_arithmetic

from .base import Fusion, Match
from .kernel import borrowed
from .patterns import op

_FLOAT32 = tensors.DTYPES["float32"]
_FLOATS = {_FLOAT32, *(tensors.DTYPES[name] for name in LOW_PRECISION)}


class FusedArithmetic(Arithmetic):
    def sums_of_squares(self, parts: list[Tensor]) -> list[float]:
        if any(part.dtype not in _FLOATS for part in parts):
            return super().sums_of_squares(parts)
        return [kernels.update.sum_of_squares(borrowed(part)) for part in parts]

    def assign(self, target: Tensor, values: Tensor) -> None:
        if target.dtype == values.dtype or not {target.dtype, values.dtype} <= _FLOATS:
            return super().assign(target, values)
        kernels.casts.cast(borrowed(target), borrowed(values))

    def update(
        self,
        hyper: ParamHyperparams,
        param: Tensor,
        grad: Tensor,
        moments: Mapping[str, Tensor],
        scale: float,
        rate: float,
        powers: Powers,
    ) -> None:
        if hyper.kind == "lamb" or hyper.amsgrad or hyper.l1 or param.dtype != _FLOAT32:
            return super().update(hyper, param, grad, moments, scale, rate, powers)
        if hyper.clip and hyper.clip.kind == "value":
            grad, scale = clipped(hyper, grad, scale), 1.0
        given = [borrowed(tensor) for tensor in (param, grad, *(moments[name] for name in hyper.moments))]
        step: tuple[Any, ...] = (*given, scale * hyper.rescale, rate)
        update: Any = kernels.update
        if hyper.kind == "sgd":
            update.sgd(*step, hyper.l2)
        elif hyper.kind == "momentum":
            update.momentum(*step, hyper.beta1, hyper.nesterov, hyper.l2)
        else:
            update.adam(*step, hyper.beta1, hyper.beta2, hyper.epsilon, *powers, hyper.l2, hyper.decay)


_FUSED = {each: with_arithmetic(each, FusedArithmetic(), "fused") for each in (GRADIENT_NORMS, LAMB_TRUST, UPDATE)}


def _swap(match: Match) -> Op | None:
    root = match.root
    if root.impl not in _FUSED:
        return None
    return root.replace(impl=_FUSED[root.impl], attrs={**root.attrs, "fused": True}, origin=match.facts.context.running)


@register_pass("fuse_update")
class FuseUpdate(Fusion):
    phase = "fuse"
    aliases = ("fuse_adamw", "fuse_optimizer")
    rules = ((op(" ".join(each.kind for each in _FUSED)), _swap),)


@register_pass("fuse_buckets")
class FuseBuckets(Fusion):
    """Small weights share a bucket, and so one call of each of the optimizer's kernels."""

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        storage = graph.storage
        is_free = context.device == "cpu" and not storage.bucket_numel and not storage.staging
        return graph.with_storage(bucket_numel=TILE) if is_free else graph
