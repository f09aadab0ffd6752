"""Which parts of the training state this rank writes. Every element has one writer, and nothing is gathered."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from autostrategy.backend import host, tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.state import residence
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint.shards import Entry, Part
from autostrategy.graph import Member
from autostrategy.graph.dtypes import ITEMSIZE, widened
from autostrategy.runtime.state.buckets import BucketState
from autostrategy.runtime.state.sources import Source, Unplaced
from autostrategy.runtime.state.training_state import State

OPAQUE = "optimizer."  # starts the slots that the user's own optimizer keeps
_PIECE = 1 << 20  # elements read at a time


def entries_of(source: Source, model: Model, optimizer: Optimizer | None, rank: int) -> list[Entry]:
    if isinstance(source, State):
        entries = [entry for bucket_state in source.buckets.values() for entry in _bucketed(source, bucket_state)]
        entries += _loose(source) if rank == 0 else ()
    else:
        assert isinstance(source, Unplaced)
        entries = list(_unplaced(source, model)) if rank == 0 else []
    if optimizer is not None and optimizer.is_opaque:
        for name in filter(partial(_has_first_copy, source, rank), optimizer.hyperparams):
            entries += (_whole(name, OPAQUE + slot, state) for slot, state in optimizer.own_state(name).items())
    return entries


def _has_first_copy(source: Source, rank: int, name: str) -> bool:
    if isinstance(source, State) and name in source.bucket_of:
        return source.steps_first(name)
    return rank == 0


def _pieces(read: Callable[[int, int], Tensor], start: int, stop: int, dtype: str) -> Iterator[np.ndarray]:
    for low in range(start, stop, _PIECE):
        yield host.elements(tensors.cast(read(low, min(low + _PIECE, stop)), dtype))


def _streamed(tensor: Tensor, part: Part) -> Iterator[np.ndarray]:
    return _pieces(partial(tensors.window, tensor.reshape([part.stop])), 0, part.stop, part.dtype)


def _whole(name: str, slot: str, tensor: Tensor) -> Entry:
    part = Part.whole(name, slot, tensors.dtype_name(tensor.dtype), tensor.shape)
    return part, partial(_streamed, tensor, part)


def _bucketed(state: State, bucket_state: BucketState) -> Iterator[Entry]:
    for member, low, high in bucket_state.bucket.within(*state.share_of(bucket_state)):
        if not state.has_first_copy(member.name):
            continue
        weight = state.model.weights[member.name]
        for slot, kept_in in {
            "param": bucket_state.exact,
            **{moment: moment for moment in bucket_state.bucket.moments},
        }.items():
            dtype = bucket_state.specs[kept_in].dtype
            dtype = max(weight.dtype, dtype, key=ITEMSIZE.__getitem__) if slot == "param" else dtype
            part = Part(member.name, slot, dtype, weight.shape, low - member.offset, high - member.offset)
            entry = _in_whole(state, member, part, bucket_state.slot(kept_in).read)
            if entry[0].start < entry[0].stop:
                yield entry


def _in_whole(state: State, member: Member, part: Part, read: Callable[[int, int], Tensor]) -> Entry:
    """`part` counts the elements of this rank's shard. The result says where they lie in the whole weight."""
    shards, start, stop = state.shards(member.name), part.start, part.stop
    if len(shards) > 1:  # the first is then along the first dimension, and so one run of elements
        ((first, last),), unit = state.ranges(member.name, shards[0]), math.prod(member.shape[1:])
        stop = max(min(stop, (last - first) * unit), start)
        part = replace(part, start=first * unit + start, stop=first * unit + stop)
    pieces = partial(_pieces, read, member.offset + start, member.offset + stop, part.dtype)
    if not shards:
        return part, pieces
    part = replace(part, axis=shards[-1].dim, ranges=state.ranges(member.name, shards[-1]))
    return _without_padding(part, pieces, member.shape)


def _without_padding(part: Part, pieces: Callable[[], Iterable[np.ndarray]], held_shape: Sequence[int]) -> Entry:
    """`part` counts the elements of `held_shape`, which may be longer along its axis than its ranges are."""
    assert part.axis is not None
    unit = math.prod(held_shape[part.axis + 1 :])
    row, real = held_shape[part.axis] * unit, sum(stop - start for start, stop in part.ranges) * unit
    if row == real:
        return part, pieces

    def unpadded() -> Iterator[np.ndarray]:
        at = part.start
        for piece in pieces():
            head, rest = np.split(piece, [-at % row])  # the end of a row that an earlier piece began
            rows, tail = np.split(rest, [len(rest) // row * row])
            yield from (head[: max(real - at % row, 0)], rows.reshape(-1, row)[:, :real], tail[:real])
            at += len(piece)

    start, stop = (at // row * real + min(at % row, real) for at in (part.start, part.stop))
    return replace(part, start=start, stop=stop), unpadded


def _loose(state: State) -> Iterator[Entry]:
    def dormant(part: Part) -> Iterator[np.ndarray]:
        return _streamed(state.dormant[part.name][part.slot], part)

    for name, weight in state.model.weights.items():
        if name not in state.bucket_of and (value := state.value(name)) is not None:
            yield _whole(name, "param", value)
        elif name in state.bucket_of and 0 in weight.shape:
            yield Part.whole(name, "param", weight.dtype, weight.shape), list
        for slot in state.dormant.get(name, ()):  # it may still be on the disk, so it is not read yet
            part = Part.whole(name, slot, widened(weight.dtype), weight.shape)
            yield part, partial(dormant, part)


def _unplaced(source: Unplaced, model: Model) -> Iterator[Entry]:
    def pieces(part: Part) -> Iterator[np.ndarray]:
        with residence.borrowed(model.weights.get(part.name)):
            yield from _streamed(source.local(part.name, part.slot), part)

    for name, slot, dtype, shape in source.contents():
        part = Part.whole(name, slot, dtype, shape)
        yield part, partial(pieces, part)
