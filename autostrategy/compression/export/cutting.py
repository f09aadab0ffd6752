"""Rewriting a forward graph to compute only its live features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compression.export.liveness import Cut, Liveness
from autostrategy.compression.export.storage import Store
from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.ir import map_args
from autostrategy.graph.ops import Trait, has
from autostrategy.graph.ops.rules import axes_of, is_depthwise


def cut_array(array: np.ndarray, cut: Cut) -> np.ndarray:
    for axis, keep in cut.items():
        array = np.compress(keep, array, axis)
    return array


class Cutter:
    """Where an op wants other positions than its operand holds, they are gathered, with zeros for the missing."""

    def __init__(self, rewriter: Rewriter, store: Store, live: Liveness, weights: Mapping[Value, Value]) -> None:
        self._rewriter, self._store, self._live = rewriter, store, live
        self._held = dict(weights)
        self._fetched: dict[Any, Value] = {}

    def rewritten(self) -> Graph:
        graph = self._rewriter.graph
        for op in graph.ops:
            self._rewriter.at(op)
            self._held.update(zip(op.results, self._emit(op)))
        outputs = {name: out._replace(value=self._fetch(out.value, {})) for name, out in graph.outputs.items()}
        return self._rewriter.finish(outputs=outputs, variables=self._store.variables)

    def _fetch(self, value: Value, wanted: Cut) -> Value:
        held, cut = self._held.get(value, value), self._live.gives.get(value, {})
        for axis in sorted({*cut, *wanted}):
            has, wants = (each.get(axis, np.ones(value.shape[axis], bool)) for each in (cut, wanted))
            if (has != wants).any():
                key = held, axis, wants.tobytes()
                if key not in self._fetched:
                    places = np.where(has, has.cumsum() - 1, has.sum())[wants]
                    padded = held if has[wants].all() else self._rewriter.call(_with_zero_slice, held, axis)
                    self._fetched[key] = self._store.gathered(padded, places, axis)
                held = self._fetched[key]
        return held

    def _emit(self, op: Op) -> Sequence[Value]:
        call, reads = self._rewriter.call, self._live.reads[op]
        if has(op, Trait.GIVES_SHAPE) and op.inputs:
            x = op.inputs[0]
            if self._live.gives.get(x):
                return [call(_shape, self._held[x], x.shape, op.result.dtype)]
        inputs = [self._fetch(value, cut) for value, cut in zip(op.inputs, reads)]
        results = [value.like(shape=_cut_shape(value, self._live.gives[value])) for value in op.results]
        feeding, giving = iter(inputs), iter(results)
        new = op.replace(
            args=map_args(op.args, lambda _: next(feeding)), outs=map_args(op.outs, lambda _: next(giving))
        )
        if any(reads) and op.kind.startswith("split") and (axis := axes_of(op, -1)[0]) in reads[0]:
            parts = call(paddle.split, inputs[0], [part.shape[axis] for part in results], axis)
            return parts if isinstance(parts, list) else [parts]
        if any(reads) and op.kind.startswith("reshape"):
            new = new.replace(args=(inputs[0], self._target(new.args[1], new.result.shape)))
        if any(reads) and is_depthwise(op):
            names = ("strides", "paddings", "padding_algorithm", "dilations", "data_format")
            return [call(_depthwise, *inputs, *(op.attrs[name] for name in names))]
        return self._rewriter.keep(new).results

    def _target(self, old: Any, shape: tuple[int, ...]) -> Any:
        """A reshape's operand, with the open sizes of the old one."""
        if shape.count(-1) > 1 and not isinstance(old, Const):
            return self._rewriter.call(_sizes, old, shape)
        if shape.count(-1) > 1:
            shape = tuple(before if size < 0 else size for before, size in zip(old.value, shape))
        return Const(shape, shape=(len(shape),))


def _cut_shape(value: Value, cut: Cut) -> tuple[int, ...]:
    return tuple(int(cut[axis].sum()) if axis in cut else size for axis, size in enumerate(value.shape))


def _with_zero_slice(x: Any, axis: int) -> Any:
    return paddle.concat([x, paddle.zeros_like(paddle.slice(x, [axis], [0], [1]))], axis)


def _sizes(found: Any, known: Sequence[int]) -> Any:
    sizes = [
        found[axis].reshape([1]).astype("int64") if size < 0 else paddle.full([1], size, "int64")
        for axis, size in enumerate(known)
    ]
    return paddle.concat(sizes)


def _shape(x: Any, uncut: Sequence[int], dtype: str) -> Any:
    return _sizes(paddle.shape(x), uncut).astype(dtype)


def _depthwise(x: Any, weight: Any, strides: Any, paddings: Any, algorithm: str, dilations: Any, layout: str) -> Any:
    padding = paddings if algorithm == "EXPLICIT" else algorithm
    return paddle.nn.functional.conv2d(x, weight, None, strides, padding, dilations, weight.shape[0], layout)
