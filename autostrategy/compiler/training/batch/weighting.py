"""Weighting micro-batches so that their losses, and so their gradients, add up to the whole batch's.

The pass follows the graph forward and gives each value a counterpart that speaks of the whole batch. A sum over
the samples becomes a *part*, whose values add up over the micro-batches, and it stays one through linear ops. A sum
over the labels alone becomes the whole batch's total, so that it may divide. Whatever else looks across samples
stays *local* to its micro-batch, and is weighted by samples.
"""

from typing import Any

import paddle

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compiler.training.batch.decompose import decomposed
from autostrategy.compiler.training.batch.rows import Rows
from autostrategy.compiler.training.batch.totals import Totals
from autostrategy.graph import Const, Feed, Graph, Mesh, Op, Output, Value
from autostrategy.graph.analysis import downstream
from autostrategy.graph.ir import map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.primitives.python import EAGER_REGION


def _times(x: Any, factor: Any) -> Any:
    return x * factor.astype(x.dtype)


def _over(x: Any, divisor: Any) -> Any:
    return x / divisor.astype(x.dtype)


def _over_count(x: Any, count: Any, per: int) -> Any:
    return x * per / count.astype(x.dtype)


def _less_bias(x: Any, share: Any, bias: float) -> Any:
    return x + (share.astype(x.dtype) - 1) * bias


class _Weighting:
    def __init__(self, graph: Graph, rows: Rows, rewriter: Rewriter) -> None:
        self.rows, self.rewriter = rows, rewriter
        self.totals = Totals(graph, rewriter)
        self.share = rewriter.feed(Feed("share"))
        self.whole: dict[Value, Value] = {}
        self.parts: set[Value] = set()
        self.local: dict[Value, Op] = {}  # each with the op that made it so
        self.inexact: dict[Value, Op] = {}
        for op in rewriter:
            rewriter.keep(op)
            self._follow(op)

    def _follow(self, op: Op) -> None:
        cause = next((self.inexact[v] for v in op.inputs if v in self.inexact), None)
        cause = cause or (op if not self.rows.crossed.isdisjoint(op.results) else None)
        reads_rows = any(value in self.rows for value in op.inputs)
        apart = [value for value in op.inputs if value in self.parts or value in self.local]
        untouched = self.whole.keys().isdisjoint(op.inputs)
        in_prelude = untouched and not apart and self.totals.admit(op)
        if op.impl is EAGER_REGION:
            self._through_region(op, cause if cause is not op else None)
        if op.effect or not op.results:
            return
        if op.result not in self.rows and not self.rows.ragged.isdisjoint(op.inputs):
            self.local.update(dict.fromkeys(op.results, op))
        elif op.result in self.rows:
            cause = cause or next((self.local.get(value, op) for value in apart if value.is_float), None)
            self._carry(op)
            self.local.update({value: op for value in op.results if value not in self.rows})
        elif reads_rows:
            if apart or not self._reduce(op, in_prelude):
                self.local.update(dict.fromkeys(op.results, op))
        elif not apart:
            self._carry(op)
        elif self._linear(op):
            cause = cause or next((self.local[value] for value in apart if value in self.local), None)
        else:
            self.local.update(dict.fromkeys(op.results, self.local.get(apart[0], op)))
        if cause:
            self.inexact.update(dict.fromkeys(op.results, cause))

    def _through_region(self, op: Op, cause: Op | None) -> None:
        """What a region makes of the samples is taken for a mean over them."""
        self.local.update({value: op for value in op.outs[0] if value not in self.rows})
        if cause:
            self.inexact.update(dict.fromkeys(op.results, cause))

    def _copy(self, op: Op, args: tuple[Any, ...] | None = None) -> Op:
        """`op` on the whole batch's values."""
        args = args or map_args(op.args, lambda v: v if v in self.parts else self.whole.get(v, v))
        return op if args == op.args else self.rewriter.keep(op, args=args, outs=map_args(op.outs, Value.like))

    def _carry(self, op: Op, args: tuple[Any, ...] | None = None) -> None:
        copy = self._copy(op, args)
        if op in self.rows.power:
            resize = _times if self.rows.power[op] < 0 else _over
            self.whole[op.result] = self.rewriter.call(resize, copy.result, self.share)
        elif copy is not op:
            self.whole.update(zip(op.results, copy.results))

    def _reduce(self, op: Op, in_prelude: bool) -> bool:
        """Handle an op that takes the rows away, if it is a sum or a mean."""
        call, averages = self.rewriter.call, has(op, Trait.AVERAGES)
        if averages and not op.args[0].is_static:
            like = self.totals.shaped_like(op.args[0])
            if like is None:
                return False
            count = self.totals.of(self.totals.prelude.call(paddle.numel, like))
            axes = op.args[1].value if op.kind == "mean" and op.args[1].value != () else None
            rows = self.whole.get(op.args[0], op.args[0])
            total = call(paddle.sum, rows, axes, keepdim=op.attrs.get("keepdim", False))
            part = call(_over_count, total, count, op.result.numel)
        elif not averages and not has(op, Trait.SUMS):
            return False
        elif in_prelude:
            prelude = self.totals.prelude
            counted = prelude.call(_times, op.result, prelude.feed(Feed("share"))) if averages else op.result
            self.whole[op.result] = self.totals.of(counted)
            return True
        else:
            part = self._copy(op).result
            part = call(_times, part, self.share) if averages else part
        self.whole[op.result] = part
        self.parts.add(op.result)
        return True

    def _linear(self, op: Op) -> bool:
        """Handle an op on parts, if its results add up as they do."""
        parts = [value for value in op.inputs if value in self.parts]
        if not parts or len(op.results) != 1:
            return False
        args = map_args(op.args, lambda value: self.whole.get(value, value))
        alone = len(parts) == 1 and self.local.keys().isdisjoint(op.inputs)
        if has(op, Trait.ADDITIVE) and op.result.is_float:
            listed = isinstance(op.args[0], tuple)
            terms = tuple(map(self.as_part, op.args[0] if listed else op.args))
            args = (terms, *op.args[1:]) if listed else terms
        elif op.kind == "where" and op.args[0] not in self.local and op.args[0] not in self.parts:
            args = (args[0], *map(self.as_part, op.args[1:]))
        elif op.kind in ("scale", "cast", "divide"):
            if not alone or op.args[0] is not parts[0] or not op.result.is_float:
                return False
        elif not alone or not has(op, Trait.LINEAR):
            return False
        self._carry(op, args)
        if op.kind == "scale" and (bias := op.attrs["bias"]):
            bias *= 1 if op.attrs["bias_after_scale"] else op.args[1].value
            self.whole[op.result] = self.rewriter.call(
                _less_bias, self.whole.get(op.result, op.result), self.share, bias
            )
        self.parts.add(op.result)
        return True

    def as_part(self, arg: Value | Const) -> Value:
        value = self.whole.get(arg, arg) if isinstance(arg, Value) else arg
        return value if arg in self.parts else self.rewriter.call(_times, value, self.share)  # type: ignore[return-value]

    def output(self, value: Value, is_loss: bool) -> Output:
        if value in self.rows and not is_loss:
            return Output(self.whole.get(value, value), "rows", self.rows.axis[value])
        if value in self.parts or is_loss or (value in self.local and value.is_float):
            return Output(self.as_part(value), "sum")
        return Output(self.whole.get(value, value))


@register_pass("split_batch")
class SplitBatch(Pass):
    phase = "batch"
    after = ("plain_ops",)
    provides = ("weighted_loss",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        if context.doubled is None:
            return graph
        doubled = context.doubled()
        rows = Rows(graph, doubled and decomposed(doubled, context))
        rewriter = context.rewriter(graph)
        weighting = _Weighting(graph, rows, rewriter)
        outputs, mixes = {}, False
        for name, (value, _, _) in graph.outputs.items():
            rewriter.at(graph.producers.get(value))
            outputs[name] = weighting.output(value, name == "loss")
            cause = weighting.inexact.get(value) or (weighting.local.get(value) if name == "loss" else None)
            if cause is not None:
                mixes = mixes or name == "loss"
                context.note(
                    f"{cause.source or 'the model'}: {cause.kind} looks across the samples of a batch in a way "
                    "that is not a sum or a mean, so it sees one micro-batch at a time; they are weighted by "
                    "their samples, and the result can differ from one device's"
                )
        for op in rows.guessed:
            context.note(
                f"{op.source or 'the loss'}: a sum is divided by the declared batch size, which is taken to be a "
                "mean over the whole batch; declare the batch dimension as -1 to leave no doubt"
            )
        result = rewriter.finish(outputs=outputs, prelude=weighting.totals.finish())
        weighted = downstream(result.ops, (value for value, feed in result.feeds.items() if feed.kind != "batch"))
        means = {
            n: out._replace(combine="mean")
            for n, out in outputs.items()
            if out.combine == "sum" and out.value in weighted
        }
        return result.replace(outputs=outputs | means, mixes_samples=mixes)
