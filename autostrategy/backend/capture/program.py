"""The program that one attempt at a trace builds, and the graph that is lifted from it as it grows."""

import re
import sys
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import paddle
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture import marks
from autostrategy.backend.capture.aliases import AliasingLifter
from autostrategy.backend.capture.assumptions import Guard
from autostrategy.backend.capture.breaks import GraphBreak, Retrace, Stack, can_be_region, is_users, site_of, words_of
from autostrategy.backend.capture.draws import Draws
from autostrategy.backend.capture.examples import Examples
from autostrategy.backend.capture.experts.listed import members_of
from autostrategy.backend.capture.experts.skipping import busy_answer, busy_experts
from autostrategy.backend.capture.ladder import Cause, Ladder, View
from autostrategy.backend.capture.lift import source_line
from autostrategy.backend.capture.op_trials import has_wrong_type, is_small
from autostrategy.backend.capture.python_state import Change
from autostrategy.backend.capture.shapes import specialize
from autostrategy.backend.lower.templates import declare
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Const, Feed, Graph, Op, Output, Primitive, Value
from autostrategy.graph.binding import symbols_in
from autostrategy.graph.ir import DETACH, Call
from autostrategy.graph.ops import TABLE
from autostrategy.graph.primitives.python import GUARD
from autostrategy.graph.seeds import is_random

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_LEFT = "an eager region reads a tensor that compiled code has left in an attribute"
_MOST_TURNS = 16  # of a loop that asks for a tensor's value in each


class Scopes:
    """The layers that were being called when each op was built."""

    def __init__(self, layers: dict[int, tuple[str, Any]]) -> None:
        self._layers = layers
        self._since: list[int] = [-1]
        self._stacks: list[tuple[Call, ...]] = [()]

    def __call__(self, op: Any) -> tuple[Call, ...]:
        return self._stacks[bisect_left(self._since, op.id()) - 1]

    @contextmanager
    def calling(self, layer: Any) -> Iterator[None]:
        if id(layer) not in self._layers:
            yield
            return
        outer = self._stacks[-1]
        self._push((*outer, Call(self._layers[id(layer)][0], type(layer).__name__, len(self._stacks))))
        yield
        self._push(outer)

    def _push(self, stack: tuple[Call, ...]) -> None:
        self._since.append(marks.last_op_id())
        self._stacks.append(stack)


class Program:
    def __init__(self, ladder: Ladder, layers: dict[int, tuple[str, Any]]) -> None:
        self.ladder, self.pir, self.scopes = ladder, paddle.static.Program(), Scopes(layers)
        self.lifter = AliasingLifter(self.scopes, self.stack_of)
        self.examples = Examples(self.lifter.ops)
        self.feeds: dict[Value, Feed] = {}
        self.shapes: list[tuple[int, ...]] = []  # of the feeds
        self.parts: Counter[str] = Counter()  # of regions so far, by their sites
        self.captured: list[tuple[Any, Value, Tensor]] = []  # eager tensors, after their symbolic and lifted values
        self.guards: list[Guard] = []
        self.busy: dict[str, Stack] = {}  # the lines that have asked whether an expert has tokens
        self.draws = Draws()
        self.numbers: dict[int, Any] = {}  # the results of item()
        self.probe: Any = None  # the region whose code is running, if one is
        self.probes: list[Any] = []
        self.outermost: FrameType | None = None
        self._thread = threading.get_ident()
        self._last_lifted = -1
        self._declared = count()
        self._makers: dict[Value, Op] = {}
        self._places: dict[Op, int] = {}  # of the lifted ops among the makers
        self._converted: dict[int, Any] = {}
        self._turns: Counter[tuple[FrameType, int]] = Counter()
        self._asked: Counter[str] = Counter()
        self._get_parameter = _global_parameter_recorder.get

    @property
    def is_mine(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_symbolic(self) -> bool:
        return self.is_mine and not paddle.in_dynamic_mode()

    @contextmanager
    def eagerly(self, probe: Any) -> Iterator[None]:
        outer, self.probe = self.probe, probe
        self.draws.blame(None)
        try:
            with modes.eager(), to_static_mode_guard(False):
                yield
        finally:
            self.draws.blame(probe.region)
            self.probe = outer

    @contextmanager
    def symbolically(self) -> Iterator[None]:
        with modes.static(), to_static_mode_guard(True):
            yield

    @contextmanager
    def nesting(self) -> Iterator[None]:
        """Within, stacks end at this call of a layer by a region."""
        outer, self.outermost = self.outermost, sys._getframe(2)
        try:
            yield
        finally:
            self.outermost = outer

    def feed(self, example: Tensor, shape: tuple[int, ...], dtype: str) -> Any:
        value = Value(shape, dtype)
        self.feeds[value] = Feed("batch", len(self.feeds))
        return self.declared(value, example, has_gradient=False)

    def declared(self, value: Value, example: Tensor | None, has_gradient: bool) -> Any:
        """A symbolic tensor for a value that none of Paddle's ops makes."""
        self.flush()
        source = declare(f"given{next(self._declared)}", value)
        source.stop_gradient = not has_gradient
        if example is not None:
            self.examples.known[value] = example
        self.lifter.bind(source, value)
        if has_gradient:
            self.lifter.carrying.add(value)
        elif value.is_float and value not in self.feeds:
            self.lifter.bind(source, self.lifter.add(source.get_defining_op(), DETACH, [value], [value.like()]).result)
        return source

    def converted(self, item: Any) -> Any:
        if not isinstance(item, paddle.Tensor):
            return item
        if not self.is_symbolic:
            raise GraphBreak(_LEFT)
        if id(item) not in self._converted:
            source = self._converted[id(item)] = self._get_parameter(self.pir, item)
            self.lifter.bind_weight(source, is_parameter := isinstance(item, paddle.base.framework.EagerParamBase))
            self.captured.append((source, value := self.lifter[source], item))
            with modes.eager():
                if not is_parameter and tensors.has_memory(item):
                    self.examples.known[value] = tensors.alias(item.contiguous())
                else:
                    self.examples.weights.add(value)
        return self._converted[id(item)]

    def flush(self, anywhere: bool = False) -> None:
        """Lift the ops that are new: those at the end, or those `anywhere`, as Paddle puts gradients in the middle."""
        if not self.is_symbolic:
            return
        block, last = self.pir.global_block(), self._last_lifted
        if anywhere:
            new = [op for op in block.ops if op.id() > last]
        else:
            new = list(takewhile(lambda op: op.id() > last, marks.newest_first(block)))[::-1]
        new = [op for op in new if op.name() != "builtin.parameter" or not self.lifter.knows(op.result(0))]
        self._last_lifted = max([last, *(op.id() for op in new)])
        for op in new:
            if op.num_regions():
                raise GraphBreak(f"`{op.name().removeprefix('pd_op.')}` is control flow on a tensor", self.stack_of(op))
        for source in (op for op in new if op.name() != "pd_op.data"):
            first = len(self.lifter.ops)
            self.lifter.lift([source])
            for op in self.lifter.ops[first : first + 1]:
                if self._has_wrong_type(op):
                    raise GraphBreak(f"Paddle's static graph has a wrong type for {op.kind}", self.stack_of(source))

    def _has_wrong_type(self, op: Op) -> bool:
        """An op that we do not know runs once, if it is small and its integers, which may be indices, are known."""
        is_doubted = op.kind.startswith("unique")  # its indices are declared as floats
        if (
            op.primitive
            or not op.results
            or (op.kind.removesuffix("_") in TABLE and not is_doubted)
            or not is_small(op)
        ):
            return False
        integers = [value for value in op.inputs if not value.is_float and value.dtype != "bool" and not is_doubted]
        if not all(value in self.feeds or self.is_from_batch(self.ancestry(value)) for value in integers):
            return False
        with modes.eager():
            return has_wrong_type(op, {value: self.examples[value] for value in integers})

    def lifted(self, source: Any) -> Value:
        self.flush()
        value = self.lifter.value(source)
        self.lifter.bind(source, value)
        return value

    def emit(self, primitive: Primitive, args: Sequence[Any], outs: Sequence[Any], line: str, **attrs: Any) -> None:
        op = self.lifter.add(self._anchor(), primitive, args, outs, **attrs)
        self.lifter.ops[-1] = op.replace(source=line or op.source)

    def _anchor(self) -> Any:
        """An op that leaves nothing in the graph, but has a place in the program."""
        anchor = paddle.full([1], 0).get_defining_op()
        self.flush()
        return anchor

    def stack_of(self, op: Any) -> Stack:
        frames = filter(None, map(_FRAME.search, reversed(op.callstack if op.has_attr("op_callstack") else [])))
        codes = (self._code_at(frame[1], int(frame[2]), frame[3]) for frame in frames)
        return Stack(source_line(op), tuple(site_of(code) for code in codes if code and can_be_region(code)))

    def _code_at(self, file: str, line: int, name: str) -> CodeType | None:
        named = (code for code in self.ladder.codes.values() if (code.co_filename, code.co_name) == (file, name))
        return max(
            (code for code in named if code.co_firstlineno <= line), key=lambda c: c.co_firstlineno, default=None
        )

    def write(self, target: Any, new: Any) -> Any:
        """An in-place op has given `new`. Returns what the op is to return."""
        self.flush()
        if not self.lifter.write(target, new):
            return new
        target.stop_gradient = new.stop_gradient if paddle.is_grad_enabled() else target.stop_gradient
        return target

    def stop_gradient(self, source: Any) -> None:
        self.lifter.detach(source, self._anchor())

    def note_number(self, source: Any) -> None:
        self.numbers[id(source)] = source

    def note_write(self, tensor: Tensor) -> None:
        if self.is_mine and self.probe:
            self.probe.touched.add(id(tensor))

    def guard(self, source: Any, kind: type) -> Any:
        """The value, as a bool or an int, with which the trace goes on."""
        if not self.is_symbolic:
            raise GraphBreak(_LEFT)
        self.flush()
        if isinstance(const := self.lifter[source], Const) and not isinstance(const.value, tuple):
            return kind(const.value)
        value, stack = self.lifted(source), Stack.here(self.outermost)
        if value.numel != 1:
            raise ValueError(f"only a tensor of one element can be used as a Python {kind.__name__}")
        if (
            kind is bool
            and self.ladder.spreads_experts
            and (busy := busy_answer(value, self._all_makers())) is not None
        ):
            return busy == self._is_busy(stack)
        graph = self.ancestry(value)
        is_from_batch = self.is_from_batch(graph)
        if kind is int and not is_from_batch:
            raise GraphBreak("int() reads a tensor on the host")
        if graph.feeds or not is_from_batch or not self.busy:  # a loop over all experts may ask for each one's number
            self._count_turn()
        self._asked[stack.line] += 1
        key = f"{stack.line}#{self._asked[stack.line]}"
        is_whole = self.ladder.view is View.WHOLE
        in_graph = not is_from_batch or (is_whole and bool(graph.feeds))
        if (found := self.ladder.assumed.get(key) if in_graph else None) is None:
            example = self.examples[value]
            with modes.eager():
                found = kind(tensors.to_numpy(example).item())
        guard = Guard(key, stack, kind(found), None if in_graph else graph, is_from_batch)
        if in_graph:
            self.emit(GUARD, [value], [], stack.line, expects=str(guard.value), _guard=guard)
        if in_graph and is_whole:  # its twin must go the same way
            self.ladder.assumed[key] = guard.value
        if graph.feeds or in_graph:
            self.guards.append(guard)
        elif symbols := symbols_in(graph.ops):  # the shapes alone decide it
            symbols.trials[key, len(symbols.trials)] = partial(guard.holds, (), set())
        return guard.value

    def busy_experts(self, source: Any) -> list[Any] | None:
        """The items of a tensor that lists the experts that have tokens. None for any other."""
        value = self.lifted(source)
        if not self.ladder.spreads_experts or (size := busy_experts(value, self._all_makers())) is None:
            return None
        numbers = range(size * self._is_busy(Stack.here(self.outermost)))
        return [paddle.full(value.shape[1:], number, value.dtype) for number in numbers]

    def _is_busy(self, stack: Stack) -> bool:
        """A long list of experts is quicker to trace from a region, which leaves the routing out of the graph."""
        if stack.line not in self.busy and stack.line not in self.ladder.skipping:
            caller = next(frame for frame, _ in walk_stack(None) if is_users(frame.f_code.co_filename))
            holders = owner.children() if isinstance(owner := caller.f_locals.get("self"), paddle.nn.Layer) else ()
            if any(len(members_of(holder)) > _MOST_TURNS for holder in holders):
                raise GraphBreak("a loop asks for a tensor's value in each turn")
        self.busy[stack.line] = stack
        return stack.line != self.ladder.idle_line

    def _all_makers(self) -> dict[Value, Op]:
        for op in self.lifter.ops[len(self._places) :]:
            self._places[op] = len(self._places)
            self._makers.update(dict.fromkeys(op.results, op))
        return self._makers

    def _count_turn(self) -> None:
        frame = sys._getframe(3)
        self._turns[frame, frame.f_lasti] += 1
        if self._turns[frame, frame.f_lasti] > _MOST_TURNS:
            raise GraphBreak("a loop asks for a tensor's value in each turn")

    def ancestry(self, value: Value) -> Graph:
        """The ops that compute a value. Those that give only a fixed shape are left out."""
        makers, waiting, found = self._all_makers(), [value], set[Op]()
        while waiting:
            if (op := makers.get(waiting.pop())) and op not in found:
                found.add(op)
                waiting += op.inputs
        graph = Graph(tuple(sorted(found, key=self._places.__getitem__)), {}, self.feeds, {"value": Output(value)})
        with modes.eager():
            graph = specialize(graph, {})
        read = {each for op in graph.ops for each in op.inputs} | {graph.outputs["value"].value}
        return graph.replace(feeds={each: feed for each, feed in graph.feeds.items() if each in read})

    @staticmethod
    def is_from_batch(graph: Graph) -> bool:
        known = {*graph.feeds, *graph.producers}
        is_plain = all((op.primitive is None or op.impl is DETACH) and not is_random(op) for op in graph.ops)
        return (
            is_plain and graph.outputs["value"].value in known and all(known.issuperset(op.inputs) for op in graph.ops)
        )

    def compiled_writes(self, changes: Sequence[Change]) -> list[Change]:
        eager = {(change.place, change.key) for probe in self.probes for change in probe.writes}
        return [change for change in changes if (change.place, change.key) not in eager]

    def cause_of(self, error: BaseException) -> tuple[Cause, tuple[str, ...]]:
        """Why a trace has stopped, and the calls in which it did."""
        raised = Stack.raising(error)
        stack = error.stack if isinstance(error, GraphBreak) and error.stack else raised
        text = (
            error.cause
            if isinstance(error, GraphBreak)
            else f"it does not work on symbolic tensors ({words_of(error)})"
        )
        return Cause(stack.line or raised.line, text), stack.sites

    def fall_back(self, error: BaseException) -> None:
        """Trace again with the innermost call of `error` as a region. Returns if all of them are regions already."""
        cause, sites = self.cause_of(error)
        if any(site not in self.ladder.regions for site in sites):
            self.ladder.widen(sites, next((self.ladder.regions[s] for s in sites if s in self.ladder.regions), cause))
            raise Retrace from error
