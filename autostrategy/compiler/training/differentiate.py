"""From the forward graph to forward and backward, with Paddle's gradient rule for each of its ops."""

from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import ModelError
from autostrategy.graph import Feed, Graph, Mesh, Meta, Op, Value
from autostrategy.graph.analysis import from_batch, given_gradients, requires_grad
from autostrategy.graph.ir import DETACH, flatten, map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.primitives.buckets import ACCUMULATE


def _seed(scale: Any, shape: list[int], dtype: str) -> Any:
    return scale.astype(dtype).reshape(shape) if shape else scale.astype(dtype)


def _input_gradient(grad: Any, weight: Any, is_turned: bool) -> Any:
    return paddle.matmul(grad, weight, transpose_y=not is_turned)


def _weight_gradient(grad: Any, x: Any, is_turned: bool) -> Any:
    factors = [each if each.ndim == 2 else each.flatten(0, -2) for each in ((grad, x) if is_turned else (x, grad))]
    return paddle.matmul(*factors, transpose_x=True)


def paddle_gradient(rewriter: Rewriter, op: Op, grads: Sequence[Value | None], wanted: Sequence[bool]) -> list[Any]:
    """Emit the gradient of one of Paddle's ops. The arguments and the result are those of a primitive's vjp."""
    operands = [arg for arg in flatten(op.args) if isinstance(arg, Value)]
    wanted = list(wanted[: len(operands)])
    if op.kind == "add":
        same = [want and v.is_static and v.shape == op.result.shape for v, want in zip(operands, wanted)]
        if any(same):
            rest = [want and not passes for want, passes in zip(wanted, same)]
            others = paddle_gradient(rewriter, op, grads, rest) if any(rest) else [None] * len(operands)
            return [grads[0] if passes else other for passes, other in zip(same, others)]
    actuals: list[Any] = [*operands, *op.results, *(grad for grad in grads if grad is not None)]
    if op.kind == "matmul" and sorted(wanted) == [False, True] and not op.result.is_static:
        # For an empty selection, Paddle's kernel fails unless it is asked for both gradients.
        x, y = operands
        if len(x.shape) < 2 or len(y.shape) != 2 or op.attrs["transpose_x"]:
            return paddle_gradient(rewriter, op, grads, [True, True])
        rule, other = (_input_gradient, y) if wanted[0] else (_weight_gradient, x)
        snippet = op_builder.call(rule, (grads[0], other, op.attrs["transpose_y"]), {})
        return rewriter.splice(snippet, [grads[0], other], like=[x if wanted[0] else y]) * 2
    if op.kind == "matmul" and sorted(wanted) == [False, True]:
        # A factor's gradient needs the other factor, but only its own shape.
        own = operands[wanted.index(True)]
        if own.is_static and len(operands[0].shape) > 1 and len(operands[1].shape) == 2:
            actuals[wanted.index(True)] = Meta(own.shape, own.dtype)
    return rewriter.splice(op_builder.gradient(op, grads, wanted), actuals, like=operands)


@register_pass("differentiate")
class Differentiate(Pass):
    phase = "differentiate"
    provides = ("gradients",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        rewriter = context.rewriter(graph)
        rewriter.ops += graph.ops
        if graph.training:
            _Backward(graph, rewriter)
        joint = rewriter.finish()
        rewriter = context.rewriter(joint)
        for op in rewriter:
            if op.impl is DETACH and isinstance(op.args[0], Value):
                rewriter.replace(op.result, op.args[0])
            else:
                rewriter.keep(op)
        return rewriter.finish()


class _Backward:
    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        self._graph, self._rewriter = graph, rewriter
        loss = graph.outputs["loss"].value
        self._on_path = requires_grad(graph)
        self._activations = from_batch(graph)
        rewriter.at(graph.producers.get(loss), role="backward", marks={})
        self._grads = {loss: rewriter.call(_seed, rewriter.feed(Feed("loss_scale")), loss.shape, loss.dtype)}
        for op in reversed(graph.ops):
            grads = [self._grads.pop(result, None) for result in op.results]
            if any(grad is not None for grad in grads):
                self._through(op, grads)

    def _through(self, op: Op, grads: list[Value | None]) -> None:
        served = given_gradients(op, self._on_path)
        inputs = [value in served and value in self._activations for value in op.inputs]
        weights = [value in served and value not in self._activations for value in op.inputs]
        rounds = [("backward", inputs), ("weight", weights)]
        if any(inputs) and not (op.primitive.splits if op.primitive else has(op, Trait.SPLITS_GRADIENTS)):
            rounds = [("backward", [a or b for a, b in zip(inputs, weights)])]
        rule = op.primitive.vjp if op.primitive else paddle_gradient
        if rule is None:
            raise ModelError(f"{op.source or 'the model'}: {op.kind}, from pass {op.origin!r}, has no gradient rule")
        for role, wanted in rounds:
            if any(wanted):
                self._rewriter.at(op, role=role)
                first = len(self._rewriter.ops)
                found = zip(op.inputs, wanted, rule(self._rewriter, op, grads, wanted))
                served_now = [(value, grad) for value, want, grad in found if want and grad is not None]
                typed = self._with_shardings(first, served_now)
                for value, grad in served_now:
                    self._add(op, value, typed.get(grad, grad))

    def _with_shardings(self, first: int, grads: list[tuple[Value, Value]]) -> dict[Value, Value]:
        """Rules give a gradient its value's type, but partial sums differ. Corrects the ops from `first` on."""
        ops = self._rewriter.ops
        typed = {
            grad: grad.like(sharding=value.sharding.of_gradient)
            for value, grad in grads
            if grad.sharding != value.sharding.of_gradient and any(grad in op.results for op in ops[first:])
        }

        def retyped(value: Value) -> Value:
            return typed.get(value, value)

        if typed:
            ops[first:] = [op.reading(retyped).replace(outs=map_args(op.outs, retyped)) for op in ops[first:]]
        return typed

    def _add(self, op: Op, value: Value, grad: Value) -> None:
        rewriter = self._rewriter
        rewriter.at(op, role="backward" if value in self._activations else "weight")
        if value in self._graph.names:
            if value.numel:  # an empty weight is in no bucket
                rewriter.emit(ACCUMULATE, [grad], into=self._graph.names[value])
        elif value in self._grads:
            like = value.like(sharding=value.sharding.of_gradient)
            snippet = op_builder.call(paddle.add, (grad, grad), {})
            (self._grads[value],) = rewriter.splice(snippet, [self._grads[value], grad], like=[like])
        else:
            self._grads[value] = grad
