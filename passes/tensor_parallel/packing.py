"""Attention on a packed [..., groups + 2, key heads, dim] with several groups of queries.

The kernel flattens the groups, and gives each key head a run of the result, so no axis of the packed tensor follows
the heads. While the graph is split the op reads queries, keys and values apart, and each rank then packs its own.
"""

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.compiler.pass_manager import Context
from autostrategy.graph import Graph, Op, Value

_UNPACKED = {"flash_attn_qkvpacked": "flash_attn", "flash_attn_varlen_qkvpacked": "flash_attn_unpadded"}
_PACKED = "_packed"  # the attribute that keeps the kind of the real op


def is_grouped(op: Op) -> bool:
    return op.kind in _UNPACKED and op.args[0].shape[-3] > 3


def unpacked(op: Op, q: Value, k: Value, v: Value) -> Op:
    """A stand-in that has the factors of the op's unpacked kin. It cannot run until `repack` has replaced it."""
    return op.replace(kind=_UNPACKED[op.kind], args=(q, k, v, *op.args[1:]), attrs={**op.attrs, _PACKED: op.kind})


def repack(graph: Graph, context: Context) -> Graph:
    if not any(_PACKED in op.attrs for op in graph.ops):
        return graph
    rewriter = context.rewriter(graph)
    for op in rewriter:
        if _PACKED not in op.attrs:
            rewriter.keep(op)
            continue
        (q, k, v), attrs = op.args[:3], dict(op.attrs)
        joined = rewriter.call(paddle.concat, [q, k, v], len(q.shape) - 2)
        packed = q.like(shape=(*k.shape[:-2], q.shape[-2] // k.shape[-2] + 2, *k.shape[-2:]))
        (qkv,) = rewriter.splice(op_builder.call(paddle.reshape, (joined, packed.shape), {}), [joined], like=[packed])
        rewriter.keep(op, kind=attrs.pop(_PACKED), args=(qkv, *op.args[3:]), attrs=attrs)
    return rewriter.finish()
