"""Batch norm over a divided batch: with the statistics of all dp ranks, or with a note."""

import math
from typing import Any

import paddle

from autostrategy.backend.capture.gpu_ops import SYNCHRONIZED
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Mesh, Op
from autostrategy.graph.mesh import DATA
from autostrategy.graph.ops.rules import channel_axis
from autostrategy.graph.primitives.batch import RANK_SUM, WHOLE
from autostrategy.graph.primitives.python import region_of

_FIRST_NUMBER = 1 << 20  # above those of the sums over the batch


def _moments(x: Any, axis: int) -> Any:
    """About the rank's own mean, and then in float64, so that no large numbers cancel."""
    others = [each for each in range(x.ndim) if each != axis]
    x = x if x.dtype == paddle.float64 else x.astype("float32")
    if -1 in x.shape:  # a selection, which may be empty
        count = paddle.numel(x).astype("float64") / x.shape[axis]
    else:
        count = paddle.full([], math.prod(x.shape) // x.shape[axis], "float64")
    mean = x.sum(others, keepdim=True) / count.clip(min=1).astype(x.dtype)
    centred = x - mean.detach()
    variance = (centred * centred).sum(others).astype("float64") / count.clip(min=1)
    own = mean.flatten().astype("float64")
    return centred, own.detach(), paddle.stack([paddle.ones_like(own), own, variance + own * own]) * count


def _normalized(
    centred: Any, own: Any, sums: Any, *state: Any, axis: int, momentum: float, epsilon: float, dtype: str
) -> Any:
    running_mean, running_variance, scale, bias = state
    mean = sums[1] / sums[0]
    variance = sums[2] / sums[0] - mean * mean
    factor = paddle.rsqrt(variance + epsilon) * (1 if scale is None else scale.astype("float64"))
    shift = (own - mean) * factor + (0 if bias is None else bias.astype("float64"))
    shape = [-1 if each == axis else 1 for each in range(centred.ndim)]
    y = centred * factor.astype(centred.dtype).reshape(shape) + shift.astype(centred.dtype).reshape(shape)
    running = (
        old * momentum + new.detach().astype(old.dtype) * (1 - momentum)
        for old, new in ((running_mean, mean), (running_variance, variance))
    )
    return y.astype(dtype), *running


def _takes_statistics(op: Op) -> bool:
    attrs = op.attrs
    is_frozen = attrs.get("use_global_stats") or (attrs.get("is_test") and not attrs.get("trainable_statistics"))
    return op.kind.removesuffix("_") == "batch_norm" and not is_frozen and WHOLE not in op.marks


@register_pass("sync_batch_norm")
class SyncBatchNorm(Pass):
    phase = "batch"
    sections = ("sync_batch_norm",)
    after = ("weighted_loss",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        norms = [op for op in graph.ops if _takes_statistics(op)]
        eager = [op for op in graph.ops if (r := region_of(op)) and r.has_batch_norm and WHOLE not in op.marks]
        if self.config and graph.training and context.mesh.dp == 1:
            context.no_effect("sync_batch_norm", "there is only one dp rank")
        elif self.config and graph.training and not any(op.kind.startswith("batch_norm") for op in graph.ops):
            context.no_effect("sync_batch_norm", "no compiled batch norm takes the statistics of its batch")
        if context.division is None or not (norms or eager):
            return graph
        synchronized = {op for op in norms if context.mesh.dp > 1 and (self.config or SYNCHRONIZED in op.marks)}
        _note(context, [op for op in norms if op not in synchronized] + eager)
        if not synchronized:
            return graph
        rewriter = context.rewriter(graph)
        for original, op in zip(graph.ops, rewriter):
            _synchronize(rewriter, op) if original in synchronized else rewriter.keep(op)
        return rewriter.finish()


def _note(context: Context, apart: list[Op]) -> None:
    assert context.division is not None
    causes = []
    if apart and context.mesh.dp > 1:
        causes.append("each dp rank has statistics of its own, unless you set sync_batch_norm: true")
    if context.division.split.has_several:
        causes.append(
            "each micro-batch has statistics of its own, unless you freeze them, or drop gradient_merge.k_steps and "
            "pipeline.accumulate_steps"
        )
    if causes:
        context.note(f"batch norm differs from one device's: {'; and '.join(causes)}")


def _synchronize(rewriter: Rewriter, op: Op) -> None:
    x, *state = op.args
    axis, attrs = channel_axis(op), op.attrs
    centred, own, sums = rewriter.call(_moments, x, axis)
    number = _FIRST_NUMBER + len(rewriter.ops)
    sums = rewriter.emit(RANK_SUM, [sums], [sums.like()], axis=DATA, once=False, _number=number).result
    settings = {"axis": axis, "momentum": attrs["momentum"], "epsilon": attrs["epsilon"], "dtype": x.dtype}
    for old, new in zip(op.outs, rewriter.call(_normalized, centred, own, sums, *state, **settings)):
        rewriter.replace(old, new)
