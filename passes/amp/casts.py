"""Giving each forward op a precision, and casting its operands to it."""

import math
from collections.abc import Collection
from typing import Any

import paddle

from autostrategy.backend.capture import op_builder
from autostrategy.backend.lower import retyping
from autostrategy.backend.lower.op_names import current_name
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.analysis import downstream, from_batch
from autostrategy.graph.ir import DETACH, flatten, map_args
from autostrategy.graph.ops import Trait, has, row_of
from autostrategy.graph.primitives.batch import BATCH_SUM
from autostrategy.graph.sharding import REPLICATED

from .lists import Lists

WIDE = "float32"
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 3.38e38)}


def cast(rewriter: Rewriter, arg: Value | Const, dtype: str, into: Value | None = None) -> Value:
    """Emit a cast that keeps the operand's sharding. With `into`, it defines that value."""
    snippet = op_builder.call(paddle.cast, (arg, dtype), {})
    rewriter.splice(snippet, [arg])
    result = into or Value(arg.shape, dtype, arg.sharding if isinstance(arg, Value) else REPLICATED)
    rewriter.ops[-1] = rewriter.ops[-1].replace(outs=(result,))
    return result


def low_ports(op: Op) -> tuple[int, int]:
    """How many of an op's first operands and results follow its precision."""
    return row_of(op).low_ports or (len(op.args), len(op.outs))


def held_wide(graph: Graph, lists: Lists) -> set[Op]:
    """The ops that keep the types that they were traced with."""
    exact = {value for value, feed in graph.feeds.items() if feed.kind != "batch" and value.is_float}
    held = set()
    for op in graph.ops:
        if (op.inputs and exact.issuperset(op.inputs)) or op.impl is BATCH_SUM:
            exact.update(op.results)
        types = {port.dtype for port in flatten((*op.args, *op.outs)) if isinstance(port, Value) and port.is_float}
        if op.impl is DETACH or has(op, Trait.ANY_TYPE):
            continue
        is_own = op.primitive or op.attrs.get("dtype") or types != {WIDE}
        # The shares and totals that weight a micro-batch's loss must not be rounded, whatever the lists say.
        if is_own or current_name(op.kind) in lists.black or not exact.isdisjoint(op.inputs):
            held.add(op)
    return held


class Casts:
    """`weights` are read in low precision, and `stored` gives the new values of those that are kept so."""

    def __init__(
        self,
        rewriter: Rewriter,
        dtype: str,
        lists: Lists,
        promote: bool,
        held: Collection[Op],
        weights: Collection[Value],
        stored: dict[Value, Value],
    ) -> None:
        self._rewriter, self._dtype, self._lists, self._promote = rewriter, dtype, lists, promote
        self._weights, self._now = weights, dict(stored)
        self._activations = from_batch(rewriter.graph)
        parameters = (variable.value for variable in rewriter.graph.variables.values() if variable.is_weight)
        self._of_weights = downstream(rewriter.graph.ops, parameters) - self._activations
        self._filled: set[Value] = set()
        self._copies: dict[tuple[Value, str], Value] = {}
        for op in rewriter.graph.ops:
            rewriter.at(op)
            if self._fills(op):
                self._filled.add(op.result)
            if has(op, Trait.ANY_TYPE):
                self._keep(op, op.reading(self._current).args, op.outs)
            elif op not in held and self._runs_low(op):
                self._lower(op)
            else:
                self._keep(op, map_args(op.args, lambda value: self._as(value, value.dtype)), op.outs)
        for output in rewriter.graph.outputs.values():
            rewriter.at(rewriter.graph.producers.get(output.value), marks={})
            rewriter.replace(output.value, self._as(output.value, output.value.dtype))

    def _current(self, value: Value) -> Value:
        return self._now.get(value, value)

    def _is_low(self, value: Value) -> bool:
        return value in self._weights or self._current(value).dtype == self._dtype

    def _runs_low(self, op: Op) -> bool:
        if current_name(op.kind) in self._lists.white or self._adds_bias(op):
            return True
        operands = [arg for arg in flatten(op.args[: low_ports(op)[0]]) if arg is not None and arg.dtype == WIDE]
        values = [arg for arg in operands if isinstance(arg, Value) and arg not in self._filled]
        numbers = (arg.value for arg in operands if isinstance(arg, Const) and not arg.on_host)
        wide = [value for value in values if not self._is_low(value)]
        if len(wide) == len(values) or not all(map(self._fits, numbers)):
            return False
        # A lone float32 number, such as a count or a loss, promotes in any case.
        return not wide if self._promote else all(value.numel > 1 or not value.is_static for value in wide)

    def _adds_bias(self, op: Op) -> bool:
        """A bias belongs to its linear or convolution layer, and does not promote the result."""
        product = self._rewriter.graph.producers.get(op.args[0]) if op.kind == "add" else None
        is_product = product is not None and current_name(product.kind) in self._lists.white
        return is_product and self._is_low(op.args[0]) and op.args[1] in self._of_weights

    def _fills(self, op: Op) -> bool:
        """A tensor made from one number, such as a causal mask, takes the type of what it meets, as a number does."""
        if op.kind == "full":
            return self._fits(op.attrs["value"])
        if op.kind == "full_like":
            return isinstance(op.args[1], Const) and self._fits(op.args[1].value)
        return has(op, Trait.KEEPS_FILL) and op.args[0] in self._filled

    def _fits(self, number: Any) -> bool:
        """In float16, a mask's -1e9 would be infinite and an epsilon of 1e-12 would be zero."""
        smallest, largest = _RANGES[self._dtype]
        return isinstance(number, float | int) and (abs(number) in (0, math.inf) or smallest <= abs(number) <= largest)

    def _lower(self, op: Op) -> None:
        operands, results = low_ports(op)
        low = map_args(op.args[:operands], lambda v: self._as(v, self._dtype if v.dtype == WIDE else v.dtype))
        rest = map_args(op.args[operands:], lambda value: self._as(value, value.dtype))
        outs = (*retyping.with_type(op.outs[:results], [WIDE], self._dtype), *op.outs[results:])
        self._keep(op, (*retyping.with_type(low, [WIDE], self._dtype), *rest), outs)

    def _keep(self, op: Op, args: tuple[Any, ...], outs: tuple[Any, ...]) -> None:
        changes = {} if (args, outs) == (op.args, op.outs) else {"args": args, "outs": outs}
        self._now.update(zip(op.results, self._rewriter.keep(op, **changes).results))

    def _as(self, value: Value, dtype: str) -> Value:
        if self._current(value).dtype == dtype:
            return self._current(value)
        # Each use of a weight gets its own cast, so that its gradients add up in float32, on any pipeline stage.
        if (value, dtype) not in self._copies or value not in self._activations:
            self._copies[value, dtype] = cast(self._rewriter, self._current(value), dtype)
        return self._copies[value, dtype]
