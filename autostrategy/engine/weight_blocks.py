"""Blocks within which the model holds other weights than it does while it trains: whole ones, or their averages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from autostrategy.backend import modes, tensors
from autostrategy.backend.state import residence
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.engine.session import Session
from autostrategy.errors import StrategyError
from autostrategy.graph.storage import EMA
from autostrategy.runtime.checksums import checksum
from autostrategy.runtime.optim.averages import Averaged
from autostrategy.runtime.state.sources import Source
from autostrategy.runtime.stateful_pass import StatefulPass, hooks


def _is_as_lent(weight: Weight, digest: int | None) -> bool:
    return not weight.moved and checksum(weight.read()) == digest


@contextmanager
def whole_weights(session: Session) -> Iterator[None]:
    """A weight that is left as it was is not written back, which would round its master."""
    if session.is_lent:
        yield
        return
    session.catch_up()
    session.check_model_has_values()
    state, lent = session.placed, dict[str, int | None]()
    is_compressed = bool(hooks(session.compiler, StatefulPass.shown))
    shown = set(session.compiler.model.keys.values())
    try:
        with modes.eager():
            for name, weight in list(session.model.weights.items()):
                if name not in shown or (state and name not in state.bucket_of):
                    continue
                if state and is_compressed:
                    whole = tensors.from_numpy(session.whole(name))
                else:
                    whole = session.source.whole(name)
                if whole is not None and (is_compressed or not state or not weight.is_shared):
                    weight.follow(tensors.cast(whole, weight.dtype))
                    lent |= {name: checksum(weight.read())} if state else {}
        session.is_lent = True
        yield
    finally:
        session.is_lent = False
        with modes.eager():
            for name, digest in lent.items() if state else ():
                (weight := session.model.weights[name]).separate()
                if _is_as_lent(weight, digest):
                    state.share(weight)  # type: ignore[union-attr]
                else:
                    weight.disown()
    session.catch_up()


@contextmanager
def ema_weights(session: Session) -> Iterator[None]:
    if not session.strategy.ema.enable:
        raise StrategyError("ema_weights: no average is kept; set ema.enable in the strategy")
    if session.averaged:
        yield
        return
    session.catch_up()
    try:
        _swap_in(session)
        yield
    finally:
        _swap_out(session)


@contextmanager
def training_state(session: Session) -> Iterator[None]:
    """Leave `ema_weights` for a while, as a callback that saves during validation needs."""
    if not session.averaged or session.is_lent:
        yield
        return
    _swap_out(session)
    try:
        yield
    finally:
        _swap_in(session)


def _swap_in(session: Session) -> None:
    """The averages are placed as weights of their own, so the training state is not touched."""
    training, state, weights = session.source, session.placed, session.model.weights
    session.averaged = ExitStack()
    if EMA not in training.counters.metadata:  # before the first update, the weights are their own average
        return
    with modes.eager():
        loose = (name for name, weight in weights.items() if not (state and name in state.bucket_of))
        own = {name: weights[name].read() for name in loose if residence.is_resident(weights[name])}
        session.averaged.callback(_bring_back, session, training, own)
        session.swap_source(averaged := Averaged(training, session.model))
        if session.compiler.layout is not None:
            session.state()
            return
        for name in (name for name in own if EMA in training.moments(name)):
            weights[name].follow(averaged.whole(name))


def _swap_out(session: Session) -> None:
    if undo := session.averaged:
        session.averaged = None
        with modes.eager():
            undo.close()


def _bring_back(session: Session, training: Source, own: dict[str, Tensor]) -> None:
    session.swap_source(training)
    state = session.placed
    for name, weight in session.model.weights.items():
        if state and name in state.bucket_of:
            state.share(weight)
        elif name not in own:
            weight.release()
        elif own[name] is not None:
            weight.follow(own[name])
    if state:
        state.writes.settle()
