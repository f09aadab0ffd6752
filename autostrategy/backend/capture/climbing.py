"""Tracing an eager model again and again, each time with more of it in eager regions, until a trace holds."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.assumptions import Assumptions
from autostrategy.backend.capture.breaks import (
    ROOT,
    GraphBreak,
    NotGeneric,
    Retrace,
    Stack,
    can_be_region,
    is_ours,
    site_of,
    words_of,
)
from autostrategy.backend.capture.caches import lasting, mapped, recipe_of
from autostrategy.backend.capture.examples import closed
from autostrategy.backend.capture.ladder import Cause, Ladder
from autostrategy.backend.capture.python_state import Change, is_data, same, tensors_in
from autostrategy.backend.capture.recording import DRAWS, Recording
from autostrategy.backend.capture.regions.region import Layers
from autostrategy.backend.capture.sizes.pins import Pin
from autostrategy.backend.state import snapshots
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError, raise_interrupt
from autostrategy.graph import Op, Value
from autostrategy.graph.binding import is_symbolic
from autostrategy.graph.ir import DETACH
from autostrategy.graph.primitives.python import EAGER_REGION, token
from autostrategy.graph.symbols import Symbols

_NO_KERNEL = (
    ". This call runs eagerly, also in a dry run, and so needs kernels for this device; move its host code into a "
    "function of its own"
)


class Climb:
    def __init__(
        self,
        model: Layers,
        ladder: Ladder,
        mode: str,
        roots: Sequence[Any],
        call: Callable[..., Any],
        types: Sequence[tuple[tuple[int, ...], str]],
        examples: Sequence[Tensor],
    ) -> None:
        self._model, self._ladder, self._mode, self._roots = model, ladder, mode, roots
        self._call, self._types, self._examples = call, types, examples
        self._finds_draws = False
        self._works_eagerly = False  # as far as is known
        self._failed_at: str | None = None  # the line at which Paddle has refused symbolic tensors

    def run(self) -> tuple[Recording, list[Op], Assumptions]:
        """If the model fails eagerly too, the ladder is left as it was found."""
        ladder = self._ladder
        before = dict(ladder.regions), set(ladder.opaque), set(ladder.eager_layers)
        try:
            while True:
                if found := self._attempt():
                    return found
        except BaseException:
            ladder.regions, ladder.opaque, ladder.eager_layers = before
            raise

    def with_symbols(self, symbols: Symbols) -> tuple[Recording, list[Op], Assumptions]:
        """For sizes whose hints have just been traced. What fails now is the symbols' doing, and teaches nothing."""
        ladder = self._ladder
        before = {name: copy(each) for name, each in vars(ladder).items()}
        symbols.is_models = lambda frame: not is_ours(frame)
        try:
            found = self._attempt(fall_back=_refuse)
            if found is None or ladder.version != before["version"]:
                raise NotGeneric("the model: it runs another way on symbolic sizes")
            if changes := [change for change in found[2].writes if is_symbolic(change.new)] + found[2].caches:
                raise NotGeneric(f"the model: it keeps a size in `{changes[0].name}`")
            return found
        except BaseException:
            vars(ladder).update(before)
            raise
        finally:
            symbols.is_models = None

    def _attempt(self, fall_back: Callable[..., None] | None = None) -> tuple[Recording, list[Op], Assumptions] | None:
        """Whatever happens, Python's state and its generators are as they were afterwards."""
        recording, generators = self._recording(), snapshots.generators()
        try:
            recording.record(self._call, self._types, self._examples)
            if recording.program.draws.by_compiled_code:
                if self._finds_draws:
                    raise GraphBreak(DRAWS)
                self._finds_draws = True
                return None
            ops, assumptions = _with_idle_inputs(recording, self._mode), self._assumptions(recording)
            return recording, _ordered(recording.program.lifter.finish(ops)), assumptions
        except Retrace:
            return None
        except (GraphBreak, Exception) as error:
            (fall_back or self._fall_back)(recording, error)
            return None
        finally:
            recording.state.restore()
            with modes.eager():
                snapshots.set_generators(generators)

    def _recording(self) -> Recording:
        recording = Recording(self._model, self._ladder, self._mode, self._roots)
        recording.finds_draws = self._finds_draws
        return recording

    def _fall_back(self, recording: Recording, error: BaseException) -> None:
        raise_interrupt(error)
        ladder, raised = self._ladder, Stack.raising(error)
        if isinstance(error, ModelError) and not raised.sites:
            raise error
        cause, sites = recording.program.cause_of(error)
        is_eager = bool(raised.sites) and raised.sites[0] in ladder.regions
        is_paddles = isinstance(error, Exception) and not _is_raised_by_user(error)
        is_users_fault = is_paddles and is_eager and raised.line == self._failed_at
        is_users_fault = is_users_fault and not self._last_rung_holds(recording)
        self._failed_at = raised.line if is_paddles and not is_eager else None
        known = next((ladder.regions[site] for site in sites if site in ladder.regions), cause)
        if is_users_fault or not ladder.widen(sites, known):
            shapes = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in self._types)
            words = error.cause if isinstance(error, GraphBreak) else words_of(error)
            words += _NO_KERNEL * ("is not registered" in words)
            place = f"{raised.line}: " if raised.line else ""
            raise ModelError(
                f"the model and its loss cannot be traced for the arrays {shapes}: {place}{words}"
            ) from error

    def _last_rung_holds(self, failed: Recording) -> bool:
        """Made-up values can fail where real ones do not. A model without its weights is too large to try."""
        if not self._works_eagerly and not any(weight.is_absent for weight in self._model.weights.values()):
            failed.state.restore()
            ladder = Ladder()
            ladder.widen((), Cause("", ""))
            ladder.close(ROOT)
            recording = Recording(self._model, ladder, self._mode, self._roots)
            with suppress(GraphBreak, Retrace, Exception):
                recording.record(self._call, self._types, self._examples)
                self._works_eagerly = True
            recording.state.restore()
        return self._works_eagerly

    def _assumptions(self, recording: Recording) -> Assumptions:
        program, state = recording.program, recording.state
        eager = [(probe.region, change) for probe in program.probes for change in probe.writes]
        regions = [probe.region for probe in program.probes]
        for writer, change in eager:
            self._make_eager(recording, change, "an eager region sets")
            readers = [region for region in regions if region.activity.mentioning(change)]
            if any(not tensor.stop_gradient for tensor in tensors_in(change.new)):
                for reader in (region for region in readers if region.site != writer.site):
                    raise GraphBreak(f"it reads {change.name}, which another call sets", Stack("", reader.sites))
            for region in (writer, *readers):
                region.is_stateful = True
        for region in program.draws.regions:
            region.is_stateful = True
        writes = [change for change in program.compiled_writes(state.changes()) if change.name != "training"]
        carried, reread = self._carried(recording, writes) if writes else ([], [])
        for change in carried:
            self._make_eager(recording, change, "changes from call to call")
            raise GraphBreak(f"it changes {change.name} from call to call")
        unguarded = {(change.place, change.key if change.place.name is None else None) for _, change in eager}
        unguarded |= {
            (place, key)
            for place in state.places
            for key, old in place.before.items()
            if self._follows(place, key, old)
        }
        data, caches = lasting(writes, reread, program)
        return Assumptions(
            self._ladder,
            self._ladder.version,
            program.guards,
            state,
            recording.compiled,
            unguarded,
            data,
            caches,
            bool(program.draws.regions),
            program.busy,
        )

    def _follows(self, place: Any, key: Any, old: Any) -> bool:
        """The model follows what is assigned to a layer's own weights."""
        owner = place.owner
        return id(owner) in self._model.layers and self._model.weight_of(old) is not None

    def _make_eager(self, recording: Recording, change: Change, why: str) -> None:
        codes = [code for code in recording.compiled.mentioning(change) if can_be_region(code)]
        new = [code for code in codes if site_of(code) not in self._ladder.regions]
        for code in new:
            cause = Cause(f"{code.co_filename}:{code.co_firstlineno}", f"it uses `{change.name}`, which {why}")
            self._ladder.widen([site_of(code)], cause)
        if new:
            raise Retrace
        if codes:  # a function that is made anew in each call cannot be a region by itself
            raise GraphBreak(f"it uses `{change.name}`, which {why}")

    def _carried(self, first: Recording, writes: Sequence[Change]) -> tuple[list[Change], list[Change]]:
        """The writes that the next call would see, and apart from those the caches that it would read.

        A second trace, from the state that the first left, shows them.
        """
        stand_ins: dict[int, tuple[Tensor, Change, bool]] = {}
        for change in writes:
            if any(id(each) in first.program.numbers for each in tensors_in(change.new)):
                return [change], []  # the user expects a number there
            if isinstance(change.new, paddle.pir.Value) or tensors_in(change.new):

                def eager(source: Any, change: Change = change) -> Any:
                    if not isinstance(source, paddle.pir.Value):
                        return source
                    with modes.eager():
                        tensor = tensors.full(closed(source.shape), 0, tensors.dtype_name(source.dtype))
                    stand_ins[id(tensor)] = tensor, change, recipe_of(source, first.program) is not None
                    return tensor

                change.place.put(change.key, mapped(change.new, eager))
        second = self._recording()
        try:
            second.record(self._call, self._types, self._examples)
            read = [stand_ins[id(tensor)][1:] for *_, tensor in second.program.captured if id(tensor) in stand_ins]
            again = second.program.compiled_writes(second.state.changes())
            carried = [change for change, is_cache in read if not is_cache]
            carried += [change for change in again if not _alike(change.old, change.new) and change.name != "training"]
            return carried, [change for change, is_cache in read if is_cache]
        finally:
            second.state.restore()


def _refuse(recording: Recording, error: BaseException) -> None:
    words = error.cause if isinstance(error, GraphBreak) else f"this fails on a symbolic size ({words_of(error)})"
    line, site = Pin.raising(error)
    raise NotGeneric(f"{line or 'the model'}: {words}", site) from error


def _alike(a: Any, b: Any) -> bool:
    """Whether two calls have left the same, but for tensors and for objects that each makes anew."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_alike(a[key], b[key]) for key in a)
    if hasattr(a, "tobytes") and hasattr(b, "tobytes"):
        return bool(a.tobytes() == b.tobytes())
    return same(a, b) or a == b if is_data(a) and is_data(b) else not is_data(a) and not is_data(b)


def _is_raised_by_user(error: BaseException) -> bool:
    return isinstance(error, AssertionError)


def _with_idle_inputs(recording: Recording, mode: str) -> list[Op]:
    """The ops, in which a region gives no gradient to an input that only its unused results depend on.

    Eager Paddle leaves a weight alone that gets no gradient, and a gradient of zero would let it decay.
    """
    program = recording.program
    ops, reaches = program.lifter.ops, {v: found for probe in program.probes for v, found in probe.reaches.items()}
    on_path: set[Value] = {recording.outputs["loss"]} if mode == "train" else set()
    for op in reversed(ops):
        reached = [value for value in op.results if value in on_path]
        if op.impl is EAGER_REGION:
            on_path.update(each for value in reached for each in reaches.get(value, ()))
        elif reached and op.impl is not DETACH and not program.lifter.carrying.isdisjoint(op.inputs):
            if underived := program.lifter.underived.get(reached[0]):
                raise GraphBreak(f"Paddle has no gradient for {op.kind} in a graph", program.stack_of(underived))
            on_path.update(value for value in op.inputs if value.is_float)
    found = []
    for op in ops:
        if op.impl is EAGER_REGION and mode == "train":
            part, inputs = op.attrs["_part"], list(op.args[0])
            for index, about in enumerate(part.inputs):
                if about.needs_gradient and not about.is_weight and inputs[index] not in on_path:
                    part.idle.add(index)
                    found.append(
                        op.replace(
                            kind=DETACH.kind, args=(inputs[index],), outs=(inputs[index].like(),), attrs={}, impl=DETACH
                        )
                    )
                    inputs[index] = found[-1].result
            op = op.replace(args=(tuple(inputs), *op.args[1:]))
        found.append(op)
    return found


def _ordered(ops: Sequence[Op]) -> list[Op]:
    """Chains the regions that share Python state, so that they stay in order and on one stage."""
    found: list[Op] = []
    order: Value | None = None
    for op in ops:
        if op.impl is EAGER_REGION and op.attrs["_part"].region.is_stateful:
            before, order = order, token("int32")
            op = op.replace(args=(*op.args[:2], before), outs=(*op.outs[:2], order))
        found.append(op)
    return found
