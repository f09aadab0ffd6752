"""Writing a few of Paddle's composite ops as the plain ones that later passes know."""

from typing import Any

import paddle

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Op


def _linear(x: Any, weight: Any, bias: Any, transpose_weight: bool = False) -> Any:
    product = paddle.matmul(x, weight, transpose_y=transpose_weight)
    return product if bias is None else product + bias


def _nll_loss(x: Any, label: Any, weight: Any, ignore_index: int, reduction: str) -> Any:
    total = paddle.nn.functional.nll_loss(x, label, weight, ignore_index, "none").sum()
    if reduction == "sum":
        return total
    live = label != ignore_index
    counts = live.flatten().astype(x.dtype)
    if weight is not None:
        counts = counts * paddle.gather(weight, (label * live.astype(label.dtype)).flatten())
    return total / counts.sum().clip(min=1e-30)


def _spelling(op: Op) -> Any:
    if op.kind == "linear_v2":  # what a CUDA build traces for a linear layer
        return _linear
    # Its count of labels is hidden inside, and on a CPU an ignored label makes it write out of bounds.
    return _nll_loss if op.kind == "nll_loss" and op.attrs["reduction"] != "none" else None


def decomposed(graph: Graph, context: Context) -> Graph:
    if not any(map(_spelling, graph.ops)):
        return graph
    rewriter = context.rewriter(graph)
    for op in rewriter:
        if function := _spelling(op):
            rewriter.replace(op.result, rewriter.call(function, *op.args, **op.attrs))
        else:
            rewriter.keep(op)
    return rewriter.finish()


@register_pass("spell_out")
class Decompose(Pass):
    phase = "batch"
    provides = ("plain_ops",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        return decomposed(graph, context)

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        return self.apply(graph, context)
