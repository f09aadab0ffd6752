"""An LSTM as one product for the inputs of all steps, and a kernel for each direction's recurrence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle

from autostrategy import kernels
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value

from .base import Facts, Fusion, is_dense
from .kernel import kernel


def _calling(function: str) -> Any:
    return lambda op, *given, **options: getattr(kernels.lstm, function)(*given, op.attrs["reverse"], **options)


def _vjp(rewriter: Rewriter, op: Op, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The last cell state has a gradient of its own."""
    (given, hidden, cell, w), (y, _, cells, gates) = op.args, op.outs
    outs = [given.like(), hidden.like(), cell.like()]
    rewriter.emit(_LSTM_GRAD, [cells, gates, cell, w, *grads[:2]], outs, **op.attrs)
    return [
        *outs,
        rewriter.emit(_WEIGHT_GRAD, [outs[0], y, hidden], [w.like()], **op.attrs).result if wanted[3] else None,
    ]


def _flops(op: Op) -> float:
    """Of the first two operands of each of these ops, one is the gates and the other as wide as the state."""
    gates, state = sorted(op.args[:2], key=lambda value: -value.shape[-1])
    return 2.0 * gates.numel * state.shape[-1]


_LSTM = replace(kernel("lstm", _calling("lstm"), flops=_flops), vjp=_vjp)
_LSTM_GRAD = kernel("lstm_grad", _calling("lstm_grad"), flops=_flops)
_WEIGHT_GRAD = kernel("lstm_weight_grad", _calling("lstm_weight_grad"), adds=True, flops=_flops)


def _input_gates(x: Any, w: Any, bias: Any, other_bias: Any) -> Any:
    return paddle.matmul(x, w, transpose_y=True) + (bias + other_bias)


def _row(x: Any, index: int) -> Any:
    return x[index]


def _is_fusable(op: Op, read: set[Value]) -> bool:
    if op.kind != "rnn" or op.attrs["mode"] != "LSTM" or op.args[3] is not None:
        return False
    drops = op.attrs["dropout_prob"] and op.attrs["num_layers"] > 1 and not op.attrs["is_test"]
    x, states, weights = op.args[:3]
    return not drops and is_dense(x, *states, *weights) and read.isdisjoint((op.outs[1], op.outs[3]))


def _write_out(op: Op, rewriter: Rewriter) -> None:
    x, states, weights = op.args[:3]
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    directions, last = 1 + op.attrs["is_bidirec"], []
    for layer in range(op.attrs["num_layers"]):
        results = []
        for index in range(layer * directions, (layer + 1) * directions):
            reverse = index > layer * directions
            given = rewriter.call(_input_gates, x, matrices[2 * index], *biases[2 * index : 2 * index + 2])
            hidden, cell = (rewriter.call(_row, state, index) for state in states)
            y = Value((*x.shape[:2], hidden.shape[1]), x.dtype)
            outs = [y, cell.like(), y.like(dtype="float32"), given.like(dtype="float32")]
            rewriter.emit(_LSTM, [given, hidden, cell, matrices[2 * index + 1]], outs, reverse=reverse)
            results.append(y)
            last.append((rewriter.call(_row, y, 0 if reverse else -1), outs[1]))
        x = rewriter.call(paddle.concat, results, 2) if directions > 1 else results[0]
    rewriter.replace(op.outs[0], x)
    for old, new in zip(op.outs[2], zip(*last)):
        rewriter.replace(old, rewriter.call(paddle.stack, list(new)))


@register_pass("fuse_lstm")
class FuseLstm(Fusion):
    after = ("constants",)
    provides = ("fused_lstm",)

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        read = {*graph.users, *Facts(graph, context).returned}
        if context.device != "cpu" or not any(_is_fusable(op, read) for op in graph.ops):
            return graph
        rewriter = context.rewriter(graph)
        for op in rewriter:
            _write_out(op, rewriter) if _is_fusable(op, read) else rewriter.keep(op)
        return rewriter.finish()
