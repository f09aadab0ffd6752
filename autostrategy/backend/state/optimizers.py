"""Reading the user's optimizer as the hyperparameters of each weight."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau
from paddle.regularizer import L1Decay, L2Decay

from autostrategy.backend import modes, tensors
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError

_KINDS = {
    paddle.optimizer.SGD: "sgd",
    paddle.optimizer.Momentum: "momentum",
    paddle.optimizer.Adam: "adam",
    paddle.optimizer.AdamW: "adamw",
    paddle.optimizer.Lamb: "lamb",
}
_ACCUMULATORS = {"beta1_pow": "beta1_pow_acc", "beta2_pow": "beta2_pow_acc"}


@dataclass(frozen=True)
class Clip:
    kind: str  # "value", "norm" or "global_norm"
    limit: float
    low: float = 0.0
    group: int = 0  # eager Paddle clips each parameter group by its own norm


@cache
def _momentum_rescales(place: str) -> bool:
    """CUDA's kernel applies `rescale_grad`, the CPU's ignores it, and a plugin's may do either."""
    with modes.eager():
        param, grad, velocity, rate = (tensors.full([1], value, "float32") for value in (0, 1, 0, 1))
        paddle._C_ops.momentum_(param, grad, velocity, rate, None, 0.0, False, "", 0.0, False, 0.5)
        return bool(velocity.item() == 0.5)


@dataclass(frozen=True)
class ParamHyperparams:
    """The optimizer sees (clip(grad) + l1 * sign(weight)) * rescale + l2 * weight."""

    kind: str  # one of _KINDS, or "other" where the user's own optimizer does the update
    clip: Clip | None = None
    rate: float = 1.0  # times the learning rate
    l1: float = 0.0
    l2: float = 0.0
    rescale: float = 1.0
    decay: float = 0.0  # decoupled
    beta1: float = 0.0  # or the momentum
    beta2: float = 0.0
    epsilon: float = 0.0
    nesterov: bool = False
    amsgrad: bool = False
    always_adapt: bool = False
    first_powers: tuple[float, float] = (0.0, 0.0)  # of the betas, in a weight's first update
    lazy: bool = False  # rows that a sparse gradient lacks are left as they are
    densifies: bool = False  # a regularizer gives a sparse gradient every row
    member: int = 0  # of a list of optimizers, the one that has the weight

    @property
    def moments(self) -> tuple[str, ...]:
        if self.kind in ("adam", "adamw", "lamb"):
            return ("moment1", "moment2", "moment2_max") if self.amsgrad else ("moment1", "moment2")
        return ("velocity",) if self.kind == "momentum" else ()


class _Own(NamedTuple):
    """The settings that may differ between the weights of a group."""

    rate: float
    decays: bool
    clips: bool
    regularizer: type | None
    coefficient: float
    overrides: bool  # the regularizer is the parameter's, and replaces the optimizer's


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    """The parameter groups; none if the optimizer was given a plain list or nothing."""
    return [group for group in optimizer._param_groups or () if isinstance(group, dict)]


def parameters_of(optimizer: Any) -> list[Any]:
    if optimizer is None:
        return []
    if isinstance(optimizer, list | tuple):
        return [param for member in optimizer for param in parameters_of(member)]
    refuse_sharded(optimizer, "the optimizer")
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise ModelError(f"the optimizer is a {type(optimizer).__name__}; pass one from paddle.optimizer")
    grouped = [param for group in _groups(optimizer) for param in group["params"]]
    return grouped or list(optimizer._parameter_list or ())


class _Watched(defaultdict[str, dict[str, Tensor]]):
    """An optimizer's accumulators. Its state_dict() asks for their number first, and its step() never does."""

    on_export: Callable[[], None]

    def __len__(self) -> int:
        self.on_export()
        return super().__len__()


class Optimizer:
    def __init__(
        self, optimizer: Any, weights: Mapping[str, Weight], adopt: Callable[[Any], Weight | None] = lambda _: None
    ) -> None:
        """`adopt` makes a weight of a parameter that a later group brings from outside the model."""
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            raise ModelError("LBFGS evaluates the loss many times in one update; use a first-order optimizer")
        self.user, self.weights = optimizer, weights
        self.name = type(optimizer).__name__
        self._kind = _KINDS.get(type(optimizer), "other")
        self._twin: Any = None
        self._copied: dict[str, Any] = {}  # the user's attributes, as the twin last got them
        self.first_rate = self.learning_rate()
        self._known: dict[Any, Weight] = {}
        self._adopt, self._loaded = adopt, optimizer._accumulators_holder
        self._every = [weight.param for weight in weights.values() if weight.is_parameter]
        self._params: dict[str, Any] = {}  # those that it steps
        self._likes: dict[str, str] = {}
        self.hyperparams: dict[str, ParamHyperparams] = {}
        self.is_opaque = False
        self._parked: dict[str, Callable[[], dict[str, Tensor]]] = {}
        self.refresh()

    @property
    def members(self) -> "list[Optimizer]":
        """One for each of the user's optimizers."""
        return [self]

    def rescan(self) -> None:
        """The model's weights have been listed anew, and their names may have moved."""
        for name in list(self._parked):
            self.set_own_state(name, self.own_state(name))
        self._every = [weight.param for weight in self.weights.values() if weight.is_parameter]
        self._known, self._params = {}, {}
        self.refresh()

    def learning_rate(self) -> float:
        return float(self.user.get_lr())

    @property
    def schedule(self) -> Any:
        rate = self.user._learning_rate
        return rate if isinstance(rate, LRScheduler) else None

    @property
    def schedules(self) -> list[Any]:
        """Each once, though several members may share it."""
        return list({id(each.schedule): each.schedule for each in self.members if each.schedule is not None}.values())

    def tick(self, loss: float) -> None:
        for schedule in self.schedules:
            schedule.step(*[loss] * isinstance(schedule, ReduceOnPlateau))

    def set_rate(self, rate: float) -> None:
        with modes.eager():
            self.user.set_lr(rate)

    def refresh(self) -> None:
        """Read the settings as they are now, as eager Paddle does on every step."""
        hyperparams = {weight.name: hyper for weight, hyper in self._read_hyperparams()}
        is_opaque = any(hyper.kind == "other" for hyper in hyperparams.values())
        if self.hyperparams and is_opaque != self.is_opaque:
            raise ModelError(
                f"this {self.name} gained or lost a regularizer of your own class, and its moments cannot move to "
                "the other kind of update; use L1Decay or L2Decay, or keep such a regularizer from the start"
            )
        if is_opaque:
            hyperparams = {
                name: ParamHyperparams("other", r.clip, lazy=r.lazy, densifies=r.densifies)
                for name, r in hyperparams.items()
            }
        self.hyperparams, self.is_opaque = hyperparams, is_opaque
        for name, like in self._likes.items():
            self.train_like(name, like)

    def train_like(self, name: str, like: str) -> None:
        """Give a weight that a pass has added the hyperparameters of one of the model's, now and after each change."""
        self._likes[name] = like
        self.hyperparams[name] = self.hyperparams.get(like) or next(iter(self.hyperparams.values()))

    def moments(self) -> dict[str, tuple[str, ...]]:
        """The slots of each of the user's weights."""
        return {name: hyper.moments for name, hyper in self.hyperparams.items() if name not in self._likes}

    @property
    def has_own_step(self) -> bool:
        """Whether its step() is not that of a class in paddle.optimizer, and so may do anything."""
        owner = next(cls for cls in type(self.user).__mro__ if "step" in vars(cls))
        return not owner.__module__.startswith("paddle.optimizer.")

    @property
    def takes_rows(self) -> bool:
        """Whether it can matter to the update which rows a sparse gradient has."""
        return isinstance(self.user, paddle.optimizer.Adam) or (self._kind == "adamw" and not self.is_opaque)

    def watch_exports(self, on_export: Callable[[], None]) -> None:
        """Call this whenever the user's optimizer is asked for its state, which lacks what the engine keeps."""
        watched = _Watched(dict, self.user._accumulators.items())
        watched.on_export = on_export
        self.user._accumulators = watched

    def was_loaded(self) -> bool:
        """Whether the user's set_state_dict() has run since the last call."""
        before, self._loaded = self._loaded, self.user._accumulators_holder
        return before is not self._loaded and bool(self._loaded) and not self.is_opaque

    def _weight_of(self, param: Any) -> Weight:
        if _key(param) not in self._known:
            self._known = {_key(weight.param): weight for weight in self.weights.values()}
        if _key(param) not in self._known:
            if (weight := self._adopt(param)) is None:
                raise ModelError(f"the optimizer's parameter {param.name} is not in the program of the loss")
            self._known[_key(param)] = weight
        return self._known[_key(param)]

    def _read_hyperparams(self) -> Iterator[tuple[Weight, ParamHyperparams]]:
        groups = _groups(self.user)
        plain = {"params": parameters_of(self.user) or self._every, "grad_clip": self.user._grad_clip}
        for number, group in enumerate(groups or [plain]):
            settings = self.user
            if groups and self._kind != "other":
                settings = copy.copy(self.user)
                settings._update_param_group(group)
            shared = replace(self._of_group(settings), clip=_clip(group.get("grad_clip"), number))
            made: dict[_Own, ParamHyperparams] = {}  # this runs before every update, and most weights are alike
            for param in group["params"]:
                own = self._own(settings, param)
                yield self._weight_of(param), made.get(own) or made.setdefault(own, _of_weight(shared, own))

    def _of_group(self, settings: Any) -> ParamHyperparams:
        """What the weights of a group have in common."""
        if self._kind in ("sgd", "other"):
            return ParamHyperparams(self._kind, lazy=bool(getattr(settings, "_lazy_mode", False)))
        if self._kind == "momentum":
            l2 = float(settings._regularization_coeff) if settings._regularization_method else 0.0
            rescale = settings._rescale_grad if _momentum_rescales(str(modes.place())) else 1.0
            beta1, nesterov = _number(settings._momentum), settings._use_nesterov
            return ParamHyperparams("momentum", l2=l2, rescale=rescale, beta1=beta1, nesterov=nesterov)
        beta1, beta2, epsilon = (_number(getattr(settings, name)) for name in ("_beta1", "_beta2", "_epsilon"))
        # Paddle starts the power of a beta that is a tensor from the default.
        first, second = (
            default if isinstance(beta, paddle.Tensor) else float(beta)
            for beta, default in ((settings._beta1, 0.9), (settings._beta2, 0.999))
        )
        hyper = ParamHyperparams(self._kind, beta1=beta1, beta2=beta2, epsilon=epsilon, first_powers=(first, second))
        if self._kind == "lamb":
            return replace(hyper, decay=_number(settings._lamb_weight_decay), always_adapt=settings.always_adapt)
        decay = _number(settings._weight_decay) if self._kind == "adamw" else 0.0
        return replace(hyper, decay=decay, amsgrad=settings._amsgrad, lazy=bool(settings._lazy_mode))

    def _own(self, settings: Any, param: Any) -> _Own:
        own = getattr(param, "regularizer", None)
        rate, decays = float((getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)), True
        if self._kind == "lamb" and settings._exclude_from_weight_decay_fn:
            decays = not settings._exclude_from_weight_decay_fn(param)
        if self._kind == "adamw" and settings._apply_decay_param_fun:
            decays = bool(settings._apply_decay_param_fun(param.name))
        if self._kind == "adamw" and settings._lr_ratio:
            rate *= settings._lr_ratio(param)
        regularizer = own or settings.regularization
        kind = type(regularizer) if regularizer else None
        coefficient = float(regularizer._coeff) if kind in (L1Decay, L2Decay) else 0.0
        return _Own(rate, decays, _clips(param), kind, coefficient, bool(own))

    def accumulator(self, name: str, slot: str) -> Tensor | None:
        """State that the optimizer has from eager steps, or from its set_state_dict()."""
        param, slot = self.weights[name].param, _ACCUMULATORS.get(slot, slot)
        found = self.user._accumulators.get(slot, {}).get(param.name)
        if found is None and self.user._accumulators_holder:
            held = (self.user._accumulators_holder.get(f"{param.name}_{slot}_{n}") for n in range(4))
            found = next((paddle.to_tensor(state) for state in held if state is not None), None)
        return found if isinstance(found, paddle.Tensor) else None

    def own_state(self, name: str) -> dict[str, Tensor]:
        """What an opaque optimizer keeps for a weight, by slot."""
        if name in self._parked:
            return self._parked[name]()
        optimizer, param = self.eager(), self._params[name].name
        waiting = (
            (re.fullmatch(rf"{re.escape(param)}_(.+)_\d+", key), state)
            for key, state in optimizer._accumulators_holder.items()
        )
        found = {match[1]: paddle.to_tensor(state) for match, state in waiting if match}
        return found | {slot: states[param] for slot, states in optimizer._accumulators.items() if param in states}

    def has_own_state(self, name: str) -> bool:
        return name in self._parked or bool(self.own_state(name))

    def park(self, name: str, read: Callable[[], dict[str, Tensor]]) -> None:
        """Let go of a weight's state. `read` gives it when it is needed."""
        self.set_own_state(name, {})
        self._parked[name] = read

    def set_own_state(self, name: str, states: Mapping[str, Tensor]) -> None:
        """Replace it. The optimizer starts the slots that `states` lacks afresh."""
        self._parked.pop(name, None)
        optimizer, param = self.eager(), self._params[name].name
        for key in [key for key in optimizer._accumulators_holder if key.startswith(f"{param}_")]:
            del optimizer._accumulators_holder[key]
        optimizer._already_create_accumulator.discard(param)
        for held in optimizer._accumulators.values():
            held.pop(param, None)
        for slot, state in states.items():
            state.name = f"{param}_{slot}_0"
            optimizer._accumulators[slot][param] = state

    def step(self, updates: Mapping[str, tuple[Tensor, Tensor]], rows: Mapping[str, np.ndarray]) -> None:
        """Have the user's own optimizer update whole weights in place, from gradients that are clipped.

        The weights in `rows` get sparse gradients.
        """
        optimizer = self.eager()
        clips = [optimizer._grad_clip, *(group.get("grad_clip") for group in _groups(optimizer))]
        for name, (weight, grad) in updates.items():
            if name in self._parked:
                self.set_own_state(name, self.own_state(name))
            tensors.share(self._params[name].get_tensor(), weight)
            if name in rows:
                self._params[name].grad = _sparse(grad, rows[name])
            else:
                self._params[name]._copy_gradient_from(tensors.alias(grad))  # clearing it must not empty `grad`
        _set_clips(optimizer, [None] * len(clips))
        try:
            optimizer.step()
        finally:
            _set_clips(optimizer, clips)
        for name, (weight, _) in updates.items():
            tensors.assign(weight, tensors.alias(self._params[name]))
            self._params[name].clear_gradient(False)

    def eager(self) -> Any:
        """The user's optimizer, or a copy with eager parameters where it has static ones or none."""
        needs_twins = any(weight.needs_twin for weight in self.weights.values())
        for name in self.hyperparams.keys() - self._params.keys():
            self._params[name] = _eager_twin(self.weights[name]) if needs_twins else self.weights[name].param
        if not needs_twins and self.user._parameter_list:
            return self.user
        if self._twin is None:
            self._twin = copy.copy(self.user)
            self._twin._learning_rate_map = {}
        else:  # it takes what the user has changed, and keeps what its own steps have
            settings = vars(self.user).items()
            vars(self._twin).update((key, value) for key, value in settings if value is not self._copied.get(key))
        self._copied = dict(vars(self.user))
        for name, param in self._params.items():
            param.regularizer = self.weights[name].param.regularizer
            param.optimize_attr = self.weights[name].param.optimize_attr or {}
        groups = [
            {**group, "params": [self._params[self._weight_of(param).name] for param in group["params"]]}
            for group in _groups(self.user)
        ]
        self._twin._param_groups = self._twin._parameter_list = groups or [
            self._params[name] for name in self.hyperparams
        ]
        if self.schedule is None:
            self._twin.set_lr(self.learning_rate())
        return self._twin


def _of_weight(shared: ParamHyperparams, own: _Own) -> ParamHyperparams:
    hyper = replace(shared, clip=shared.clip if own.clips else None, densifies=own.regularizer is not None)
    if shared.kind == "other" or own.regularizer not in (None, L1Decay, L2Decay):
        return replace(hyper, kind="other")
    l1, l2 = (own.coefficient, 0.0) if own.regularizer is L1Decay else (0.0, own.coefficient)
    if not own.overrides:  # Momentum's kernel has a decay beside the optimizer's regularizer
        l2 = l2 * shared.rescale + shared.l2
    return replace(hyper, rate=own.rate, l1=l1, l2=l2, decay=shared.decay if own.decays else 0.0)


def _sparse(grad: Tensor, rows: np.ndarray) -> Tensor:
    """Those rows as a sparse gradient, which only an embedding's backward can make."""
    table, ids = tensors.alias(grad), tensors.from_numpy(rows)
    table.stop_gradient = False
    with paddle.enable_grad():
        paddle.nn.functional.embedding(ids, table, sparse=True).backward(paddle.gather(grad, ids))
    return table.grad


def _key(param: Any) -> Any:
    return param.name if isinstance(param, paddle.pir.Value) else id(param)


def _clips(param: Any) -> bool:
    return getattr(param, "need_clip", True) is not False


def _number(value: Any) -> float:
    return float(value.item(0) if isinstance(value, paddle.Tensor) else value)


def _clip(clip: Any, group: int) -> Clip | None:
    if clip is None:
        return None
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clip("value", clip.max, clip.min)
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clip("norm", clip.clip_norm)
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        return Clip("global_norm", clip.clip_norm, group=group)
    raise ModelError(
        f"the optimizer clips with {type(clip).__name__}, whose arithmetic is unknown; use "
        "paddle.nn.ClipGradByValue, ClipGradByNorm or ClipGradByGlobalNorm"
    )


def _set_clips(optimizer: Any, clips: list[Any]) -> None:
    optimizer._grad_clip = clips[0]
    for group, clip in zip(_groups(optimizer), clips[1:]):
        group["grad_clip"] = clip


def _eager_twin(weight: Weight) -> Any:
    return EagerParamBase(list(weight.shape), weight.dtype, name=weight.param.name)
