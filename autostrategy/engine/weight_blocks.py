"""Blocks within which the model holds other weights than it does while it trains: whole ones, or their averages."""

from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from autostrategy.backend import modes, tensors
from autostrategy.backend.state import residence
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.engine.session import Session
from autostrategy.errors import StrategyError
from autostrategy.graph.storage import EMA
from autostrategy.runtime.optim.averages import Averaged
from autostrategy.runtime.stateful_pass import StatefulPass, hooks


def _digest(values: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensors.to_numpy(values).tobytes())


def _is_as_lent(weight: Weight, digest: int) -> bool:
    return not weight.moved and _digest(weight.read()) == digest


@contextmanager
def whole_weights(session: Session) -> Iterator[None]:
    """A weight that is left as it was is not written back, which would round its master."""
    if session.is_lent:
        yield
        return
    session.catch_up()
    session.check_model_has_values()
    state, lent = session.placed, dict[str, int]()
    is_compressed = bool(hooks(session.compiler, StatefulPass.shown))
    try:
        with modes.eager():
            for name, weight in list(session.model.weights.items()):
                if name not in session.compiler.model.keys.values() or (state and name not in state.bucket_of):
                    continue
                whole = session.source.whole(name)
                if state and is_compressed:
                    whole = tensors.from_numpy(session.whole(name))
                if whole is not None and (is_compressed or not state or not weight.is_shared):
                    weight.follow(tensors.cast(whole, weight.dtype))
                    lent |= {name: _digest(weight.read())} if state else {}
        session.is_lent = True
        yield
    finally:
        session.is_lent = False
        with modes.eager():
            for name, digest in lent.items() if state else ():
                if _is_as_lent(weight := session.model.weights[name], digest):
                    state.share(weight)  # type: ignore[union-attr]
                else:
                    weight.disown()
    session.catch_up()


@contextmanager
def ema_weights(session: Session) -> Iterator[None]:
    """The averages are placed as weights of their own, so the training state is not touched."""
    if not session.strategy.ema.enable:
        raise StrategyError("ema_weights: no average is kept; set ema.enable in the strategy")
    if session.is_averaged:
        yield
        return
    session.catch_up()
    training, state, weights = session.source, session.placed, session.model.weights
    with modes.eager():
        own = {name: weight.read() for name, weight in weights.items() if residence.is_resident(weight)}
        own = {name: values for name, values in own.items() if not (state and name in state.bucket_of)}
    is_swapped = EMA in training.counters.metadata  # before the first update, the weights are their own average
    session.is_averaged = True
    try:
        with modes.eager():
            if is_swapped:
                session.swap_source(averaged := Averaged(training, session.model))
            if is_swapped and session.compiler.layout is not None:
                session.state()
            elif is_swapped:
                for name in (name for name in own if EMA in training.moments(name)):
                    weights[name].follow(averaged.whole(name))
        yield
    finally:
        session.is_averaged = False
        if is_swapped:
            session.swap_source(training)
            with modes.eager():
                for name, weight in weights.items():
                    if state and name in state.bucket_of:
                        state.share(weight)
                    elif own.get(name) is not None:
                        weight.follow(own[name])
                    elif name not in own:
                        weight.release()
                if state:
                    state.writes.settle()
