"""Rewriting a graph for one rank's parts. It is right whatever was chosen: layouts that differ are converted."""

import re
from collections.abc import Iterable
from dataclasses import replace

from autostrategy.compiler.pass_manager import Context
from autostrategy.graph import Graph, Op, Primitive, Shard, Value
from autostrategy.graph.analysis import differentiable
from autostrategy.graph.annotation import ANNOTATION
from autostrategy.graph.ir import map_args
from autostrategy.graph.mesh import TENSOR
from autostrategy.graph.ops import operands, ports
from autostrategy.graph.primitives import collectives

from .layouts import PARTIAL, REPLICATE, SHARED, Layout, OpSharding, local_type
from .regions import Choices
from .rules import emit_local, has_rule, shardings_through


class Propagator:
    def __init__(self, choices: Choices, shared: Iterable[Value], context: Context, fuse_collectives: bool) -> None:
        """The gradients of the `shared` weights are summed in their buckets, once for each update.

        With `fuse_collectives`, a sum and the slice after it are one reduce-scatter, forward or backward.
        """
        self._choices, self._context, self._fuses = choices, context, fuse_collectives
        self._graph, self._parts = choices.graph, choices.parts
        self._rewriter = context.rewriter(self._graph)
        self._layouts: dict[Value, Layout] = {**choices.weights, **dict.fromkeys(shared, SHARED)}
        # Each of the graph's values, in the layouts in which this rank has it.
        self._held: dict[tuple[Value, Layout], Value] = {
            (weight, layout): local_type(weight, layout, self._parts) for weight, layout in self._layouts.items()
        }
        trained = [variable.value for variable in self._graph.variables.values() if variable.trainable]
        loss = self._graph.outputs["loss"].value if self._graph.training else None
        self._with_gradient = differentiable(self._graph.ops, trained, loss) if loss else set()

    def run(self) -> Graph:
        graph, rewriter = self._graph, self._rewriter
        variables = {
            name: replace(variable, value=self._as(variable.value, self._layout(variable.value)))
            for name, variable in graph.variables.items()
        }
        for op in rewriter:
            if op.impl is ANNOTATION:
                self._obey(op)
            else:
                self._emit(op, self._choices.shardings.get(op) or self._follow(op))
        outputs = {}
        for name, output in graph.outputs.items():
            rewriter.at(graph.producers.get(output.value))
            outputs[name] = output._replace(value=self._as(output.value, REPLICATE))
        return rewriter.finish(variables=variables, outputs=outputs)

    def _layout(self, value: Value) -> Layout:
        return self._layouts.get(value, REPLICATE)

    def _move(self, value: Value, layout: Layout) -> None:
        """Later ops start from `value` in this layout."""
        self._held[value, layout] = self._as(value, layout)
        self._layouts[value] = layout

    def _obey(self, op: Op) -> None:
        value, axis = op.args[0], self._choices.asked[op]
        if getattr(self._layout(value), "dim", None) != axis:
            self._move(value, REPLICATE if axis is None else Shard(axis))

    def _follow(self, op: Op) -> OpSharding:
        """Keep the split of an operand: a weight's before an activation's, and a large one's before a small one's."""
        batched = self._choices.batched
        split = [
            (port, value, layout)
            for port, value in enumerate(operands(op))
            if isinstance(value, Value) and isinstance(layout := self._layout(value), Shard)
        ]
        uneven = False
        for port, value, layout in sorted(split, key=lambda item: (item[1] in batched, -item[1].numel)):
            for sharding in shardings_through(op, port, layout, self._parts):
                if sharding is None or sharding.layouts[port] != layout:
                    uneven = True
                elif value not in batched or not self._sums_more_than(op, sharding, value):
                    return sharding
        if split and (uneven or not has_rule(op)):
            cause = f"does not divide evenly over {self._parts} ranks" if uneven else "has no tensor-parallel rule"
            place = op.source or re.sub(r"\.\d+", ".*", op.layer) or "the model"
            self._context.note(f"{place}: {op.kind} {cause}, so it runs replicated on gathered operands")
        return OpSharding(None, (REPLICATE,) * len(ports(op)))

    def _sums_more_than(self, op: Op, sharding: OpSharding, activation: Value) -> bool:
        """Whether gathering `activation` moves less than summing the gradient of a whole matrix would."""
        shared = (value for value, layout in zip(operands(op), sharding.layouts) if layout is SHARED)
        return any(value in self._with_gradient and value.numel > activation.numel for value in shared)

    def _emit(self, op: Op, sharding: OpSharding) -> None:
        count = len(operands(op))
        needed = iter([layout for arg, layout in zip(operands(op), sharding.layouts) if isinstance(arg, Value)])
        args = map_args(op.args, lambda value: self._as(value, next(needed)))
        if all(layout is REPLICATE for layout in sharding.layouts):
            self._rewriter.keep(op if args == op.args else op.replace(args=args))
            return
        layouts = {value: self._plain(value, layout) for value, layout in zip(op.results, sharding.layouts[count:])}
        outs = map_args(op.outs, lambda value: local_type(value, layouts[value], self._parts))
        seed = op.seed
        if seed and sharding.factor:  # ranks draw alike for a tensor that each holds whole
            feed = self._graph.feeds[seed]
            seed = self._rewriter.feed(feed._replace(axes=(*feed.axes, TENSOR)), seed.shape, seed.dtype)
        local = op.replace(args=args, outs=outs, seed=seed, origin=self._rewriter.origin)
        results = emit_local(self._rewriter, local, op, sharding.factor)
        for (value, layout), result in zip(layouts.items(), results):
            self._layouts[value], self._held[value, layout] = layout, result
            if layout is PARTIAL and value.numel and not self._stays_partial(value):
                self._move(value, self._summed_layout(value))

    def _stays_partial(self, value: Value) -> bool:
        return any(PARTIAL in self._choices.read_as(op, value) for op in self._graph.users.get(value, ()))

    def _summed_layout(self, value: Value) -> Layout:
        context, axis = self._context, len(value.shape) - 2
        if not context.mesh.sp or axis < 0 or value not in self._choices.batched or not value.is_static:
            return REPLICATE
        if value.shape[axis] % self._parts:
            context.note(f"{context.where('mesh.sp')}: a length that does not divide by {self._parts} stays whole")
            return REPLICATE
        return Shard(axis)

    def _plain(self, value: Value, layout: Layout) -> Layout:
        return REPLICATE if layout is SHARED and value not in self._with_gradient else layout

    def _as(self, value: Value, layout: Layout) -> Value:
        layout = self._plain(value, layout)
        if layout is REPLICATE and self._layout(value) is SHARED and value not in self._with_gradient:
            layout = SHARED
        if (value, layout) in self._held:
            return self._held[value, layout]
        if layout is REPLICATE and self._layout(value) is REPLICATE:
            return value
        primitive, source = self._conversion(self._layout(value), layout)
        result = local_type(value, layout, self._parts)
        collectives.reshard(self._rewriter, primitive, self._as(value, source), result, TENSOR)
        # Each reader of a weight converts it anew, or the result would have to cross pipeline stages.
        if value in self._choices.batched:
            self._held[value, layout] = result
        return result

    def _conversion(self, have: Layout, want: Layout) -> tuple[Primitive, Layout]:
        """The last op on the way from one layout to another, and the layout that it reads."""
        if want is REPLICATE and have is SHARED:
            return collectives.UNSHARE, have
        if want is REPLICATE:
            return collectives.ALL_REDUCE if have is PARTIAL else collectives.ALL_GATHER, have
        if want is PARTIAL:
            return collectives.ON_FIRST_RANK, REPLICATE
        if want is SHARED:
            fused = self._fuses and isinstance(have, Shard)
            return (collectives.GATHER_TO_SHARE, have) if fused else (collectives.SHARE, REPLICATE)
        fused = self._fuses and have is PARTIAL
        return (collectives.REDUCE_SCATTER, have) if fused else (collectives.TAKE_SLICE, REPLICATE)
