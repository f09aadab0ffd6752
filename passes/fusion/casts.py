"""Casts between precisions: left to the kernel that makes or reads the tensor, or else done by one of their own."""

from autostrategy import kernels
from autostrategy.compiler.pass_manager import Context, register_pass
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.analysis import dce
from autostrategy.graph.dtypes import LOW_PRECISION

from .base import Facts, Fusion, is_dense, is_large
from .kernel import Kernel, kernel
from .patterns import is_precision_cast, region, unwidened

CAST = kernel("fused_cast", lambda op, out, x: kernels.casts.cast(out, x))


@register_pass("fuse_cast")
class FuseCast(Fusion):
    phase = "schedule"
    after = ("emulation",)

    def rewrite(self, graph: Graph, context: Context) -> Graph:
        if context.device != "cpu" or not any(map(is_precision_cast, graph.ops)):
            return graph
        _note_widened_products(graph, context)
        rewriter = context.rewriter(graph)
        for op in rewriter:
            args = tuple(unwidened(arg, op, graph) for arg in op.args) if isinstance(op.impl, Kernel) else op.args
            rewriter.keep(op, args=args) if args != op.args else rewriter.keep(op)
        return _without_casts(dce(rewriter.finish()), context)


def _note_widened_products(graph: Graph, context: Context) -> None:
    products = (op for op in graph.ops if op.primitive and op.primitive.flops and op.role == "forward")
    for dtype in sorted({op.inputs[0].dtype for op in products if op.inputs}.intersection(LOW_PRECISION)):
        if dtype != "bfloat16" or not kernels.onednn.has_bfloat16():
            context.note(f"this processor multiplies {dtype} as float32, so it saves memory and traffic, but no time")


def _without_casts(graph: Graph, context: Context) -> Graph:
    kept, casts = Facts(graph, context).returned | graph.sites, {}
    for op in graph.ops:
        if is_precision_cast(op) and op.args[0] not in kept and _is_written_for(op, graph):
            casts[op.args[0]] = op
    rewriter = context.rewriter(graph)
    for op in rewriter:
        if op.outs and op.outs[0] in casts:
            rewriter.keep(op, outs=(casts[op.outs[0]].result, *op.outs[1:]))
        elif not is_precision_cast(op):
            rewriter.keep(op)
        elif casts.get(op.args[0]) is not op:
            rewriter.emit(CAST, op.args, op.outs) if _needs_kernel(op, graph) else rewriter.keep(op)
    return rewriter.finish()


def _needs_kernel(cast: Op, graph: Graph) -> bool:
    is_alone = all(reader.primitive for reader in graph.users.get(cast.result, ()))
    return is_dense(cast.result) and (is_alone or is_large(cast.result))


def _is_written_for(cast: Op, graph: Graph) -> bool:
    """Whether a kernel makes the operand for this cast alone."""
    x: Value = cast.args[0]
    maker = graph.producers.get(x)
    if maker is None or not isinstance(maker.impl, Kernel) or maker.outs[0] is not x:
        return False
    return graph.users[x] == [cast] and region(maker) == region(cast)
