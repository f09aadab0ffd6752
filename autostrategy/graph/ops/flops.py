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
    """Its gradient computes the scores again. The kernels skip what a causal mask hides.

    What they skip for masks and lengths that come with the batch is not known, and counts.
    """
    is_packed = "qkvpacked" in op.kind
    q, k, v = [op.args[0].shape] * 3 if is_packed else (arg.shape for arg in op.args[:3])
    rows = abs(math.prod(q[:-1])) * ((q[-3] - 2) / q[-3] if is_packed else 1)
    if len(q) - is_packed == 4:
        queries, keys = abs(q[1]), abs(k[1])
    else:  # the sequences lie end to end, and the last operands give the length of the longest
        queries, keys = (min(getattr(arg, "value", math.inf), abs(x[0])) for arg, x in zip(op.args[-2:], (q, k)))
    seen = keys - (min(queries, keys) - 1) / 2 if op.attrs.get("causal") else keys
    return 2.0 * rows * seen * (3 * q[-1] + 2 * v[-1] if _is_gradient(op) else q[-1] + v[-1])


def rnn(op: Op) -> float:
    steps = abs(math.prod(op.args[0].shape[:2]))
    return 2.0 * (1 + _is_gradient(op)) * steps * sum(math.prod(weight.shape) for weight in op.args[2])
