"""Running a region once while the model is traced, on example values, to learn what it reads and returns."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, MethodType
from typing import Any, NoReturn

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture import fetches
from autostrategy.backend.capture.activity import names_in
from autostrategy.backend.capture.breaks import ROOT, GraphBreak, Retrace, Stack
from autostrategy.backend.capture.examples import made_up
from autostrategy.backend.capture.experts.listed import ExpertList, rows_of
from autostrategy.backend.capture.ladder import View
from autostrategy.backend.capture.program import Program
from autostrategy.backend.capture.python_state import ABSENT, Change, Contents, holding
from autostrategy.backend.capture.regions import autograd
from autostrategy.backend.capture.regions.experts import StandIns
from autostrategy.backend.capture.regions.flops import counting
from autostrategy.backend.capture.regions.lending import Lender
from autostrategy.backend.capture.regions.region import MOST_CALLS, Input, Part, Region, Result
from autostrategy.backend.capture.regions.running import Loan, kept_copy
from autostrategy.backend.capture.regions.trees import Tree, flattened
from autostrategy.backend.capture.regions.widening import widening
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import raise_interrupt
from autostrategy.graph import Value
from autostrategy.graph.binding import hinted
from autostrategy.graph.experts.rows import is_by_row
from autostrategy.graph.primitives.python import EAGER_REGION, token


class Probe:
    """Emits an op for each part of one call. Between parts, the layers that the call has come to are traced."""

    def __init__(self, region: Region, program: Program) -> None:
        self.region, self._program, self._ladder = region, program, program.ladder
        self.writes: list[Change] = []  # to Python's state
        self.reaches: dict[Value, set[Value]] = {}  # each result, and the inputs to which it gives a gradient
        self.touched: set[int] = set()  # tensors that were given a hook or other values
        self._lender = Lender(
            [layer for _, layer in region.model.layers.values()], region.model.weight_of, self._supply
        )
        self._calls: Counter[int] = Counter()
        self._nested_writes: list[tuple[str, Change]] = []
        self._leaves: dict[int, tuple[Any, Value]] = {}  # by the address of their autograd node
        self._open_sizes: set[int] = set()
        self._given: list[int] = []  # the sizes in what its parts have taken
        self._tokens = 1  # the most rows in any of its arguments
        self._tape: Value | None = None
        self._loans: list[tuple[Any, Loan | None]] = []  # of the current part, each with its symbolic value
        self._running = ExitStack()
        self._before: Contents = {}
        self._inherited: list[Any] = []
        self._fetched: list[fetches.Fetch] = []
        self._stand_ins: StandIns | None = None  # for the results of the experts that this part has called
        self._unread: list[Change] = []  # what its callers have set, and it has not been seen to read

    @property
    def _part(self) -> Part:
        return self.region.parts[-1]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, inherited = self.region.state, list[Change]()
        for change in self._program.compiled_writes(state.changes()):
            is_read = (self.region.site, change.name) in self._ladder.inherited
            (inherited if is_read else self._unread).append(change)
        self.region.inherits = [(change.place, change.key) for change in inherited]
        with self._running:
            call = self._begin((args, kwargs, [change.new for change in inherited]))
            before, given = flattened(call, state.__contains__)
            if self.region.site in self._ladder.opaque:
                self._lend_all(before)
            result = self.region.function(*call[0], **call[1])
            self._hand_over()
            now = [place.read().get(key, ABSENT) for place, key in self.region.inherits]
            after, left = flattened((*call[:2], now), state.__contains__)
            if self.region.site != ROOT and not (after.matches(before) and all(a is b for a, b in zip(given, left))):
                raise GraphBreak("it changes a list or an object that its caller has given it")
            result = self._end(result, None)
        mentions = self.region.activity.mentioning
        if paths := [path for path, change in self._nested_writes if mentions(change)]:
            self._ladder.keep_eager(paths)
            raise Retrace
        return result

    def on_call(self, frame: FrameType) -> None:
        if names := {change.name for change in self._unread if self.region.activity.mentioning(change)}:
            self._ladder.inherited.update((self.region.site, name) for name in names)
            raise Retrace
        for name in self.region.state.holding_tensors.keys() & names_in(frame.f_code):
            for place, key in self.region.state.holding_tensors[name]:
                is_meant = place.owner is None or self.region.activity.mentioning(Change(place, key, None, None))
                if is_meant and self._lender.lend_loose(place, key) and (place, key) not in self._part.loose:
                    self._part.loose.append((place, key))

    def takes_over(self, layer: Any) -> bool:
        self._calls[id(layer)] += 1
        return self._calls[id(layer)] <= MOST_CALLS and self.region.nested(layer)

    def call_compiled(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace a layer that the region calls. If it shares anything but arguments and results, it stays eager."""
        state, path = self.region.state, self.region.model.layers[id(layer)][0]
        self._hand_over()
        try:
            call = self._end((args, kwargs), layer)
            tree, sources = flattened(call, state.__contains__)
            values, before = [self._program.lifted(source) for source in sources], state.contents()
            with self._program.nesting():
                result = layer(*call[0], **call[1])
            self._nested_writes += [(path, change) for change in state.changes(before)]
            is_same = flattened(call, state.__contains__)[0].matches(tree)
            if is_same and all(self._program.lifted(source) is value for source, value in zip(sources, values)):
                return self._begin(result)
        except (GraphBreak, Exception) as error:
            self._program.fall_back(error)
        self._ladder.keep_eager([path])
        raise Retrace

    def call_expert(self, listed: ExpertList, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A stand-in for the layer's result, or None if it is to be called as any other."""
        ladder, site, rows = self._ladder, self.region.site, rows_of(args, kwargs)
        if site in ladder.opaque or listed.path in ladder.eager_layers or (site, listed.path) in ladder.no_experts:
            return None
        if self._stand_ins is None and rows is not None:
            self._stand_ins = StandIns(listed, self._result_type(listed, layer, rows), self.region.model)
        if self._stand_ins is None or not self._stand_ins.accepts(listed, rows):
            self._no_experts(listed)
        return self._stand_ins.result(layer, rows)

    def _no_experts(self, listed: ExpertList) -> NoReturn:
        self._ladder.no_experts.add((self.region.site, listed.path))
        raise Retrace

    def _result_type(self, listed: ExpertList, layer: Any, rows: Tensor) -> Value:
        """From a trace that nothing reads."""
        like = Value((-1, rows.shape[-1]), tensors.dtype_name(rows.dtype))
        self._lender.is_paused = True
        try:
            with self._program.symbolically():
                return self._program.lifted(
                    self._traced_expert(listed, layer, self._program.declared(like, None, True))
                )
        finally:
            self._lender.is_paused = False

    def _traced_expert(self, listed: ExpertList, layer: Any, rows: Any) -> Any:
        program, state = self._program, self.region.state
        given, first, before = program.lifted(rows), len(program.lifter.ops), state.contents()
        try:
            with program.nesting():
                result = layer(rows)
            is_plain = isinstance(result, paddle.pir.Value) and program.lifted(rows) is given
            is_plain = is_plain and is_by_row(program.lifter.ops[first:], given, program.lifted(result))
        except (GraphBreak, Exception) as error:
            raise_interrupt(error)
            is_plain = False
        if not is_plain or program.lifter.writes_since(first) or any(state.changes(before)):
            self._no_experts(listed)
        return result

    def _hand_over(self) -> None:
        """End the part in which experts were called, trace them all, and begin the one that takes their results."""
        if (stand_ins := self._stand_ins) is None:
            return
        self._stand_ins, listed, program, part = None, stand_ins.experts.listed, self._program, self._part
        part.experts, part.fan_out = stand_ins.experts, stand_ins.fan_out(self._tokens)
        fetched, self._fetched, open_sizes = list(self._fetched), [], set(self._open_sizes)
        self._ladder.open_dims.update((f"{self.region.site}>{listed.path}:{n}", 0) for n in range(len(listed.members)))
        self._open_sizes = set()
        given = self._end(stand_ins.rows(), listed.holder)
        results = [self._traced_expert(listed, layer, rows) for layer, rows in zip(listed.members, given)]
        for value, anchor in zip(map(program.lifted, results), stand_ins.anchors):
            if (value.shape[-1], value.dtype) != stand_ins.experts[2:]:
                self._no_experts(listed)
            with modes.eager():
                program.examples.known[value] = made_up(value)
                self._leaves[autograd.address(anchor)] = anchor, value
        self._begin(results)
        self._open_sizes = open_sizes
        self._fetched += fetched

    def check_derivative(self) -> None:
        """`paddle.grad` sees only what the region itself has computed."""
        if self.region.site not in self._ladder.opaque:
            self._ladder.close(self.region.site)
            raise Retrace
        if sum(about.needs_gradient and not about.is_weight for about in self._part.inputs) > 1:
            raise GraphBreak("paddle.grad differentiates what the caller has computed", Stack("", ()))

    def _begin(self, nest: Any) -> Any:
        """Start a part. Returns `nest` with eager examples for its tensors."""
        program, region = self._program, self.region
        tree, sources = flattened(nest, region.state.__contains__)
        after = region.model.layers[id(self._part.callee)][0] if region.parts else ""
        region.parts.append(Part(region, tree))
        self._loans, self._before = [], region.state.contents()
        sources = [program.converted(source) for source in sources]
        examples = [program.examples[program.lifted(source)] for source in sources]
        if len(region.parts) == 1 and self._ladder.view is View.WHOLE and region.site not in self._ladder.judged:
            region.examples = examples
        self._running.enter_context(self._eagerly())
        self._fetched = self._running.enter_context(fetches.collected())
        for index, (source, example) in enumerate(zip(sources, examples)):
            value = program.lifted(source)
            self._open_sizes.update(size for size, declared in zip(example.shape, value.shape) if declared < 0)
            self._borrow(f"{region.site}<{after}:{index}", source, example, is_weight=False)
        taken = hinted(tree).filled([loan and loan.tensor for _, loan in self._loans])
        if len(region.parts) == 1:
            self._tokens = max((math.prod(example.shape[:-1]) for example in examples), default=1)
            self._inherited = taken[2]
        self._running.enter_context(holding(region.inherits, self._inherited))
        return taken

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        weights = self.region.model.weights.values()
        with self._program.eagerly(self), self._lender.lending(), widening(weights), counting(self._part):
            for place, key in (each for part in self.region.parts for each in part.loose):
                self._lender.lend_loose(place, key)
            yield

    def _borrow(self, key: str, source: Any, example: Tensor | None, is_weight: bool) -> Loan | None:
        value = self._program.lifted(source)
        needs_gradient = value in self._program.lifter.carrying or (value.is_float and not source.stop_gradient)
        loan = None if example is None else Loan(example, needs_gradient, is_copied=True)
        if loan and needs_gradient:
            self._leaves[autograd.address(loan.leaf)] = loan.leaf, value
        self._part.inputs.append(Input(key, is_weight, needs_gradient))
        self._loans.append((source, loan))
        return loan

    def _supply(self, weight: Weight) -> Tensor:
        with self._program.symbolically():
            source = self._program.converted(weight.param)
            value = self._program.lifted(source)
        if not weight.is_parameter and not tensors.has_memory(weight.param):
            example = None
        elif self.region.site == ROOT and ROOT in self._ladder.opaque and not weight.is_absent:
            example = tensors.alias(weight.param)  # the last rung must not fail for made-up values
        else:
            example = made_up(value, is_weight=True) if weight.is_parameter else self._program.examples[value]
        loan = self._borrow(weight.name, source, example, is_weight=True)
        return loan.tensor if loan else weight.param

    def _lend_all(self, arguments: Tree) -> None:
        function, model = self.region.function, self.region.model
        held = (
            [*arguments.kept, *inspect.getclosurevars(function).nonlocals.values()]
            if inspect.isfunction(function)
            else []
        )
        held += [each.__self__ for each in held if isinstance(each, MethodType)]
        for layer in (each for each in held if isinstance(each, paddle.nn.Layer)):
            layer.parameters(), layer.buffers()  # reading them lends them
        for weight in list(model.weights.values()) if self.region.site == ROOT else ():
            self._lender.borrowed(weight.param)

    def _end(self, nest: Any, callee: Any) -> Any:
        """End a part. Returns `nest` with symbolic values for its tensors."""
        part, program, region = self._part, self._program, self.region
        part.gives, results = flattened((nest, self._fetched), region.state.__contains__)
        part.callee, part.callee_tracks_gradients = callee, paddle.is_grad_enabled()
        towards = "" if callee is None else region.model.layers[id(callee)][0]
        keys = [f"{region.site}>{towards}:{index}" for index in range(len(results))]
        for index, (about, (_, loan)) in enumerate(zip(part.inputs, self._loans)):
            now = self._lender.lent[about.key] if about.is_weight else loan and loan.tensor
            if loan and (about.key in self._ladder.written or id(now) in self.touched or loan.is_written(now, True)):
                self._ladder.written.add(about.key)
                part.written.append(index)
                results.append(now)
                keys.append(about.key)
        results = [kept_copy(result) for result in results]
        part.results = [self._described(key, result) for key, result in zip(keys, results)]
        self._follow_sizes(part)
        reached = [self._reached(about, result) for about, result in zip(part.results, results)]
        examples = [tensors.alias(result) for result in results]
        self._running.close()
        self.writes += region.state.changes(self._before)
        outs = tuple(Value(about.shape, about.dtype) for about in part.results)
        inputs = tuple(program.lifted(source) for source, _ in self._loans)
        tape, self._tape = self._tape, token("float32")
        program.emit(EAGER_REGION, [inputs, tape, None], [outs, self._tape, None], region.cause.line, _part=part)
        self.reaches.update(zip(outs, reached))
        sources = list(map(program.declared, outs, examples, (about.has_gradient for about in part.results)))
        for index, source in zip(part.written, sources[len(sources) - len(part.written) :]):
            program.write(self._loans[index][0], source)
        nest, fetched = part.gives.filled(sources)
        for fetch in fetched:
            fetches.request(fetch)
        return nest

    def _follow_sizes(self, part: Part) -> None:
        program, site = self._program, self.region.site
        assert part.gives is not None
        program.parts[site] += 1
        self._given += [*part.takes.numbers, *(size for each, _ in self._loans for size in program.lifted(each).shape)]
        sizes = [*part.gives.numbers, *(size for about in part.results for size in about.shape)]
        found = iter(self._ladder.seen_sizes.symbolic((site, program.parts[site]), program.shapes, sizes, self._given))
        part.gives = part.gives._replace(numbers=tuple(next(found) for _ in part.gives.numbers))
        part.results = [about._replace(shape=tuple(next(found) for _ in about.shape)) for about in part.results]

    def _described(self, key: str, result: Tensor) -> Result:
        ladder = self._ladder
        is_open = [(key, dim) in ladder.open_dims or size in self._open_sizes for dim, size in enumerate(result.shape)]
        shape = tuple(-1 if opened else size for opened, size in zip(is_open, result.shape))
        if not result.stop_gradient and result.is_floating_point():
            ladder.with_gradient.add(key)
        has_gradient = not result.stop_gradient or (key in ladder.with_gradient and self.region.tracks_gradients)
        return Result(key, shape, tensors.dtype_name(result.dtype), has_gradient and result.is_floating_point())

    def _reached(self, about: Result, result: Tensor) -> set[Value]:
        if not about.has_gradient:
            return set()
        if result.stop_gradient or self.region.site in self._ladder.with_gradient:  # by another branch
            return {value for _, value in self._leaves.values()}
        nodes = autograd.upstream(result)
        return {value for address, (_, value) in self._leaves.items() if address in nodes}
