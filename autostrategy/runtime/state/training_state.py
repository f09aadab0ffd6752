"""This rank's part of the weights and of the optimizer's state."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import paddle

from autostrategy.backend import host, tensors
from autostrategy.backend.capture.model import Model
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph import Graph, Shard
from autostrategy.graph.mesh import CONTEXT, EXPERT, PIPELINE, WORLD
from autostrategy.graph.storage import EMA, Offload
from autostrategy.runtime import collectives
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.offload.store import OffloadStore
from autostrategy.runtime.profiler.events import Profiler
from autostrategy.runtime.slots import OffloadedSlot
from autostrategy.runtime.state.buckets import BucketState
from autostrategy.runtime.state.sources import PartReader, Source, Unplaced
from autostrategy.runtime.state.tiles import tiles
from autostrategy.runtime.state.writes import Writes
from autostrategy.utils.terminal import show_name

# A read of a transposed matrix goes through all of it, so reads are as large as a rank's memory makes harmless.
_LEAST_READ, _READS = 1 << 20, 32  # elements, and reads that make up all that a rank holds


class FrozenMoments(Mapping[str, Tensor]):
    """A weight's moments while it is not trained, or a buffer's average. A checkpoint's are read when asked for."""

    def __init__(self) -> None:
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def keep(self, source: Source, name: str, slot: str) -> None:
        if isinstance(source, Unplaced):
            self._readers[slot] = partial(source.local, name, slot)
        elif isinstance(source, State) and slot in source.dormant.get(name, ()):
            self._readers[slot] = source.dormant[name]._readers[slot]
        else:
            self.put(slot, source.whole(name, slot))

    def put(self, slot: str, values: Tensor) -> None:
        self._readers[slot] = lambda: values

    def drop(self, slot: str) -> None:
        self._readers.pop(slot, None)

    def __getitem__(self, slot: str) -> Tensor:
        return self._readers[slot]()

    def __contains__(self, slot: object) -> bool:
        return slot in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class State(Source):
    """Weights that the layout puts in buckets are held by their stages; the rest is whole on every rank."""

    def __init__(self, layout: Graph, model: Model, axes: MeshGroups, source: Source, profiler: Profiler) -> None:
        self.layout, self.model, self.axes, self.profiler = layout, model, axes, profiler
        self.counters = source.counters
        # Each weight's place. For another ep rank's expert it is that of the weight that this rank has in its stead.
        self._stand_ins = {peer: name for name in layout.bucket_of for peer in layout.peers(name)}
        self.bucket_of = {peer: layout.bucket_of[name] for peer, name in self._stand_ins.items()}
        self.half_updated = False  # from an update's first change to its last
        self.assign: Callable[..., None] = tensors.assign  # by the optimizer's kernels, once it has run
        self.offload_store = OffloadStore(axes.world.rank, profiler)
        try:
            with self.offload_store.deferring():
                self.buckets = {
                    bucket.number: BucketState(
                        bucket, layout.storage, axes.index(bucket.shard_axis), self.offload_store
                    )
                    for bucket in layout.buckets
                    if axes.stage in self.layout.owners(bucket)
                }
            self.check_swaps("no weight was moved")
        except OSError as error:
            self.offload_store.close()
            raise StrategyError(str(error)) from None
        self._values: dict[str, Tensor] = {}
        # Frozen weights in low precision, as the user has written them since. A slow average would not move otherwise.
        self._rewritten: dict[str, Tensor] = {}
        self._rewritten_parts: dict[str, Tensor] = {}  # the same for those that are not whole here: this rank's range
        self.writes = Writes(self.buckets.values(), model.weights, axes)
        # The moments of weights that are frozen for now, which go on where they were if they thaw.
        self.dormant: dict[str, FrozenMoments] = {}
        self.is_new = True  # until the averages that it lacks are started
        self.with_average = {name for name in self.bucket_of if EMA in source.moments(name)}
        self.averaged_buffers: list[str] = []
        self.parked: dict[tuple[str, str], OffloadedSlot] = {}  # the state that the user's own optimizer has made
        for weight in list(model.weights.values()):
            self._take(weight, source)
        self.writes.settle()
        host.trim()

    def check_swaps(self, outcome: str) -> None:
        """Every rank must call it. All raise if a swap file has failed on any."""
        if self.layout.storage.staging:
            self.offload_store.agree(self.axes.group(WORLD), outcome)

    def offload(self, wanted: Callable[[BucketState, str], bool], offload: Offload) -> None:
        """Move the slots that are `wanted` off the device. They can still be read."""
        self.catch_up()
        self.round_masters()
        offload_store = OffloadStore(self.axes.world.rank, self.profiler)
        self._values.clear()
        for bucket_state in self.buckets.values():
            try:
                for slot in bucket_state.specs:
                    if wanted(bucket_state, slot):
                        bucket_state.offload(slot, offload_store, offload)
            finally:
                self._show(bucket_state)
        self.writes.settle()
        host.trim()

    def reload(self, only: str | None = None) -> None:
        wanted = [
            (bucket_state, slot)
            for bucket_state in self.buckets.values()
            for slot in bucket_state.offloaded
            if only in (None, slot)
        ]
        if wanted:
            self.catch_up()
            for bucket_state, slot in wanted:
                bucket_state.reload(slot)
                self._show(bucket_state)
            self.writes.settle()

    def catch_up(self) -> None:
        """Take over the weights that another engine has trained, or that the user has replaced, meanwhile."""
        self.writes.look()
        moved = [weight for weight in self.model.weights.values() if weight.moved]
        for weight in moved:
            if weight.is_lost:
                self.writes.lost.add(weight.name)
                continue
            whole = weight.read()
            _check_fit(weight, whole)
            self._values.pop(weight.name, None)
            if weight.name in self.bucket_of:
                copy = self._copy(weight)
                if copy is None or not paddle.equal_all(tensors.cast(copy, weight.dtype), whole):
                    self._write(weight.name, whole)
                    self._rewritten |= {} if copy is None else {weight.name: whole}
                self.share(weight)
            else:
                weight.follow(whole)
        if moved:
            self.writes.settle()

    def _edit(self, name: str, change: Callable[[Tensor], object]) -> None:
        """An in-place op on a released weight. The ranks that hold its parts must all call it."""
        weight, bucket_state = self.model.weights[name], self.bucket_state_of(name)
        # Other pipeline stages run it on zeros, so that all ranks draw the same random numbers.
        whole = (
            self._joined(bucket_state, name, bucket_state.exact)
            if bucket_state
            else tensors.full(weight.shape, 0, weight.dtype)
        )
        whole = tensors.cast(whole, weight.dtype)
        change(whole)
        _check_fit(weight, whole)
        if bucket_state:
            self._write(name, whole)
        else:
            self.writes.forget(name)

    def _write(self, name: str, whole: Tensor) -> None:
        self.writes.add(name, whole)
        if bucket_state := self.bucket_state_of(name):
            part, weight = self.part(name, whole), self.model.weights[name]
            for slot in {"param", bucket_state.exact}:
                bucket_state.fill(slot, name, part)
            self._rewritten_parts.pop(name, None)
            if self._is_rounded(weight) and self._copy(weight) is None:
                member, held = bucket_state.members[name], bucket_state.slot("param")
                start, stop = max(member.offset, held.start), min(member.end, held.stop)
                own = slice(start - member.offset, stop - member.offset) if start < stop else slice(0, 0)
                self._rewritten_parts[name] = part.reshape([-1])[own].clone()

    def shares_masters(self, bucket_state: BucketState) -> bool:
        """The model's own weights are then the masters, which the user may write to at any time between batches."""
        return (
            bucket_state.exact == "master"
            and not bucket_state.specs["master"].sharded
            and "master" not in bucket_state.offloaded
        )

    def round_masters(self) -> None:
        """Shared masters are rounded before each batch and not after each update, so no write to them is missed."""
        for bucket_state in filter(self.shares_masters, self.buckets.values()):
            for start, stop in tiles(0, bucket_state.bucket.numel):
                slot, masters = bucket_state.slot("param"), bucket_state.slot("master").read(start, stop)
                if isinstance(slot, OffloadedSlot):
                    slot.write(start, masters)
                else:
                    self.assign(slot.read(start, stop), masters)

    def take_moments(self, source: Source) -> None:
        """Go on from those that `source` has."""
        self.counters.powers |= source.counters.powers
        for name in self.model.weights:
            self._take_moments(name, source)

    def _show(self, bucket_state: BucketState) -> None:
        for name in bucket_state.members:
            self.share(self.model.weights[name])

    def share(self, weight: Weight) -> None:
        """The model's own copy of a bucketed weight follows ours where that is whole, and is released otherwise."""
        self.writes.reset()
        view = self._whole_view(weight.name)
        if view is not None and tensors.dtype_name(view.dtype) == weight.dtype:
            weight.follow(view)
        else:
            weight.release(self._edit, self._copy(weight))

    def _whole_view(self, name: str) -> Tensor | None:
        bucket_state = self.bucket_state_of(name)
        if bucket_state is None or self.shards(name) or bucket_state.specs[bucket_state.exact].sharded:
            return None
        return None if bucket_state.exact in bucket_state.offloaded else bucket_state.view(bucket_state.exact, name)

    def _is_rounded(self, weight: Weight) -> bool:
        bucket = self.bucket_of[weight.name]
        return not bucket.trainable and bucket.dtype != weight.dtype

    def _copy(self, weight: Weight) -> Tensor | None:
        """Of a frozen weight that lies whole in low precision, so that the model can still be called."""
        if not self._is_rounded(weight):
            return None
        return self._rewritten.get(weight.name, self._whole_view(weight.name))

    def bucket_state_of(self, name: str) -> BucketState | None:
        return self.buckets.get(self.bucket_of[name].number) if name in self.layout.bucket_of else None

    def share_of(self, bucket_state: BucketState) -> tuple[int, int]:
        """Replicas hold the same range of a bucket, so each measures and saves only a part of it."""
        axis, length = bucket_state.bucket.replica_axis, bucket_state.stop - bucket_state.start
        replica, replicas = self.axes.index(axis), self.axes.mesh[axis]
        return bucket_state.start + length * replica // replicas, bucket_state.start + length * (
            replica + 1
        ) // replicas

    def steps(self, name: str) -> bool:
        """Whether this rank updates a weight that lies within one shard."""
        held = self.bucket_state_of(name)
        return held is not None and held.start <= held.members[name].offset < held.stop

    def steps_first(self, name: str) -> bool:
        """And whether it is the first of the ranks that do."""
        return self.steps(name) and self.has_first_copy(name) and not self.axes.index(self.bucket_of[name].replica_axis)

    def shards(self, name: str) -> tuple[Shard, ...]:
        return self.layout.variables[self._stand_ins[name]].value.sharding.shards if name in self.bucket_of else ()

    def ranges(self, name: str, shard: Shard) -> list[tuple[int, int]]:
        """What this rank holds of one of a weight's dimensions."""
        length, axis = self.model.weights[name].shape[shard.dim], shard.mesh_axis
        return shard.ranges(length, self.axes.index(axis), self.axes.mesh[axis])

    def has_first_copy(self, name: str) -> bool:
        """Of this rank's part of a bucketed weight, along the axes that do not shard or replicate its bucket."""
        return name in self._first_copies

    @cached_property
    def _first_copies(self) -> frozenset[str]:
        axes, layout = self.axes, self.layout
        first = (name for name, bucket in layout.bucket_of.items() if axes.stage == layout.owners(bucket)[0])
        return frozenset(n for n in first if axes.has_first_copy([CONTEXT, *(s.mesh_axis for s in self.shards(n))]))

    def value(self, name: str) -> Tensor | None:
        """What the graph reads for a variable."""
        if name not in self._values:
            bucket_state = self.bucket_state_of(name)
            self._values[name] = bucket_state.view("param", name) if bucket_state else self.model.weights[name].read()
        return self._values[name]

    def _take(self, weight: Weight, source: Source) -> None:
        name = weight.name
        bucket, bucket_state = self.bucket_of.get(name), self.bucket_state_of(name)
        read = source.part_reader(name) if bucket is not None and weight.shape else None
        whole = None if read else source.whole(name)
        if bucket is None and whole is not None:
            weight.follow(tensors.cast(whole, weight.dtype))
        elif bucket_state is not None and read:
            self._take_parts(bucket_state, name, read)
        elif bucket_state is not None:
            for slot in {"param", bucket_state.exact}:
                bucket_state.fill(slot, name, self.part(name, whole))
        if bucket is not None:
            self.share(weight)
        self._take_moments(name, source)

    @cached_property
    def _read_at_once(self) -> int:
        return max(sum(each.stop - each.start for each in self.buckets.values()) // _READS, _LEAST_READ)

    def _take_parts(self, bucket_state: BucketState, name: str, read: PartReader) -> None:
        """Read only the rows of this rank's shard that meet its range of the bucket."""
        member = bucket_state.members[name]
        slots = [bucket_state.slot(slot) for slot in {"param", bucket_state.exact}]
        start = max(min(slot.start for slot in slots), member.offset) - member.offset
        stop = min(max(slot.stop for slot in slots), member.end) - member.offset
        if start >= stop:
            return
        index = {0: np.arange(member.shape[0])}
        for shard in self.shards(name):
            index[shard.dim] = np.concatenate([np.arange(*each) for each in self.ranges(name, shard)])
        row = math.prod(member.shape[1:])
        for first, last in tiles(start // row, -(-stop // row), max(self._read_at_once // row, 1)):
            positions, shape = index | {0: index[0][first:last]}, (last - first, *member.shape[1:])
            is_padding = not all(map(len, positions.values()))
            values = tensors.full(shape, 0, slots[0].dtype) if is_padding else read(positions)
            for dim, length in enumerate(shape):
                values = tensors.resized(values, dim, length)
            flat, at = values.reshape([-1]), member.offset + first * row
            for slot in slots:
                low, high = max(slot.start, at), min(slot.stop, at + flat.shape[0])
                if low < high:
                    slot.write(low, tensors.window(flat, low - at, high - at))

    def _take_moments(self, name: str, source: Source) -> None:
        bucket, bucket_state = self.bucket_of.get(name), self.bucket_state_of(name)
        for slot in source.moments(name):
            if bucket is None or slot not in bucket.moments:
                self.dormant.setdefault(name, FrozenMoments()).keep(source, name, slot)
                continue
            moment = source.whole(name, slot)
            if bucket_state is not None:
                bucket_state.fill(slot, name, self.part(name, moment))

    def part(self, name: str, whole: Tensor) -> Tensor:
        for shard in self.shards(name):
            dim, ranges = shard.dim, self.ranges(name, shard)
            parts = [paddle.slice(whole, [dim], [start], [stop]).contiguous() for start, stop in ranges]
            whole = tensors.resized(paddle.concat(parts, dim), dim, self.layout.variables[name].value.shape[dim])
        return whole

    def moments(self, name: str) -> tuple[str, ...]:
        held = self.bucket_of[name].moments if name in self.bucket_of else ()
        is_blank = self.is_new and name not in self.with_average
        return (*(slot for slot in held if slot != EMA or not is_blank), *self.dormant.get(name, ()))

    def whole(self, name: str, slot: str = "param") -> Tensor | None:
        if slot in self.dormant.get(name, ()):
            return self.dormant[name][slot]
        if name not in self.bucket_of:
            return self.value(name)
        bucket, bucket_state, weight = self.bucket_of[name], self.bucket_state_of(name), self.model.weights[name]
        specs = bucket.slots(self.layout.storage)
        slot = "master" if slot == "param" and "master" in specs else slot
        dtype = weight.dtype if slot == "param" else specs[slot].dtype
        whole = self._joined(bucket_state, name, slot) if bucket_state else tensors.empty(weight.shape, dtype)
        whole = self._rewritten[name].clone() if name in self._rewritten else tensors.cast(whole, dtype)
        self.axes.group(PIPELINE).broadcast(whole, self.layout.owners(bucket)[0], f"the gather of {name}")
        if peers := self.layout.variables[self._stand_ins[name]].peers:
            self.axes.group(EXPERT).broadcast(whole, peers.index(name), f"the gather of {name}")
        return tensors.cast(whole, weight.dtype) if slot in ("param", "master") else whole

    def _joined(self, bucket_state: BucketState, name: str, slot: str) -> Tensor:
        member, source, what = bucket_state.members[name], bucket_state.slot(slot), f"the gather of {name}"
        written = self._rewritten_parts.get(name) if slot == "param" else None
        dtype = source.dtype if written is None else self.model.weights[name].dtype
        part = tensors.full([math.prod(member.shape)], 0, dtype)
        is_divided = bucket_state.specs[slot].sharded or slot == "grad"  # gradients are summed only where they are used
        valid = bucket_state if is_divided else source
        start, stop = max(member.offset, valid.start), min(member.end, valid.stop)
        if start < stop:
            target = tensors.window(part, start - member.offset, stop - member.offset)
            tensors.assign(target, source.read(start, stop) if written is None else written)
        if is_divided:
            self.axes.group(bucket_state.bucket.shard_axis).all_reduce(part, what)  # the other ranks add zeros
        whole = part.reshape(member.shape)
        for shard in self.shards(name):
            length = self.model.weights[name].shape[shard.dim]
            whole = collectives.all_gather(self.axes.group(shard.mesh_axis), whole, shard, length, what)
        return whole


def _check_fit(weight: Weight, whole: Tensor | None) -> None:
    found = "no values" if whole is None else f"{tensors.dtype_name(whole.dtype)}{list(whole.shape)}"
    if found != f"{weight.dtype}{list(weight.shape)}":
        raise ModelError(
            f"{show_name(weight.name)} was {weight.dtype}{list(weight.shape)} when the engine was made, and has been "
            f"given {found}; write values of that type and shape, or make a new engine"
        )
