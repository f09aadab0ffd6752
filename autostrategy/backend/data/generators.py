"""The random generators that a dataset, a sampler or a transform keeps for itself."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.state import snapshots

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 200  # a longer list holds samples, not transforms
_LIBRARIES = sys.stdlib_module_names | {"paddle", "numpy", "autostrategy"}
_LEAVES = (ModuleType, str, bytes, int, float, type(None), np.ndarray, np.generic, paddle.Tensor)


class Generators:
    """Those within reach of `owners`, by their paths from there. An `epoch` counts as one, as it seeds a shuffle."""

    def __init__(self, *owners: Any) -> None:
        self._found = {path: each for path, each in _reachable(owners) if _state(each) is not None}

    def state(self) -> dict[str, Any]:
        return {path: _state(each) for path, each in self._found.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for path in self._found.keys() & states.keys():
            with suppress(TypeError, ValueError, KeyError):  # the script has put another kind there since
                _set_state(self._found[path], states[path])

    def with_global(self) -> dict[str, Any]:
        return snapshots.generators() | {"own": self.state()}

    def restore_with_global(self, states: Mapping[str, Any]) -> None:
        self.restore(states["own"])
        snapshots.set_generators(states)


def counters(dataset: Any) -> dict[str, int | float]:
    """The attributes within its reach that are numbers, by their paths."""
    return {
        f"{path}.{name}".partition(".")[2]: part
        for path, each in _reachable((dataset,))
        for name, part in _parts(each).items()
        if type(part) in (int, float) and part == part
    }


def _state(each: Any) -> Any:
    kind = type(each)  # isinstance would wake a lazy proxy
    if issubclass(kind, np.random.Generator):
        return _listed(each.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return _listed(each.get_state(legacy=False))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        version, words, gauss = each.getstate()
        return [version, list(words), gauss]
    if issubclass(kind, paddle.io.Sampler | paddle.io.Dataset) and type(vars(each).get("epoch")) is int:
        return each.epoch
    return None


def _set_state(each: Any, state: Any) -> None:
    if isinstance(each, np.random.Generator):
        each.bit_generator.state = state
    elif isinstance(each, np.random.RandomState):
        each.set_state(state)
    elif isinstance(each, random.Random):
        each.setstate((state[0], tuple(state[1]), state[2]))
    else:
        each.epoch = int(state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _reachable(owners: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """The nearest first."""
    waiting = deque((str(index), owner) for index, owner in enumerate(owners))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, each = waiting.popleft()
        if id(each) not in seen and not issubclass(type(each), _LEAVES):
            seen[id(each)] = each
            yield path, each
            waiting.extend((f"{path}.{name}", part) for name, part in _parts(each).items())


def _parts(each: Any) -> Mapping[Any, Any]:
    kind = type(each)
    if kind in (list, tuple, dict):
        if len(each) > _MOST_ITEMS:
            return {}
        return each if kind is dict else dict(enumerate(each))
    if kind is partial:
        return {"func": each.func, "args": each.args, **each.keywords}
    if kind in (MethodType, BuiltinFunctionType):
        return {"self": each.__self__, "func": getattr(each, "__func__", None)}
    if kind is FunctionType:
        return _names_in(each) if _is_users(each) else {}
    if issubclass(kind, type):
        return {"bases": each.__bases__, **vars(each)} if _is_users(each) else {}
    with suppress(AttributeError, TypeError):
        return {"class": kind, **object.__getattribute__(each, "__dict__")}
    return {}


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _names_in(function: Any) -> dict[str, Any]:
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found | {"defaults": function.__defaults__}
