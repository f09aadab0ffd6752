"""Starting ops early, and waiting for them where they stood."""

from collections.abc import Mapping, Sequence

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.primitives.overlap import WAIT, started


def start_early(rewriter: Rewriter, after: Mapping[Op, Sequence[Op]]) -> Graph:
    """`after` gives for an op the later ones that start behind it. Each is a primitive with one result and a thread."""
    pending: dict[Op, Value] = {}
    for op in rewriter:
        if op in pending:
            rewriter.emit(WAIT, [pending[op]], op.outs, **({"bucket": op.bucket} if op.bucket else {}))
        else:
            rewriter.keep(op)
        for later in after.get(op, ()):
            pending[later] = later.result.like(pending=True)
            rewriter.emit(started(later.impl), later.args, [pending[later]], **later.attrs)
    return rewriter.finish()
