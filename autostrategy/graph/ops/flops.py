"""The multiplies and adds of the ops that have many. Each rule serves an op and its gradient."""

import math

from autostrategy.graph.ir import Op


def _is_gradient(op: Op) -> bool:
    return op.kind.endswith("_grad")


def _products(op: Op, depth: int, of_input: bool = False) -> float:
    """`depth` pairs of numbers go into each element of the forward op's result, or come from each of its input."""
    counted = op.args[0] if of_input else op.args[2] if _is_gradient(op) else op.result
    return 2.0 * (len(op.results) if _is_gradient(op) else 1) * abs(math.prod(counted.shape) * depth)


def matmul(op: Op) -> float:
    shape = op.args[0].shape
    return _products(op, shape[-2] if op.attrs.get("transpose_x") and len(shape) > 1 else shape[-1])


def convolution(op: Op) -> float:
    return _products(op, math.prod(op.args[1].shape[1:]), of_input="transpose" in op.kind)


def linear(op: Op) -> float:
    x, weight = op.args[:2]
    products = sum(out is not None for out in op.outs[:2]) if _is_gradient(op) else 1
    return 2.0 * products * abs(math.prod(x.shape[:-1])) * math.prod(weight.shape)


def attention(op: Op) -> float:
    """Its gradient computes the scores again."""
    q, k = op.args[:2]
    return (10.0 if _is_gradient(op) else 4.0) * abs(math.prod(q.shape) * k.shape[1])


def rnn(op: Op) -> float:
    steps = abs(math.prod(op.args[0].shape[:2]))
    return 2.0 * (1 + _is_gradient(op)) * steps * sum(math.prod(weight.shape) for weight in op.args[2])
