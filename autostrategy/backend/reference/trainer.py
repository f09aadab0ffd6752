"""Training with plain Paddle on one device, as a reference. Nothing here uses a graph or a pass."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.backend.state.scope import ScopeWeight
from autostrategy.errors import ModelError

Arrays = dict[str, np.ndarray]


class Part(NamedTuple):
    """Some samples, and the factor of their gradient. An update sums over its parts."""

    specs: Sequence[Spec]
    feeds: list[np.ndarray]
    factor: float


def fresh(optimizer: Any) -> Any:
    """A copy with the same parameters and settings, a schedule of its own, and no moments yet."""
    if isinstance(optimizer, list):
        return list(map(fresh, optimizer))
    twin = copy.copy(optimizer)
    twin._accumulators, twin._accumulators_holder, twin._already_create_accumulator = defaultdict(dict), {}, set()
    twin._master_weights, twin._learning_rate_map = {}, {}
    twin._learning_rate = copy.deepcopy(optimizer._learning_rate)
    twin._param_groups = optimizer._param_groups and [
        dict(group) if isinstance(group, dict) else group for group in optimizer._param_groups
    ]
    return twin


def fixed_rows(model: Model, specs: Sequence[Spec]) -> int | None:
    """The batch size that a static program declares, unless it takes any."""
    sources = model.declared().values() if isinstance(model, ProgramModel) else ()
    return next((s.shape[0] for s, spec in zip(sources, specs) if spec.has_rows and s.shape[0] > 0), None)


def is_eager(model: Model) -> bool:
    return not any(isinstance(weight, ScopeWeight) for weight in model.weights.values())


class ReferenceTrainer(ABC):
    """Starts from the weights that the model holds."""

    @staticmethod
    def of(model: Model, optimizer: Any, specs: Sequence[Spec]) -> "ReferenceTrainer":
        return (_Eager if is_eager(model) else _Static)(model, optimizer, specs)

    @abstractmethod
    def gradients(self, parts: Sequence[Part]) -> tuple[float, Arrays]:
        """The loss, and the unclipped gradient of each weight that has one."""

    @abstractmethod
    def update(self, parts: Sequence[Part]) -> float:
        """Returns the loss."""

    @abstractmethod
    def weight(self, name: str) -> np.ndarray: ...


class _Eager(ReferenceTrainer):
    def __init__(self, model: Any, optimizer: Any, specs: Sequence[Spec]) -> None:
        self._model, self._optimizer = model, optimizer
        self._params = {name: weight.param for name, weight in model.weights.items() if weight.is_parameter}
        # The batch and the learning rate follow weights that were swapped for float64 ones.
        self._widened = any(model.weights[n].dtype != tensors.dtype_name(p.dtype) for n, p in self._params.items())
        if self._widened:
            optimizer._dtype = paddle.float64
        if not parameters_of(optimizer):
            optimizer._parameter_list = optimizer._param_groups = list(self._params.values())
        self._clear(to_zero=False)

    @contextmanager
    def _backward(self, parts: Sequence[Part]) -> Iterator[float]:
        total = 0.0
        with self._model._in_mode("train"), modes.quiet():
            for specs, arrays, factor in parts:
                arrays = [a.astype("float64") if self._widened and a.dtype == "float32" else a for a in arrays]
                loss = self._model.caller("train", specs, [paddle.to_tensor(array) for array in arrays])["loss"]
                (loss * factor).backward()
                total += loss.item() * factor
        self._model.follow_assignments()
        yield total
        self._clear(to_zero=True)  # as `clear_grad()` does

    def _clear(self, to_zero: bool) -> None:
        for param in self._params.values():
            param.clear_gradient(to_zero)

    def gradients(self, parts: Sequence[Part]) -> tuple[float, Arrays]:
        with self._backward(parts) as loss:
            return loss, {name: _dense(p).copy() for name, p in self._params.items() if p.grad is not None}

    def update(self, parts: Sequence[Part]) -> float:
        with self._backward(parts) as loss:
            self._optimizer.step()
            return loss

    def weight(self, name: str) -> np.ndarray:
        return tensors.to_numpy(self._model.weights[name].read())


def _dense(param: Any) -> np.ndarray:
    if not param.grad.is_selected_rows():
        return tensors.to_numpy(param.grad)
    dense = np.zeros(param.shape, "float32")
    np.add.at(dense, param.grad.rows(), param.grad.numpy())
    return dense


class _Static(ReferenceTrainer):
    """Paddle's executor, on copies of the program and in a scope of its own."""

    def __init__(self, model: Any, optimizer: Any, specs: Sequence[Spec]) -> None:
        if any(isinstance(group, dict) for group in optimizer._param_groups or ()):
            raise ModelError(
                "Paddle's static minimize cannot serve as a reference for parameter groups; "
                "give the optimizer a plain list of parameters while verifying"
            )
        self._model, self._optimizer, self._specs = model, optimizer, specs
        self._scope, self._executor = modes.scope_for(self), paddle.static.Executor(modes.place())
        self._backward: tuple[Any, Any, list[str], dict[str, Any]] | None = None
        self._minimize: tuple[Any, Any, list[str]] | None = None
        self._variables = {name: weight.param.name for name, weight in model.weights.items()}
        for name, weight in model.weights.items():
            if (tensor := weight.read()) is not None:
                self._scope.var(self._variables[name]).get_tensor().set(tensors.to_numpy(tensor), modes.place())

    def _copy(self) -> tuple[Any, Any, list[str], dict[str, Any]]:
        """The ops that the loss needs as a new program, with its loss, its feeds' names and its parameters."""
        model = self._model
        if isinstance(model, ProgramModel):
            return self._cloned(model._needed(), model.fetches["loss"], list(model.declared().values()))
        specs = [s._replace(shape=(-1, *s.shape[1:])) if s.has_rows else s for s in self._specs]
        with (
            model._in_mode("train"),
            model._record_static(lambda batch: [model.caller("train", specs, batch)["loss"]], specs) as (
                ops,
                _,
                feeds,
                (loss,),
            ),
        ):
            return self._cloned(ops, loss, feeds)

    def _cloned(self, ops: Sequence[Any], loss: Any, feeds: Sequence[Any]) -> tuple[Any, Any, list[str], Any]:
        mapping, needed = paddle.pir.IrMapping(), {op.id() for op in ops}
        program = loss.block.program.clone(mapping)
        for old, new in reversed(list(zip(loss.block.ops, program.global_block().ops))):
            if old.id() not in needed and old.name() != "builtin.parameter":
                new.erase()
        params = {n: mapping.look_up(w.param) for n, w in self._model.weights.items() if w.is_parameter}
        for name, param in params.items():
            for setting in ("regularizer", "optimize_attr", "need_clip"):
                setattr(param, setting, getattr(self._model.weights[name].param, setting))
        return program, mapping.look_up(loss), [feed.name for feed in feeds], params

    def _run(self, program: Any, feed: Arrays, fetches: list[Any]) -> list[np.ndarray]:
        with modes.static(), modes.quiet(), paddle.static.scope_guard(self._scope):
            return self._executor.run(program, feed=feed, fetch_list=fetches)

    def gradients(self, parts: Sequence[Part]) -> tuple[float, Arrays]:
        if self._backward is None:
            program, loss, feeds, params = self._copy()
            params = {name: param for name, param in params.items() if not param.stop_gradient}
            with modes.building(program), modes.quiet():
                grads = paddle.static.gradients(loss, list(params.values()))
            self._backward = program, loss, feeds, {n: g for n, g in zip(params, grads) if g is not None}
        program, loss, feeds, wanted = self._backward
        totals: list[Any] = [0.0] * (1 + len(wanted))
        for _, arrays, factor in parts:
            found = self._run(program, dict(zip(feeds, arrays)), [loss, *wanted.values()])
            totals = [total + value * factor for total, value in zip(totals, found)]
        return totals[0].item(), dict(zip(wanted, totals[1:]))

    def update(self, parts: Sequence[Part]) -> float:
        *earlier, (_, arrays, factor) = parts
        before, carried = self.gradients(earlier) if earlier else (0.0, {})
        if self._minimize is None:
            self._minimize = self._minimizing(factor, carried)
        program, loss, feeds = self._minimize
        feed = dict(zip(feeds, arrays)) | {f"carried.{name}": grad for name, grad in carried.items()}
        return before + self._run(program, feed, [loss])[0].item() * factor

    def _minimizing(self, factor: float, carried: Arrays) -> tuple[Any, Any, list[str]]:
        program, loss, feeds, params = self._copy()
        optimizer, startup = self._optimizer, paddle.static.Program()
        by_variable = {self._variables[name]: param for name, param in params.items()}
        own = [by_variable[param.name] for param in parameters_of(optimizer)]
        optimizer._parameter_list = optimizer._param_groups = own or None
        with modes.static(), modes.quiet(), paddle.static.program_guard(program, startup):
            objective = loss * factor
            for name, grad in carried.items():  # terms whose gradients are those of the earlier parts
                objective += (params[name] * paddle.static.data(f"carried.{name}", grad.shape, grad.dtype)).sum()
            optimizer.minimize(objective)
        self._run(startup, {}, [])
        return program, loss, feeds

    def weight(self, name: str) -> np.ndarray:
        return np.array(self._scope.var(self._variables[name]).get_tensor())
