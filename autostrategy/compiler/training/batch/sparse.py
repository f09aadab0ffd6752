"""What eager Paddle's sparse gradients mean for an update. Ours are dense, so the rows that they have are recorded."""

from typing import Any

import paddle

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.graph import Graph, Mesh, Value
from autostrategy.graph.analysis import requires_grad
from autostrategy.graph.primitives.optimizer import RECORD_ROWS


def _look_up(ids: Any, table: Any, padding: int) -> Any:
    """Zeros for the padding id. Its row gets a gradient all the same, as it does from Paddle's sparse kernel."""
    rows = paddle.nn.functional.embedding(ids, table)
    return rows - paddle.where((ids == padding).unsqueeze(-1), rows, paddle.zeros_like(rows)).detach()


@register_pass("sparse_gradients")
class SparseGradients(Pass):
    phase = "batch"
    after = ("weighted_loss",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        lookups = {op for op in graph.ops if op.kind == "embedding" and op.attrs.get("sparse")}
        on_path = requires_grad(graph) if lookups else set()
        lookups = {op for op in lookups if op.result in on_path}
        if not lookups:
            return graph

        def is_sparse(table: Value) -> bool:
            """Any other use, such as a tied head, makes the sum of the gradients dense."""
            uses = (op for op in graph.users[table] if not on_path.isdisjoint(op.results))
            return table in graph.names and lookups.issuperset(uses)

        takes_rows = context.optimizer is not None and context.optimizer.takes_rows
        rewriter = context.rewriter(graph)
        for original, op in zip(graph.ops, rewriter):
            if original in lookups and op.attrs["padding_idx"] >= 0:
                rewriter.replace(op.result, rewriter.call(_look_up, *op.args, op.attrs["padding_idx"]))
            else:
                rewriter.keep(op)
            if original in lookups and takes_rows and is_sparse(original.args[1]):
                rewriter.emit(RECORD_ROWS, op.args[:1], table=graph.names[original.args[1]])
        return rewriter.finish()
