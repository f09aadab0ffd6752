"""One attempt at a trace: the user's Python runs on symbolic tensors, and the calls that cannot run eagerly."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import paddle
from paddle.distributed.auto_parallel import interface
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.jit.dy2static.utils import graph_tracing_guard

from autostrategy.backend import modes
from autostrategy.backend.capture import autocast, marks, symbolic
from autostrategy.backend.capture.activity import Activity, names_in, watching
from autostrategy.backend.capture.breaks import ROOT, GraphBreak, Stack, is_users, site_of
from autostrategy.backend.capture.experts.annotated import spreading
from autostrategy.backend.capture.experts.listed import expert_lists
from autostrategy.backend.capture.ladder import Cause, Ladder, View
from autostrategy.backend.capture.patching import Replacement, intercepted, replaced
from autostrategy.backend.capture.program import Program
from autostrategy.backend.capture.python_state import PythonState
from autostrategy.backend.capture.regions.collectives import as_replicas, overwrite
from autostrategy.backend.capture.regions.probing import Probe
from autostrategy.backend.capture.regions.region import Layers, Region
from autostrategy.backend.capture.shortcuts import quick_tracing
from autostrategy.backend.capture.sizes import tracking
from autostrategy.backend.capture.sizes.numbers import FUNCTIONS
from autostrategy.backend.lower import executor
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Value
from autostrategy.graph.annotation import RECOMPUTE

_call_layer = paddle.nn.Layer.__call__
_apply = inspect.getattr_static(paddle.autograd.PyLayer, "apply")
_register_hook = paddle.Tensor.register_hook
_grad = inspect.unwrap(paddle.grad)
DRAWS = "it takes random numbers from Python or NumPy"
_RECURRENT = paddle.nn.RNN.forward


class Recording:
    def __init__(self, model: Layers, ladder: Ladder, mode: str, roots: Sequence[Any]) -> None:
        self.program, self.state = Program(ladder, model.layers), PythonState(roots)
        self.compiled = Activity()
        self.outputs: dict[str, Value] = {}
        self.finds_draws = False  # stop at the line that does, which makes tracing slow
        self._model, self._ladder, self._mode = model, ladder, mode
        self._builtins = symbolic.BUILTINS | (tracking.BUILTINS if tracking.is_following() else {})
        self._experts = expert_lists(model.layers) if ladder.spreads_experts else {}
        self._shadows = ExitStack()  # of names in the model's modules

    def record(
        self, call: Callable[..., Any], types: Sequence[tuple[tuple[int, ...], str]], examples: Sequence[Tensor]
    ) -> None:
        program = self.program
        with self._tracing():
            program.outermost, program.shapes = sys._getframe(), [shape for shape, _ in types]
            feeds = [program.feed(example, *each) for example, each in zip(examples, types)]
            if ROOT in self._ladder.regions:
                results = self._region(ROOT, self._ladder.regions[ROOT], call, (feeds,), {})
            else:
                results = call(feeds)
            program.draws.blame(None)
            if program.draws.stack:
                raise GraphBreak(DRAWS, program.draws.stack)
            self.outputs = {name: program.lifted(program.converted(result)) for name, result in results.items()}
            program.lifter.take_late_marks()

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        program = self.program
        with ExitStack() as stack:
            stack.callback(self._forget)
            stack.enter_context(executor.seeded(1))
            stack.enter_context(modes.building(program.pir))
            stack.enter_context(tracking.tracked())
            stack.enter_context(paddle.enable_grad())
            stack.enter_context(autocast.marking_disabled_regions())
            stack.enter_context(quick_tracing())
            stack.enter_context(graph_tracing_guard(program.pir))
            stack.enter_context(replaced([*symbolic.eager_behaviour(program), *self._replacements()]))
            stack.enter_context(as_replicas(self._collective, self._overwrite))
            stack.enter_context(intercepted(_grad, self._derivative))
            stack.enter_context(intercepted(_RECURRENT, self._recurrent))
            for site, function in self._ladder.functions():
                if function is not _RECURRENT:
                    stack.enter_context(intercepted(function, partial(self._region, site, self._ladder.regions[site])))
            if self._ladder.spreads_experts:
                stack.enter_context(spreading(program))
            stack.enter_context(watching(self._on_call))
            yield

    def _forget(self) -> None:
        self._ladder.meet(self.state.functions)
        self.state.clear_caches()
        _global_parameter_recorder.pop(self.program.pir)
        self._shadows.close()

    def _replacements(self) -> Iterator[Replacement]:
        def layer_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            program = self.program
            if program.is_symbolic:
                with program.scopes.calling(layer):
                    return _call_layer(layer, *args, **kwargs)
            probe, listed = program.probe if program.is_mine else None, self._experts.get(id(layer))
            if probe and listed and (found := probe.call_expert(listed, layer, args, kwargs)) is not None:
                return found
            if probe and probe.takes_over(layer):
                return probe.call_compiled(layer, args, kwargs)
            return _call_layer(layer, *args, **kwargs)

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            code, function = cls.forward.__code__, _apply.__get__(None, cls)
            cause = Cause(f"{code.co_filename}:{code.co_firstlineno}", f"{cls.__name__} is a PyLayer")
            site = f"{cause.line}:apply"
            if self.program.is_symbolic:
                self._ladder.opaque.add(self._declare(site, cause))
            first = len(self.program.probes) if self.program.is_symbolic else None
            found = self._region(site, cause, function, args, kwargs)
            if probe := self.program.probe if first is None else self.program.probes[first]:
                probe.region.has_own_backward = True
            return found

        def register_hook(tensor: Any, hook: Any) -> Any:
            if self.program.is_symbolic:
                raise GraphBreak("a tensor is given a gradient hook")
            self.program.note_write(tensor)
            if self.program.probe:
                self.program.probe.region.has_own_backward = True
            return _register_hook(tensor, hook)

        def recompute(function: Any) -> Any:
            """A library's own call of it marks a segment, as auto.recompute does."""

            def call(*args: Any, **kwargs: Any) -> Any:
                with marks.marking(RECOMPUTE, f"at {marks.last_op_id()}"):
                    return function(*args, **kwargs)

            return call

        yield paddle.nn.Layer, "__call__", layer_call
        yield paddle.autograd.PyLayer, "apply", classmethod(apply)
        yield paddle.Tensor, "register_hook", register_hook
        yield interface, "recompute", recompute
        yield _global_parameter_recorder, "get", lambda _, tensor: self.program.converted(tensor)

    def _collective(self, name: str) -> None:
        if name == "all_gather":
            self._ladder.gathering_line = Stack.here().line or "the model"
        if not self.program.is_symbolic and self.program.probe:
            self.program.probe.region.parts[-1].communicates = True
        elif self._ladder.view is View.APART:
            raise GraphBreak(f"it calls {name}")

    def _overwrite(self, target: Any, new: Any) -> None:
        if self.program.is_symbolic:
            target = self.program.converted(target)
            self.program.write(target, new if target.stop_gradient else target + (new - target).detach())
        else:
            overwrite(target, new)

    def _declare(self, site: str, cause: Cause) -> str:
        """A call that is always a region needs no attempt to find that out."""
        self._ladder.regions.setdefault(site, cause)
        return site

    def _recurrent(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cause = Cause(Stack.here().line, "nn.RNN calls its cell in a loop")
        self._ladder.opaque.add(site := self._declare(site_of(function.__code__), cause))
        return self._region(site, cause, function, args, kwargs)

    def _derivative(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        program = self.program
        if not program.is_symbolic:
            if program.is_mine and program.probe:
                program.probe.check_derivative()
            return function(*args, **kwargs)
        program.flush()
        if program.probes or program.lifter.has_rewritten or program.lifter.underived:
            raise GraphBreak("paddle.grad needs a derivative that static graphs lack")
        first, given = len(program.lifter.ops), inspect.signature(function).bind(*args, **kwargs).arguments
        with paddle.enable_grad():
            found = function(*args, **kwargs)
        program.flush(anywhere=True)
        kinds = {op.kind for op in program.lifter.ops[first:]}
        is_wrong = not kinds.isdisjoint(("einsum_grad", "set_value_grad"))  # Paddle's static rules for these are
        if is_wrong or any(each is None for each in found) or (given.get("create_graph") and program.lifter.underived):
            raise GraphBreak("paddle.grad needs a derivative that static graphs lack")
        return found if given.get("create_graph") else [each.detach() for each in found]

    def _region(self, site: str, cause: Cause, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        program, ladder, layers = self.program, self._ladder, self._model.layers
        if not program.is_symbolic:
            return function(*args, **kwargs)
        is_opaque, eager_layers, regions = site in ladder.opaque, set(ladder.eager_layers), set(ladder.regions)
        answers: dict[int, bool] = {}

        def nested(layer: Any) -> bool:
            if id(layer) not in answers:
                code = getattr(type(layer).forward, "__code__", None)
                is_free = not is_opaque and id(layer) in layers and layers[id(layer)][0] not in eager_layers
                answers[id(layer)] = is_free and not (code and site_of(code) in regions) and _has_weights(layer)
            return answers[id(layer)]

        sites = (site, *Stack.here(program.outermost).sites)
        region = Region(
            sites, cause, function, self._model, ladder, self.state, self._mode, paddle.is_grad_enabled(), nested
        )
        program.probes.append(probe := Probe(region, program))
        return probe.call(args, kwargs)

    def _on_call(self, frame: FrameType) -> Any:
        code, probe = frame.f_code, self.program.probe
        if (probe.region.activity if probe else self.compiled).add(frame):
            self._ladder.codes[site_of(code)] = code
            names, namespace = names_in(code), frame.f_globals if is_users(code.co_filename) else {}
            shadows = self._shadows_for(names, namespace) if namespace else {}
            self.state.expect({code.co_name, *names} - self._builtins.keys() - shadows.keys(), namespace)
            self.state.expect_methods(frame.f_locals.get("self"))
            for name, stand_in in shadows.items():
                undo = partial(namespace.update, {name: namespace[name]}) if name in namespace else None
                self._shadows.callback(undo or partial(namespace.pop, name, None))
                namespace[name] = stand_in
        if probe:
            probe.on_call(frame)
        elif self.finds_draws:
            self._on_line(frame.f_back or frame, "line", None)
            return self._on_line
        return None

    def _shadows_for(self, names: frozenset[str], namespace: dict[str, Any]) -> dict[str, Any]:
        """Stand-ins for built-in names, and for functions that the module has imported from `math`."""
        absent = self._builtins.keys() - namespace.keys() if self._builtins.keys() & names else ()
        imported = {name: FUNCTIONS.get(id(namespace.get(name))) for name in names if tracking.is_following()}
        return {name: self._builtins[name] for name in absent} | {name: each for name, each in imported.items() if each}

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.program.probe is None:
            self.program.draws.look(frame, self.program.outermost)
        return self._on_line


def _has_weights(layer: Any) -> bool:
    return any(len(each._parameters) for each in layer.sublayers(include_self=True))
