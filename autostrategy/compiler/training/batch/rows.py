"""Which values have a row per sample, and which constants are really the batch size.

Both show when the graph is laid beside the one that is traced for twice the samples.
"""

import difflib
import math

from autostrategy.compiler.training.batch.mixing import Mixing
from autostrategy.graph import Const, Graph, Op, Value
from autostrategy.graph.ops import Trait, has


class Rows:
    def __init__(self, graph: Graph, doubled: Graph | None) -> None:
        self.axis: dict[Value, int] = {}  # -1 where a single sample's dimension was squeezed away
        self.crossed: set[Value] = set()  # it relates samples: by its size, or by working along them
        self.power: dict[Op, int] = {}  # the op multiplies by the batch size to this power
        self.guessed: list[Op] = []
        self.ragged: set[Value] = set()  # feeds of which each sample has its own
        self._graph = graph
        twins = _twins(graph, doubled) if doubled else {}
        wider = {feed: value for value, feed in doubled.feeds.items()} if doubled else {}
        samples = next((value.shape[0] for value in graph.feeds if value.shape), 1)
        for value, feed in graph.feeds.items():
            if value.shape[:1] == (-1,):
                self.ragged.add(value)
            elif feed in wider:
                self._compare(value, wider[feed])
            elif value.shape[:1] == (samples,):
                self.axis[value] = 0
        mixes = Mixing(self.axis, next((value.shape[0] for value in self.axis), samples))
        for op in graph.ops:
            if op.kind == "concat" and len({*op.inputs}) == samples and self.ragged.issuperset(op.inputs):
                self.axis[op.result] = 0  # all samples' rows, which count as those of a selection do
            elif op in twins:
                for value, twin in zip(op.results, twins[op].results):
                    self._compare(value, twin)
                self._compare_constants(op, twins[op])
            elif any(value in self.axis for value in op.inputs):
                self.axis.update({value: 0 for value in op.results if _keeps_rows(op, value)})
            elif not doubled:
                self._guess_constant(op, samples)
            if any(value in self.axis for value in op.inputs):
                self.axis.update({value: value.shape.index(-1) for value in op.results if not value.is_static})
            if mixes(op):
                self.crossed.update(op.results)
        if doubled and samples > 1 and not len(twins) == len(graph.ops) == len(doubled.ops):
            # The model's Python takes another course for another batch size.
            self.crossed.update(next((op for op in graph.ops if op not in twins), graph.ops[-1]).results)

    def __contains__(self, value: object) -> bool:
        return value in self.axis

    def _compare(self, value: Value, twin: Value) -> None:
        if value.shape == twin.shape:
            return
        if len(value.shape) != len(twin.shape):
            self.axis[value] = -1
        else:
            self.axis[value] = next(axis for axis, (a, b) in enumerate(zip(value.shape, twin.shape)) if a != b)
        if twin.numel != 2 * value.numel and value.is_static:
            self.crossed.add(value)

    def _compare_constants(self, op: Op, twin: Op) -> None:
        """A number in proportion to the batch size, or to its inverse, can be corrected. Any other is reported."""
        if not has(op, Trait.ARITHMETIC) or not op.result.is_float:
            return
        if op.attrs != twin.attrs:
            self.crossed.update(op.results)
        for position, (own, other) in enumerate(zip(op.args, twin.args)):
            if isinstance(own, Const) and isinstance(other, Const) and own.value != other.value:
                ratio = other.value / own.value if own.value else 0.0  # type: ignore[operator]
                power = next((power for power in (1, -1) if math.isclose(ratio, 2.0**power, rel_tol=1e-5)), 0)
                if power and op.kind in ("scale", "multiply", "divide") and not op.attrs.get("bias"):
                    self.power[op] = -power if op.kind == "divide" and position == 1 else power
                else:
                    self.crossed.update(op.results)

    def _guess_constant(self, op: Op, samples: int) -> None:
        """A program with a fixed batch size has no twin. A sum divided by its own length is taken for a mean."""
        if op.kind not in ("scale", "divide") or not isinstance(op.args[1], Const) or op.attrs.get("bias"):
            return
        total = self._graph.producers.get(op.args[0])
        if total is None or total.kind != "sum" or total.args[0] not in self.axis or samples == 1:
            return
        factor = op.args[1].value ** (1 if op.kind == "scale" else -1)  # type: ignore[operator]
        shape = total.args[0].shape
        if any(math.isclose(factor * math.prod(shape[: n + 1]), 1, rel_tol=1e-5) for n in range(len(shape))):
            self.power[op] = -1
            self.guessed.append(op)


def _twins(graph: Graph, doubled: Graph) -> dict[Op, Op]:
    own, other = ([(op.kind, op.layer) for op in each.ops] for each in (graph, doubled))
    if own == other:
        return dict(zip(graph.ops, doubled.ops))
    # A one-element constant is no op, so the graph for one sample may lack a few.
    blocks = difflib.SequenceMatcher(None, own, other, autojunk=len(own) > 5000).get_matching_blocks()
    return {graph.ops[a + k]: doubled.ops[b + k] for a, b, size in blocks for k in range(size)}


def _keeps_rows(op: Op, result: Value) -> bool:
    if not result.shape:
        return False
    if op.kind in ("sum", "mean") and isinstance(op.args[1], Const):
        axes = op.args[1].value
        return isinstance(axes, tuple) and bool(axes) and 0 not in {a % len(op.args[0].shape) for a in axes}
    return True
