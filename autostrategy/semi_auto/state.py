"""A session's training state as a flat dict of whole tensors, and back."""

import json
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state.released import is_released
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.entries import OPAQUE
from autostrategy.checkpoint.load import load, schedule_state
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.engine.session import Session
from autostrategy.errors import CheckpointError
from autostrategy.graph.dtypes import widened

# JSON as bytes: the counts of updates, the loss scale and the like, and the name and slot behind each other key.
COUNTERS = "optimizer_counters"
_ORIGIN = "autostrategy_origin"

Slot = tuple[str, str]  # a tensor's name, and "param" or a part of the optimizer's state

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def register(session: Session) -> None:
    _sessions.add(session)


def whole(tensor: Tensor) -> Tensor:
    """`tensor`, or its values if it is a parameter that a DistModel has spread out. Every rank must ask."""
    for session in _sessions if is_released(tensor) else ():
        if session.placed and isinstance(session.model, LayerModel) and (weight := session.model.weight_of(tensor)):
            session.catch_up()
            return _copy(session.source.whole(weight.name))
    return tensor


def origin_of(tensor: Any) -> tuple[Session, str] | None:
    """The session whose state it is a copy of, and its key there."""
    identity, key = getattr(tensor, _ORIGIN, (None, ""))
    return next(((session, key) for session in _sessions if identity == _identity(session)), None)


def _identity(session: Session) -> object:
    """Not the session itself, which a state dict must not keep alive or take into a copy."""
    return vars(session).setdefault(_ORIGIN, object())


def set_origin(tensor: Tensor, session: Session, key: str) -> None:
    setattr(tensor, _ORIGIN, (_identity(session), key))


def key_of(name: str, slot: str) -> str:
    """In the form of Paddle's accumulators, but after the weight's key, which is the same in every process."""
    return f"{name}_{slot.removeprefix(OPAQUE)}_0"


def counters_tensor(counters: Mapping[str, Any], optimizer: str | None, slots: Mapping[str, Slot]) -> Tensor:
    text = json.dumps({"counters": counters, "optimizer": optimizer, "slots": slots}, sort_keys=True)
    return tensors.from_numpy(np.frombuffer(text.encode(), np.uint8), tensors.HOST)


def read_counters(tensor: Tensor) -> dict[str, Any]:
    try:
        found = json.loads(tensors.to_numpy(tensor).tobytes())
        return {key: found[key] for key in ("counters", "optimizer", "slots")}
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{COUNTERS} is not what state_dict() gave; pass that entry on as it is") from None


def _copy(tensor: Tensor) -> Tensor:
    return tensors.cast(tensors.from_numpy(tensors.to_numpy(tensor), tensors.HOST), tensors.dtype_name(tensor.dtype))


def gathered(session: Session, mode: str) -> dict[str, Tensor]:
    session.catch_up()
    with modes.eager():
        keys = session.compiler.model.keys  # its passes may drop weights
        found = {}
        if mode != "opt":
            weights = _weights(session, set(keys.values()))
            found = {key: weights[name] for key, name in keys.items()}
        if mode != "param":
            others = _weights(session, session.model.weights.keys() - keys.values())
            rest = {(name, "param"): tensor for name, tensor in others.items()} | dict(_moments(session))
            found |= {key_of(*slot): tensor for slot, tensor in rest.items()}
            optimizer = session.optimizer.name if session.optimizer else None
            slots = {key_of(*slot): slot for slot in rest}
            found[COUNTERS] = counters_tensor(asdict(session.source.counters), optimizer, slots)
    for key, tensor in found.items():
        set_origin(tensor, session, key)
    return found


def _weights(session: Session, names: set[str]) -> dict[str, Tensor]:
    """In the model's order, in which lazy weights draw their values."""
    values = ((name, session.source.whole(name)) for name in list(session.model.weights) if name in names)
    return {name: _copy(tensor) for name, tensor in values if tensor is not None}


def _moments(session: Session) -> Iterator[tuple[Slot, Tensor]]:
    """Zeros stand for those that no update has made yet, so that there is something to load into."""
    optimizer, source = session.optimizer, session.source
    for name, hyper in optimizer.hyperparams.items() if optimizer else ():
        weight, held = session.model.weights[name], source.moments(name)
        for slot in hyper.moments:
            if slot in held:
                yield (name, slot), _copy(source.whole(name, slot))
            elif not weight.frozen:
                yield (name, slot), tensors.full(weight.shape, 0, widened(weight.dtype), tensors.HOST)
        if optimizer and optimizer.is_opaque:
            yield from _own_state(session, name)


def _own_state(session: Session, name: str) -> Iterator[tuple[Slot, Tensor]]:
    """What an optimizer that does its own update keeps, which only the ranks of the weight's stage have."""
    assert session.optimizer is not None
    group, placed, what = session.axes.group("world"), session.placed, f"the gather of {name}"
    is_first = placed.steps_first(name) if placed and name in placed.bucket_of else group.rank == 0
    own = session.optimizer.own_state(name) if is_first else {}
    slots = group.exchange({slot: tensors.dtype_name(tensor.dtype) for slot, tensor in own.items()}, what)
    for dtypes, arrays in zip(slots, group.gather_arrays([tensors.to_numpy(each) for each in own.values()], what)):
        for (slot, dtype), array in zip(dtypes.items(), arrays):
            yield (name, OPAQUE + slot), tensors.cast(tensors.from_numpy(array, tensors.HOST), dtype)


def scatter(session: Session, given: Mapping[str, Any]) -> None:
    session.catch_up()
    model = session.compiler.model
    with modes.eager():
        described = read_counters(_as_tensor(COUNTERS, given[COUNTERS])) if COUNTERS in given else None
        slots: dict[str, Slot] = {key: (name, "param") for key, name in model.keys.items()}
        slots |= {key: (name, slot) for key, (name, slot) in (described["slots"] if described else {}).items()}
        _check_keys(session, [key for key in given if key not in slots and key != COUNTERS], given)
        values = {slots[key]: _as_tensor(key, given[key]) for key in slots if key in given}
        for (name, slot), tensor in values.items():
            weight = model.weights.get(name)
            if weight and tuple(tensor.shape) != weight.shape and not slot.startswith(OPAQUE):
                raise CheckpointError(
                    f"the state has the shape {list(tensor.shape)} for {name}, which has {list(weight.shape)}; "
                    "build the model that was saved"
                )
        if described is None:
            for (name, _), tensor in values.items():
                weight = model.weights[name]
                weight.param.set_value(tensors.cast(tensors.on_device(tensor), weight.dtype))
            return
        if missing := [key for key in described["slots"] if key not in given]:
            raise CheckpointError(f'the state lacks {missing[0]}; pass all of state_dict("opt"), or none of it')
        kept = _weights(session, {name for name in model.weights if (name, "param") not in values})
        values |= {(name, "param"): tensor for name, tensor in kept.items()}
        load(session, _InMemory(session, values, described))


def _as_tensor(key: str, value: Any) -> Tensor:
    refuse_sharded(value, f"the state's {key}")
    if not isinstance(value, paddle.Tensor | np.ndarray):
        raise CheckpointError(f"the state's {key} is a {type(value).__name__}; pass a tensor or an array")
    return whole(value) if isinstance(value, paddle.Tensor) else tensors.from_numpy(value, tensors.HOST)


def _check_keys(session: Session, unknown: list[str], given: Mapping[str, Any]) -> None:
    hyperparams = session.optimizer.hyperparams if session.optimizer else {}
    moments = {key_of(name, slot) for name, hyper in hyperparams.items() for slot in hyper.moments}
    if COUNTERS not in given and (stray := [key for key in unknown if key in moments]):
        raise CheckpointError(f'the state has {stray[0]} without {COUNTERS}; pass all of state_dict("opt")')
    if unknown and len(unknown) == len(given):
        raise CheckpointError(
            f"the model has none of the state's keys, such as {unknown[0]}; pass a dict like that of state_dict()"
        )
    if others := [key for key in unknown if key not in moments]:
        session.note(f"set_state_dict leaves out {listed(others)}, which the model does not have")


def listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


class _InMemory(Checkpoint):
    """Leaves the learning rate and its schedule as they are: as in Paddle, the script keeps those."""

    def __init__(self, session: Session, values: Mapping[Slot, Tensor], described: Mapping[str, Any]) -> None:
        optimizer, saved = session.optimizer, described["optimizer"]
        if optimizer and saved not in (None, optimizer.name):
            raise CheckpointError(
                f"the state is that of another optimizer ({saved}) than this {optimizer.name}; pass the weights "
                'alone, as state_dict("param") gives them'
            )
        self.folder = Path("the state dict")
        self.manifest = {"keys": session.model.keys, "counters": described["counters"], "optimizer": None}
        if optimizer and saved:
            rates = {"rate": optimizer.learning_rate(), "first_rate": optimizer.first_rate}
            kind = {"class": saved, "opaque": optimizer.is_opaque, "schedule": schedule_state(optimizer)}
            self.manifest["optimizer"] = kind | rates
        self._values: dict[str, dict[str, Tensor]] = {}
        for (name, slot), tensor in values.items():
            self._values.setdefault(name, {})[slot] = _copy(tensor)  # some are read only with the first batch

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def slots(self, name: str) -> list[str]:
        return list(self._values.get(name, ()))

    def describe(self, name: str, slot: str = "param") -> tuple[str, tuple[int, ...]]:
        tensor = self._values[name][slot]
        return tensors.dtype_name(tensor.dtype), tuple(tensor.shape)

    def read(self, name: str, slot: str = "param") -> np.ndarray:
        return np.asarray(self._values[name][slot].numpy())
