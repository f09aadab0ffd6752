"""Running a region on a micro-batch's tensors, and differentiating it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import paddle
from greenlet import getcurrent, greenlet

from autostrategy.backend import tensors
from autostrategy.backend.capture import fetches
from autostrategy.backend.capture.breaks import GraphBreak, Stack, words_of
from autostrategy.backend.capture.experts.listed import rows_of
from autostrategy.backend.capture.ladder import Miss
from autostrategy.backend.capture.patching import replaced
from autostrategy.backend.capture.python_state import Change, holding
from autostrategy.backend.capture.regions.experts import Calls, same_values
from autostrategy.backend.capture.regions.lending import Lender
from autostrategy.backend.capture.regions.region import MOST_CALLS, Part, Region
from autostrategy.backend.capture.regions.trees import flattened
from autostrategy.backend.capture.regions.widening import widening
from autostrategy.backend.lower import executor
from autostrategy.backend.state import snapshots
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError

_WATCHED = 1 << 16  # elements. A frozen weight up to this size is checked for writes, as a batch norm's are.
_call_layer = paddle.nn.Layer.__call__


class MissError(BaseException):
    """The region does not go as it was traced. The model's own handlers must not catch this."""

    def __init__(self, miss: Miss) -> None:
        self.miss = miss


class Loan:
    """One input of a part, as the user's code sees it."""

    def __init__(self, given: Tensor, needs_gradient: bool, is_copied: bool) -> None:
        self.leaf = tensors.alias(given)
        self.leaf.stop_gradient = not needs_gradient
        self._is_copied = is_copied
        self.renew()

    def renew(self) -> None:
        """As it was given, for a call that starts again. Its gradients add up."""
        with paddle.enable_grad():
            self.tensor = self.leaf.clone() if self._is_copied else self.leaf
        self._version, self._stops = self.tensor.inplace_version, self.tensor.stop_gradient

    @property
    def gradient(self) -> Tensor | None:
        if (grad := self.leaf._grad_ivar()) is None or not grad._is_initialized():
            return None
        if grad.is_selected_rows():  # of a sparse embedding
            rows = paddle.to_tensor(grad.rows(), "int64")
            return paddle.index_add(paddle.zeros_like(self.leaf), rows, 0, grad._get_tensor_from_selected_rows())
        return tensors.alias(grad.contiguous())

    def is_written(self, now: Tensor, by_value: bool) -> bool:
        """Some kernels write an operand without counting that, which shows only in its values."""
        if now is not self.tensor or now.inplace_version != self._version or now.stop_gradient > self._stops:
            return True
        if not by_value or now is self.leaf:
            return False
        return tensors.to_numpy(now.detach()).tobytes() != tensors.to_numpy(self.leaf.detach()).tobytes()


def kept_copy(tensor: Tensor) -> Tensor:
    """The user's code may go on to change the tensor that it has handed over."""
    with paddle.enable_grad():
        return tensor.contiguous().clone()


class _Ran(NamedTuple):
    part: Part
    seed: int
    generators: Any
    changes: list[Change]  # to Python's state
    written: list[Tensor]


class Tape:
    """One call of a region, suspended wherever a compiled layer takes over."""

    def __init__(self, region: Region) -> None:
        self._region = region
        layers = [layer for _, layer in region.model.layers.values()]
        self._lacking: list[MissError] = []
        # `_absent` is no method: a cycle would keep the call's tensors until the collector runs.
        self._lender = Lender(layers, region.model.weight_of, partial(_absent, region, self._lacking))
        self._loans: dict[Part, list[Loan | None]] = {}
        self._results: dict[Part, list[Tensor]] = {}
        self._calls: Counter[int] = Counter()
        self._tracks_gradients = region.tracks_gradients
        self._call: Any = None
        self._inherited: list[Any] = []
        self._experts: dict[Part, Calls] = {}  # by the part that has called them
        self._calling: Calls | None = None
        self._history: list[_Ran] = []  # if the call is to start again

    def _miss(self, kind: str, key: str = "", detail: Any = None) -> MissError:
        return MissError(Miss(kind, self._region.cause.line, self._region.sites, key, detail))

    def forward(self, part: Part, given: Sequence[Tensor], seed: int) -> list[Tensor]:
        try:
            return self._forward(part, given, seed)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End a call that is suspended, now rather than whenever it is collected."""
        if self._call:
            with paddle.set_grad_enabled(self._tracks_gradients):
                self._call.throw()
        self._call = None

    def _forward(self, part: Part, given: Sequence[Tensor], seed: int) -> list[Tensor]:
        region, lender = self._region, self._lender
        loans = self._loans[part] = [self._loan(part, index, tensor) for index, tensor in enumerate(given)]
        is_kept, generators, changes = any(each.experts for each in region.parts), None, []
        if self._history and self._history[-1].part.experts:
            callee, gave, seed = *self._again(part), self._history[-1].seed
        else:
            state = region.state.contents() if is_kept and region.is_stateful else None
            generators = state and snapshots.generators()
            callee, gave = self._resume(part, seed)
            changes = list(region.state.changes(state)) if state else []
        if part.experts:
            self.close()
            callee, gave = part.callee, (self._experts[part].rows(part.results), [])
            self._tracks_gradients = part.callee_tracks_gradients
        if callee is not part.callee or (callee and self._tracks_gradients != part.callee_tracks_gradients):
            layers = region.model.layers
            raise self._miss("call", detail=[layers[id(each)][0] for each in (callee, part.callee) if each is not None])
        try:
            tree, results = flattened(gave, region.state.__contains__)
        except GraphBreak:
            tree = None
        if not (tree and part.gives and tree.matches(part.gives)):
            raise self._other_results(part)
        for index, (about, loan) in enumerate(zip(part.inputs, loans)):
            if loan is not None:
                now = lender.lent[about.key] if about.is_weight else loan.tensor
                if index in part.written:
                    results.append(now)
                elif loan.is_written(now, about.is_weight):
                    raise self._miss("write", about.key)
        self._check(part, results)
        if is_kept:
            self._history.append(_Ran(part, seed, generators, changes, results[len(results) - len(part.written) :]))
        self._results[part] = [kept_copy(result) for result in results]
        return [tensors.alias(result) for result in self._results[part]]

    def _again(self, last: Part) -> tuple[Any, Any]:
        """Run the call from its start, now that the experts have their results, up to where `last` ends."""
        region, history = self._region, self._history
        for change in (change for ran in reversed(history) for change in ran.changes):
            change.place.put(change.key, change.old)
        self._calls.clear()
        self._tracks_gradients = region.tracks_gradients
        parts = [*(ran.part for ran in history), last]
        for part in parts:
            for about, loan in zip(part.inputs, self._loans[part]):
                if loan is not None:
                    loan.renew()
                    if about.is_weight:
                        self._lender.lend(region.model.weights[about.key], loan.tensor)
        for before, ran, after in zip([None, *parts], history, parts[1:]):
            if before and before.experts:
                continue  # it is the second run of the part before it
            if ran.part.experts:
                self._experts[ran.part].answer(self._taken(after))
            if ran.generators:
                snapshots.set_generators(ran.generators)
            stop = self._resume(ran.part, ran.seed)
            if ran.part.experts and not (self._experts[ran.part].is_answered and self._wrote_alike(ran)):
                raise self._other_results(ran.part)
        return stop

    def _wrote_alike(self, ran: _Ran) -> bool:
        """What the call writes to its inputs was taken from its first run, and so must not depend on the experts."""
        inputs, loans = ran.part.inputs, self._loans[ran.part]
        now = (self._lender.lent[inputs[n].key] if inputs[n].is_weight else loans[n].tensor for n in ran.part.written)  # type: ignore[union-attr]
        return all(map(same_values, ran.written, now))

    def _taken(self, part: Part) -> Any:
        return part.takes.filled([loan and loan.tensor for loan in self._loans[part]])

    def called_weights(self, part: Part) -> list[str]:
        """Those of the experts that the part has called."""
        return self._experts[part].weights if part.experts else []

    def _other_results(self, part: Part) -> MissError:
        if part.callee is None:
            return self._miss("result")
        return self._miss("call", detail=[self._region.model.layers[id(part.callee)][0]])

    def _loan(self, part: Part, index: int, tensor: Tensor) -> Loan | None:
        about = part.inputs[index]
        if tensor is None:  # a buffer without memory, such as an RNN's dropout state
            self._lender.lent[about.key] = self._region.model.weights[about.key].param
            return None
        is_watched = index in part.written or (not about.needs_gradient and tensor.size <= _WATCHED)
        loan = Loan(tensor, about.needs_gradient, is_watched or not about.is_weight)
        if about.is_weight:
            self._lender.lend(self._region.model.weights[about.key], loan.tensor)
        return loan

    def _resume(self, part: Part, seed: int) -> tuple[Any, Any]:
        """Run until the call ends, or comes to a compiled layer. Returns that layer, and what the call hands over."""
        region, taken = self._region, self._taken(part)
        self._calling = part.experts and self._experts.setdefault(part, Calls(part.experts))
        if self._call is None:
            self._call = greenlet(lambda call: (None, region.function(*call[0], **call[1])))
            self._inherited = taken[2]
        self._call.parent = getcurrent()
        with (
            nullcontext() if region.mode == "train" else region.model.in_mode(region.mode),
            self._lending(),
            holding(region.inherits, self._inherited),
            replaced([(paddle.nn.Layer, "__call__", lambda *args, **kwargs: self._layer(*args, **kwargs))]),
            executor.seeded(seed),
            fetches.collected() as fetched,
            paddle.set_grad_enabled(self._tracks_gradients),
        ):
            try:
                callee, gave = self._call.switch(taken)
            except Exception as error:
                raise ModelError(f"{Stack.raising(error).line or region.cause.line}: {words_of(error)}") from error
            self._tracks_gradients = paddle.is_grad_enabled()
        return callee, (gave, fetched)

    @contextmanager
    def _lending(self) -> Iterator[None]:
        with self._lender.lending(), widening(self._region.model.weights.values()):
            for place, key in (each for part in self._loans for each in part.loose):
                self._lender.lend_loose(place, key)
            yield

    def _layer(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._calling and layer in self._calling and getcurrent() is self._call:
            rows = rows_of(args, kwargs)
            if rows is None or (found := self._calling.result(layer, rows)) is None:
                raise self._miss("call", detail=[self._calling.experts.listed.path])
            return found
        self._calls[id(layer)] += 1
        if getcurrent() is self._call and self._calls[id(layer)] <= MOST_CALLS and self._region.nested(layer):
            return self._call.parent.switch((layer, (args, kwargs)))
        return _call_layer(layer, *args, **kwargs)

    def _check(self, part: Part, results: Sequence[Tensor]) -> None:
        resized = []
        for about, result in zip(part.results, results):
            if tensors.dtype_name(result.dtype) != about.dtype or result.ndim != len(about.shape):
                raise self._other_results(part)
            resized += [(about.key, dim) for dim, size in enumerate(about.shape) if size not in (-1, result.shape[dim])]
            if not result.stop_gradient and not about.has_gradient and result.is_floating_point():
                raise self._miss("gradient", about.key)
        if resized:
            raise self._miss("size", detail=resized)

    def backward(self, part: Part, grads: dict[int, Tensor], wanted: Sequence[int]) -> list[Tensor | None]:
        """The gradients of the `wanted` inputs, from those of the results and what later parts have left."""
        results = self._results.pop(part)
        flowing = [index for index in grads if index < len(results) and not results[index].stop_gradient]
        if flowing:
            starts = [tensors.cast(grads[index], part.results[index].dtype) for index in flowing]
            # The tensors that the call holds across a compiled layer are differentiated once for each part.
            ends, retains = [results[index] for index in flowing], len(self._region.parts) > 1
            try:
                with self._lending():  # a PyLayer's backward may call layers, as a library's recompute does
                    paddle.autograd.backward(ends, starts, retains)
            except Exception as error:
                if self._lacking:
                    raise self._lacking[0] from None
                line = Stack.raising(error).line or self._region.cause.line
                raise ModelError(f"{line}: its backward pass failed: {words_of(error)}") from error
        for each, loans in self._loans.items():
            if any(_gradient(loans[index]) is not None for index in each.idle):
                raise self._miss("gradient", self._region.site)
        loans = self._loans[part]
        return [_gradient(loans[index]) if index < len(loans) else None for index in wanted]

    def zeros_like(self, part: Part, index: int) -> Tensor:
        loans = self._loans[part]
        loan = loans[index] if index < len(loans) else None
        return paddle.zeros_like(loan.leaf) if loan else tensors.full([1], 0, "float32")


def _absent(region: Region, lacking: list[MissError], weight: Weight) -> Tensor:
    """Paddle's backward pass would turn the error into one of its own, so it is listed too."""
    lacking.append(MissError(Miss("weight", region.cause.line, region.sites, weight.name)))
    raise lacking[-1]


def _gradient(loan: Loan | None) -> Tensor | None:
    return loan and loan.gradient
