"""Sending rows to the ranks that hold their experts, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value
from autostrategy.graph.mesh import EXPERT
from autostrategy.runtime.context import ExecutionContext


class Routes:
    """How many rows each rank has for each expert.

    A rank that has none sends a spare row, whose gradient is zero, so no kernel or collective meets an empty tensor.
    """

    def __init__(self, ctx: ExecutionContext, shapes: list[list[int]], order: np.ndarray | None = None) -> None:
        """`shapes` are each expert's, without the features. If all rows lie in one tensor, `order` sorts them.

        Its last places may be of rows that go to no expert.
        """
        self.group, self.shapes = ctx.group(EXPERT), shapes
        self.own = [int(np.prod(shape)) for shape in shapes]
        counts = np.maximum(self.group.exchange(self.own, "the count of each expert's tokens"), 1)
        self.counts = counts.reshape(self.group.size, self.group.size, -1)  # by sender, holder and the holder's expert
        self.order = None if order is None else tensors.from_numpy(order)
        self.inverse = None if order is None else tensors.from_numpy(order.argsort())
        self.dropped = 0 if order is None else len(order) - sum(self.own)

    def to_experts(self, given: Sequence[Tensor], width: int, dtype: str, spare: float) -> list[Tensor]:
        if self.order is not None:
            given = _cut(tensors.take(given[0].reshape([-1, width]), self.order), self.own, width)
        filler = tensors.full([width], spare, dtype)
        flat = paddle.concat([rows.reshape([-1]) if count else filler for rows, count in zip(given, self.own)])
        mine = self.counts[:, self.group.rank]
        parts = _cut(
            self.group.all_to_all(flat, self.counts.sum(2) * width, "the tokens for experts"), mine.ravel(), width
        )
        return [paddle.concat(parts[expert :: mine.shape[1]]) for expert in range(mine.shape[1])]

    def to_tokens(self, given: Sequence[Tensor], width: int) -> list[Tensor]:
        mine = self.counts[:, self.group.rank]
        by_expert = [_cut(rows, counts, width) for rows, counts in zip(given, mine.T)]
        flat = paddle.concat([part for parts in zip(*by_expert) for part in parts])
        flat = self.group.all_to_all(flat, self.counts.sum(2).T * width, "the results of experts")
        parts = _cut(flat, self.counts[self.group.rank].ravel(), width)
        if self.inverse is None:
            return [tensors.window(part, 0, count * width) for part, count in zip(parts, self.own)]
        zeros = [tensors.full([self.dropped * width], 0, tensors.dtype_name(flat.dtype))] if self.dropped else []
        real = paddle.concat([*(part for part, count in zip(parts, self.own) if count), *zeros])
        return [tensors.take(real.reshape([-1, width]), self.inverse)]


def _cut(rows: Tensor, counts: Any, width: int) -> list[Tensor]:
    """Flat views of so many rows each."""
    flat, ends = rows.reshape([-1]), np.cumsum([0, *counts]) * width
    return [tensors.window(flat, start, stop) for start, stop in pairwise(ends.tolist())]


def _count_rows(ctx: ExecutionContext, op: Op, given: Sequence[Tensor]) -> Routes:
    return Routes(ctx, [rows.shape[-1 - op.attrs["_depth"] : -1] for rows in given])


def _count_choices(ctx: ExecutionContext, op: Op, indices: Tensor) -> Routes:
    chosen, experts = tensors.to_numpy(indices).ravel(), op.attrs["experts"]
    chosen = np.where((chosen < 0) | (chosen >= experts), experts, chosen)
    counts = np.bincount(chosen, minlength=experts)[:experts]
    return Routes(ctx, [[count] for count in counts.tolist()], chosen.argsort(kind="stable"))


def _all_to_all(ctx: ExecutionContext, op: Op, given: Sequence[Tensor | None], routes: Routes) -> list[Tensor]:
    width, dtype, is_leaving = op.result.shape[-1], op.result.dtype, op.attrs["to"] == "experts"
    arriving = routes.counts[:, routes.group.rank].sum(0).tolist()
    at_home = routes.own if routes.order is None else [sum(routes.own) + routes.dropped]
    given = [
        tensors.full([count, width], 0, dtype) if rows is None or ctx.is_lost else rows
        for rows, count in zip(given, at_home if is_leaving else arriving)
    ]
    if is_leaving:
        if any(int(np.prod(rows.shape)) != count * width for rows, count in zip(given, at_home)):
            raise ModelError(f"{op.source or 'the model'}: an expert's inputs differ in their rows; expand them first")
        found, leads = routes.to_experts(given, width, dtype, op.attrs["_spare"]), [[count] for count in arriving]
    else:
        found, leads = routes.to_tokens(given, width), routes.shapes
    return [
        rows.reshape(value.shape if value.is_static else [*[1] * (len(value.shape) - len(lead) - 1), *lead, width])
        if 0 not in lead or value.is_static
        else tensors.empty([*[1] * (len(value.shape) - len(lead) - 1), *lead, width], dtype)
        for rows, value, lead in zip(found, op.results, leads)
    ]


def _way_back(rewriter: Rewriter, op: Op, grads: Sequence[Value | None], wanted: Sequence[bool]) -> list[Any]:
    (given, routes), (own, others) = op.args, op.attrs["_rows"]
    to = "tokens" if op.attrs["to"] == "experts" else "experts"
    attrs = {**op.attrs, "to": to, "_spare": 0.0, "_rows": (others, own), "_expected": others}
    return [*rewriter.emit(ALL_TO_ALL, [tuple(grads), routes], [tuple(v.like() for v in given)], **attrs).results, None]


def _sent(op: Op, graph: Graph, mesh: Mesh) -> float:
    return sum(value.nbytes for value in op.results) * (mesh.ep - 1) / mesh.ep


def _counts_sent(op: Op, graph: Graph, mesh: Mesh) -> float:
    return 8 * op.attrs["experts"] * (mesh.ep - 1)


def _note_used(ctx: ExecutionContext, op: Op, routes: Routes) -> tuple[()]:
    if ctx.trial and ctx.micro_batch.real:
        ctx.trial.with_gradient.update(
            n for names, count in zip(op.attrs["_weights"], routes.own) if count for n in names
        )
    return ()


COUNT_ROWS = Primitive("count_rows", _count_rows, sent=_counts_sent, touched=lambda *_: 0)
COUNT_CHOICES = Primitive("count_choices", _count_choices, sent=_counts_sent)
# all_to_all(rows, routes): from a tensor for each expert to one for each of this rank's, or back.
ALL_TO_ALL: Primitive = Primitive("all_to_all", _all_to_all, _way_back, sent=_sent, pairwise=True)
# The model skips an expert that has no tokens, which then gets no gradient and is left alone by the optimizer.
NOTE_USED = Primitive("note_used_experts", _note_used, effect=True)
