"""Tracing a Layer, built in eager or in static mode, with its loss."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from autostrategy.backend import modes
from autostrategy.backend.capture import autocast
from autostrategy.backend.capture.breaks import Stack, words_of
from autostrategy.backend.capture.calling import WRITE, Caller
from autostrategy.backend.capture.climbing import Climb
from autostrategy.backend.capture.examples import closed, fitted
from autostrategy.backend.capture.experts.proving import with_all_experts
from autostrategy.backend.capture.ladder import Cause, Ladder, View
from autostrategy.backend.capture.model import Model, ancestry, state_sources
from autostrategy.backend.capture.patching import replaced
from autostrategy.backend.capture.program import Scopes
from autostrategy.backend.capture.shapes import specialize
from autostrategy.backend.capture.shortcuts import without_layer_labels
from autostrategy.backend.capture.sizes.tracking import tracked
from autostrategy.backend.capture.specs import Spec, feed_types
from autostrategy.backend.state.scope import ScopeWeight
from autostrategy.backend.state.weights import EagerWeight, OwnedWeight, Weight
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Output
from autostrategy.graph.analysis import dce
from autostrategy.graph.binding import symbols_in


def _identity(tensor: Any) -> Hashable:
    return tensor.name if isinstance(tensor, paddle.pir.Value) else id(tensor)


class LayerModel(Model):
    def __init__(self, layer: Any, loss: Any, also: Sequence[Any] = (), **calling: Any) -> None:
        """`also` are the optimizer's parameters, which need not all be the layer's. `calling` is for `Caller`."""
        super().__init__()
        self.caller = Caller(layer, loss, bool(also), **calling)
        self._scan(also)

    def _scan(self, also: Sequence[Any]) -> None:
        layer = self.caller.model
        self._by_identity: dict[Hashable, Weight] = {}
        self._captured = self._counted = 0  # weights without a key, among the first so many
        self._roots = [(p, root) for p, root in self.caller.roots.items() if isinstance(root, paddle.nn.Layer)]
        self.layers = {
            id(sublayer): (path, sublayer)
            for prefix, root in reversed(self._roots)
            for path, sublayer in root.named_sublayers(prefix, include_self=True)
        }
        self._children = self._child_ids()
        self._ladders: dict[tuple[str, bool], Ladder] = {}
        owners: dict[Hashable, list[Any]] = {}
        for _, sublayer in self.layers.values():
            for param in (param for param in sublayer._parameters.values() if param is not None):
                owners.setdefault(_identity(param), [layer] if self._is_layer else []).append(sublayer)
        for prefix, root in self._roots:
            for key, tensor in root.state_dict().items():
                weight = self._adopt(f"{prefix}.{key}".lstrip("."), tensor, owners.get(_identity(tensor), ()))
                if root is layer:
                    self.keys[key] = weight.name
            for number, (key, tensor) in enumerate(root.named_buffers(prefix)):
                # Some libraries name a buffer after its tensor, whose number differs from process to process.
                self._adopt(re.sub(r"(?<=generated_tensor_)\d+$", str(number), key), tensor)
        for param in also:
            self.adopt(param)
        self._startup.find()
        self._tensors = self._own_tensors()
        self._swaps = 0  # of buffers for ones of another shape or type, which only a new trace can read

    def rescan(self, also: Sequence[Any]) -> None:
        owned = {name: weight for name, weight in self.weights.items() if isinstance(weight, OwnedWeight)}
        self.weights.clear()
        self.keys.clear()
        self._scan(also)
        self.weights.update(owned)

    def adopt(self, param: Any) -> Weight:
        weight = self._adopt(None, param)
        if not self._is_layer:
            self.keys[weight.name] = weight.name
        return weight

    @property
    def _is_layer(self) -> bool:
        return isinstance(self.caller.model, paddle.nn.Layer)

    def _adopt(self, name: str | None, tensor: Any, owners: Sequence[Any] = ()) -> Weight:
        if _identity(tensor) not in self._by_identity:
            name = name or self._next_captured()
            is_static = isinstance(tensor, paddle.pir.Value)
            weight = ScopeWeight(name, tensor, self._startup) if is_static else EagerWeight(name, tensor, owners)
            self.weights[name] = self._by_identity[_identity(tensor)] = weight
        return self._by_identity[_identity(tensor)]

    def _next_captured(self) -> str:
        added = islice(reversed(self.weights), len(self.weights) - self._counted)
        self._captured += sum(name.startswith("captured.") for name in added)
        self._counted = len(self.weights)
        return f"captured.{self._captured}"

    def condition(self) -> Hashable:
        flags = tuple((w.frozen, w.has_gradient_hooks()) for w in self.weights.values() if w.is_parameter)
        modes = tuple(layer.training for _, layer in self.layers.values())
        return flags, self._swaps, modes, self._settings() if self._is_static else ()

    @property
    def _is_static(self) -> bool:
        return isinstance(next(iter(self.weights.values()), None), ScopeWeight)

    def weight_of(self, tensor: Any) -> Weight | None:
        return self._by_identity.get(id(tensor))

    def _own_tensors(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): tensor
            for path, layer in self.layers.values()
            for held in (layer._parameters, layer._buffers)
            for name, tensor in held.items()
        }

    def follow_assignments(self) -> bool:
        now = self._own_tensors()
        others = [(self._tensors.get(place), now.get(place)) for place in self._tensors | now]
        others = [(old, new) for old, new in others if old is not new]
        if self._child_ids() != self._children or not all(self._follow(old, new, now) for old, new in others):
            if self._is_static:
                raise ModelError("a sublayer or a weight was replaced after the engine was made; make a new engine")
            return False
        self._tensors = now
        return True

    def _follow(self, old: Any, new: Any, now: dict[tuple[str, str], Any]) -> bool:
        """A buffer that is assigned anew keeps its place in the plans, if it fits."""
        if (weight := self._by_identity.get(id(old))) is None:
            return not isinstance(new, EagerParamBase)
        fits = isinstance(new, paddle.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
        is_shared = id(new) in self._by_identity or any(tensor is old for tensor in now.values())
        if fits and not (weight.is_parameter or is_shared):
            weight.param = new
            self._by_identity[id(new)] = self._by_identity.pop(id(old))
        elif weight.is_parameter or weight.name in self.keys.values():
            return False
        else:
            self._swaps += 1
        return True

    def _settings(self) -> tuple[Any, ...]:
        """The plain attributes of layers that were built in static mode, such as a dropout rate."""
        return tuple(
            value
            for _, layer in self.layers.values()
            for name, value in vars(layer).items()
            if type(value) in (bool, int, float, str) and name[0] != "_"
        )

    def _child_ids(self) -> list[int]:
        return [id(child) for _, layer in self.layers.values() for child in layer._sub_layers.values()]

    def start_training(self) -> None:
        """A model that is in training mode already keeps the layers that the user put in eval mode."""
        for _, root in self._roots:
            if not root.training:
                root.train()

    def _ladder(self, mode: str) -> Ladder:
        if (key := (mode, self.spreads_experts)) not in self._ladders:
            self._ladders[key] = Ladder(self.spreads_experts)
        return self._ladders[key]

    def lessons(self, mode: str) -> int:
        return self._ladder(mode).version

    def run_eagerly(self, mode: str, causes: Mapping[str, str]) -> bool:
        ladder = self._ladder(mode)
        new = [site for site in causes if site not in ladder.regions and ladder.can_intercept(site)]
        for site in new:
            ladder.widen([site], Cause(*causes[site].split(": ", 1)))
        return bool(new)

    def gathering_line(self, mode: str) -> str:
        return self._ladder(mode).gathering_line

    def trace(
        self, mode: str, specs: Sequence[Spec], example: Sequence[np.ndarray] | None = None, view: View = View.OWN
    ) -> Graph:
        self._ladder(mode).view = view
        if not self.follow_assignments():
            raise ModelError(
                "the model has other layers or weights than in the last batch; run one on every rank first"
            )
        with self._in_mode(mode), modes.quiet() as caught:
            graph = self._trace_static(mode, specs) if self._is_static else self._trace_eager(mode, specs, example)
            if self._is_static:
                _refuse_lost_writes(graph, [str(warning.message) for warning in caught])
            graph = specialize(dce(graph), {})
            if self.spreads_experts and graph.assumes:
                graph = with_all_experts(graph, lambda: specialize(dce(self._trace_eager(mode, specs, example)), {}))
        return graph

    def _trace_eager(self, mode: str, specs: Sequence[Spec], example: Sequence[np.ndarray] | None) -> Graph:
        types, roots = feed_types(specs), list(self.caller.roots.values())
        samples = next((spec.shape[0] for spec in specs if spec.has_rows), 1)
        if example is None and self.examples is not None:
            example = self.examples(*closed([samples]))
        ladder = self._ladder(mode) if samples > 0 else Ladder()  # an export's open batch size breaks other calls
        with modes.eager():
            call, feeds = partial(self.caller, mode, specs), fitted(example, types)
            climb, symbols = Climb(self, ladder, mode, roots, call, types, feeds), symbols_in(types)
            recording, ops, assumptions = climb.with_symbols(symbols) if symbols else climb.run()
        program = recording.program
        state = [(source, value, self._adopt(None, tensor)) for source, value, tensor in program.captured]
        outputs = {name: Output(value) for name, value in recording.outputs.items()}
        writes = program.lifter.weight_writes
        outputs |= {f"{WRITE}{weight.name}": Output(writes[value]) for _, value, weight in state if value in writes}
        return self._graph(ops, state, program.feeds, outputs).replace(assumes=assumptions)

    def _trace_static(self, mode: str, specs: Sequence[Spec]) -> Graph:
        scopes, call = Scopes(self.layers), paddle.nn.Layer.__call__

        def scoped(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            with scopes.calling(layer):
                return call(layer, *args, **kwargs)

        try:
            with (
                replaced([(paddle.nn.Layer, "__call__", scoped)]),
                autocast.marking_disabled_regions(),
                self._record_static(partial(self.caller, mode, specs), specs) as (ops, state, feeds, outputs),
            ):
                return self._lift(ops, state, feeds, outputs, scopes)
        except ModelError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in feed_types(specs))
            place = Stack.raising(error).line or "the model"
            raise ModelError(
                f"the model and its loss cannot be traced for the arrays {shapes}: {place}: {words_of(error)}"
            ) from error

    @contextmanager
    def _record_static(self, forward: Callable[..., Any], specs: Sequence[Spec]) -> Iterator[Any]:
        """A layer that was built in static mode can be called only in its own program, which is then restored."""
        program = next(iter(self.weights.values())).param.block.program
        block = program.global_block()
        before = {op.id() for op in block.ops}
        try:
            with modes.building(program), without_layer_labels(), tracked():
                feeds = _declared(specs)
                results = forward(feeds)
            # A buffer that was computed in the layer's constructor is an op of the program, not a variable.
            ops = ancestry(block.ops, before)
            yield ops, [(source, self._adopt(None, source)) for source in state_sources(ops)], feeds, results
        finally:
            for op in reversed(block.ops):
                if op.id() not in before and op.name() != "builtin.parameter":
                    op.erase()

    @contextmanager
    def _in_mode(self, mode: str) -> Iterator[None]:
        """Training goes by the layers' own modes, as an eager loop does."""
        before = [(layer, layer.training) for _, layer in self.layers.values()]
        for layer, training in before:
            layer.training = training and mode == "train"
        try:
            yield
        finally:
            for layer, training in before:
                layer.training = training

    in_mode = _in_mode


def _declared(specs: Sequence[Spec]) -> list[Any]:
    return [paddle.static.data(f"batch{i}", list(shape), dtype) for i, (shape, dtype) in enumerate(feed_types(specs))]


def _refuse_lost_writes(graph: Graph, warned: Sequence[str]) -> None:
    """Tracing turns `x.add_(y)` into `x.add(y)`, which changes the model if the result is not used."""
    kinds = {match[1] for text in warned if (match := re.search(r"mode, (\w+)_\(\) is the same as", text))}
    returned = {output.value for output in graph.outputs.values()}
    for op in graph.ops:
        if op.kind in kinds and op.result not in graph.users and op.result not in returned:
            raise ModelError(
                f"{op.source or 'the model'}: {op.kind}_() does not work in place in a static graph, so its "
                f"effect would be lost; assign the result, as in x = x.{op.kind}(...)"
            )
