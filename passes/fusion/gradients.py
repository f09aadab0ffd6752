"""Rewrites of the joint graph that spare a tensor: results are added where they are going anyway."""

from functools import cache
from typing import Any

import numpy as np

from autostrategy import kernels
from autostrategy.backend.lower import accumulation, gpu_fusions
from autostrategy.compiler.pass_manager import register_pass
from autostrategy.graph import Op, Primitive
from autostrategy.graph.primitives.buckets import ACCUMULATE
from autostrategy.runtime.context import ExecutionContext

from .base import KernelFusion, Match, is_dense, is_gpu_dense
from .kernel import Kernel, arrays, borrowed, kernel
from .patterns import maybe_cast, named, op


@cache
def _into_bucket(maker: Kernel) -> Primitive:
    def run(ctx: ExecutionContext, op: Op, *args: Any) -> None:
        target, is_first = ctx.gradient(op)
        maker.compute(op, borrowed(target), *arrays(op, args), beta=0.0 if is_first else 1.0)

    return Primitive(maker.kind, run, effect=True, flops=maker.flops)


def _embedding_grad(op: Op, table: np.ndarray, ids: np.ndarray, grad: np.ndarray, beta: float = 0.0) -> None:
    if not beta:
        table.fill(0)
    kernels.linear.add_rows(table, ids, grad, op.attrs["padding_idx"])


_EMBEDDING_GRAD = kernel("embedding_rows_grad", _embedding_grad, adds=True)


def _to_bucket(match: Match) -> Op | None:
    maker, name, graph = match.maker("grad"), match.root.attrs["into"], match.graph
    if not is_dense(match["grad"], graph.variables[name].value):
        return None
    if isinstance(maker.impl, Kernel) and maker.impl.adds:
        return match.fused(_into_bucket(maker.impl), maker.args, **maker.attrs, into=name)
    if maker.kind == "embedding_grad" and maker.args[0] in maker.inputs and is_dense(maker.args[2]):
        ids, _, grad = maker.args
        if ids.dtype in ("int32", "int64"):
            padding = maker.attrs["padding_idx"]
            return match.fused(_into_bucket(_EMBEDDING_GRAD), [ids, grad], padding_idx=padding, into=name)
    return None


def _add_on_gpu(ctx: ExecutionContext, op: Op, x: Any, grad: Any) -> None:
    gpu_fusions.add_weight_gradient(ctx.gradient_sum(op.attrs["into"]), x, grad)


_GPU_WEIGHT_GRAD = Primitive(
    accumulation.FUSED,
    _add_on_gpu,
    effect=True,
    flops=lambda op: 2.0 * op.args[0].numel * op.args[1].shape[-1],
)
_PRODUCT_GRAD = named("grad", op("matmul_grad", "x", "w", "dy", transpose_x=False, transpose_y=False))


def _to_gpu_bucket(match: Match) -> Op | None:
    x, dy, grad, name = match["x"], match["dy"], match["grad"], match.root.attrs["into"]
    if match.maker("grad").outs != (None, grad) or not is_gpu_dense(x, dy) or len(grad.shape) != 2 or len(x.shape) < 2:
        return None
    bucket = next(bucket for bucket in match.graph.buckets if any(member.name == name for member in bucket.members))
    if bucket.slots(match.graph.storage)["grad"].dtype not in ("float32", x.dtype):
        return None
    return match.fused(_GPU_WEIGHT_GRAD, [x, dy], into=name)


@register_pass("fuse_accumulation")
class FuseAccumulation(KernelFusion):
    """Weight gradients are computed straight into their buckets."""

    phase = "fuse"
    aliases = ("fused_linear_param_grad_add_pass",)
    rules = ((op(ACCUMULATE.kind, named("grad", op(""))), _to_bucket),)
    gpu_rules = ((op(ACCUMULATE.kind, maybe_cast(_PRODUCT_GRAD)), _to_gpu_bucket),)


@cache
def _then_add(maker: Kernel) -> Kernel:
    def compute(op: Op, *given: np.ndarray) -> None:
        maker.compute(op, *given[:-1])
        kernels.update.add_into(given[0], given[-1])

    return kernel(f"{maker.kind}_add", compute, flops=maker.flops)


def _to_residual(match: Match) -> Op | None:
    maker, own, other = match.maker("own"), match["own"], match["other"]
    if (
        not isinstance(maker.impl, Kernel)
        or maker.outs[0] is not own
        or other in maker.results
        or not match.is_inner(own)
    ):
        return None
    if not is_dense(own, other) or own.shape != other.shape:
        return None
    # The kernel moves to the addition. That must not pass a reader of its results, nor hold its operands long.
    graph, positions = match.graph, match.facts.positions
    readers = (user for value in maker.results for user in graph.users.get(value, ()) if user not in match.ops)
    if any(positions[reader] < positions[match.root] for reader in readers):
        return None
    if other in graph.producers and positions[graph.producers[other]] > positions[maker]:
        return None
    outs = [match.root.result, *maker.outs[1:]]
    fused = match.fused(_then_add(maker.impl), [*maker.args, other], outs, **maker.attrs)
    return fused.replace(scope=maker.scope, source=maker.source, seed=maker.seed)


@register_pass("fuse_residual")
class FuseResidual(KernelFusion):
    """A residual, or another gradient of the same value, is added in the memory of a kernel's result."""

    phase = "fuse"
    aliases = ("fuse_elewise_add_act", "fused_dropout_add_pass", "fuse_bn_add_act", "fuse_resunit")
    provides = ("fused_residuals",)
    rules = ((op("add", named("own", op("")), "other"), _to_residual),)
