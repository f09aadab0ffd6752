"""The moving averages of the weights, and of the buffers that forward writes."""

import math
from collections.abc import Iterator

from autostrategy.backend import tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.tensors import Tensor
from autostrategy.graph.ir import STORE
from autostrategy.graph.storage import EMA, Averaging
from autostrategy.runtime.optim.arithmetic import wide
from autostrategy.runtime.state.sources import PartReader, Source
from autostrategy.runtime.state.tiles import iter_tiles
from autostrategy.runtime.state.training_state import FrozenMoments, State

_RAMP = 2000  # updates, as in PaddleDetection


def _decay(averaging: Averaging, done: int) -> float:
    """For the update that follows `done` others."""
    if averaging.decay_type == "exponential":
        return averaging.decay * (1 - math.exp(-(done + 1) / _RAMP))
    bounds = {"mean": (done + 1) / (done + 2), "threshold": (done + 1) / (done + 10)}
    return min(averaging.decay, bounds.get(averaging.decay_type, 1.0))


def _shares(averaging: Averaging, done: int) -> tuple[float, float]:
    """Those of the old average and of the weights in the new one.

    Where a library corrects a sum when it reads it, the corrected value is kept here, so it holds under any settings.
    """
    decay = _decay(averaging, done)
    if averaging.decay_type not in ("threshold", "normal"):
        return (decay if done or averaging.decay_type != "exponential" else 0.0), 1 - decay
    before, now = 1 - _decay(averaging, max(done - 1, 0)) ** done, 1 - decay ** (done + 1)
    return decay * before / now, (1 - decay) / now


def _buffers(state: State, averaging: Averaging) -> Iterator[tuple[str, Tensor]]:
    """Those that forward writes, or has written earlier in training."""
    layout, shown = state.layout, set(state.model.keys.values()) - averaging.excluded
    written = (layout.names[op.args[0]] for op in layout.ops if op.impl is STORE)
    for name in dict.fromkeys((*written, *(name for name, kept in state.dormant.items() if EMA in kept))):
        value = state.value(name) if name in shown and name not in state.bucket_of else None
        if value is not None and value.is_floating_point():
            yield name, wide(value)


def begin(state: State) -> None:
    """Before a batch changes anything, start the averages that are missing from what they will follow."""
    if (averaging := state.layout.storage.averaging) is None:
        return
    is_first = EMA not in state.counters.metadata
    if not is_first and not state.is_new:
        return
    for bucket_state in state.buckets.values():
        missing = (member for member in bucket_state.owned() if is_first or member[0].name not in state.with_average)
        for _, start, stop in missing if EMA in bucket_state.specs else ():
            bucket_state.slot(EMA).write(start, wide(bucket_state.slot(bucket_state.exact).read(start, stop)))
    for name in state.dormant.keys() & {*state.bucket_of, *averaging.excluded}:  # a frozen weight is its own average
        state.dormant[name].drop(EMA)
    state.averaged_buffers = []
    for name, value in _buffers(state, averaging):
        kept = state.dormant.setdefault(name, FrozenMoments())
        kept.put(EMA, value.clone() if is_first or EMA not in kept else tensors.on_device(kept[EMA]).clone())
        state.averaged_buffers.append(name)
    state.is_new = False
    state.counters.metadata.setdefault(EMA, {"updates": 0})


def update(state: State) -> None:
    averaging = state.layout.storage.averaging
    assert averaging is not None
    done = state.counters.metadata[EMA]["updates"]
    kept, taken = _shares(averaging, done)

    def follow(average: Tensor, values: Tensor) -> None:
        # A step towards the values loses less to rounding than a sum of two products does.
        if math.isclose(kept + taken, 1):
            average.add_((wide(values) - average).scale_(taken))
        else:
            average.scale_(kept).add_(wide(values) * taken)

    for each in (each for each in state.buckets.values() if EMA in each.specs):
        for _, parts in iter_tiles(each, [EMA], lambda _: None, [EMA, each.exact]):
            follow(parts[EMA], parts[each.exact])
    for name in state.averaged_buffers:
        follow(state.dormant[name][EMA], state.value(name))
    state.counters.metadata[EMA] = {"updates": done + 1}


class Averaged(Source):
    """Another source's averages in the place of its weights."""

    def __init__(self, source: Source, model: Model) -> None:
        self._source, self._model, self.counters = source, model, source.counters

    def moments(self, name: str) -> tuple[str, ...]:
        return ()

    def part_reader(self, name: str) -> PartReader | None:
        return None if EMA in self._source.moments(name) else self._source.part_reader(name)

    def whole(self, name: str, slot: str = "param") -> Tensor | None:
        if EMA not in self._source.moments(name):
            return self._source.whole(name)
        return tensors.cast(self._source.whole(name, EMA), self._model.weights[name].dtype).clone()
