"""One bucket on this rank: its buffers, and its gradients on their way to the optimizer."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.comm import Group
from autostrategy.graph import Bucket, Member, StorageConfig
from autostrategy.graph.storage import TILE, Offload
from autostrategy.runtime.offload.store import OffloadStore
from autostrategy.runtime.slots import Slot


class BucketState:
    def __init__(self, bucket: Bucket, storage: StorageConfig, shard: int, offload_store: OffloadStore) -> None:
        self.bucket, self.storage = bucket, storage
        self.members = {member.name: member for member in bucket.members}
        self.specs = bucket.slots(storage)
        size = bucket.numel // storage.degree(bucket)
        self.start, self.stop = shard * size, (shard + 1) * size  # the range that this rank updates
        self.reducing: Future[None] | None = None
        self._slots: dict[str, Slot] = {}
        self._grads: Tensor = None
        self._targets: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._shard_written = False
        self.offloaded: set[str] = set()
        for name, spec in self.specs.items():
            if offload := storage.offload(name):
                sparse = offload.sparse and name not in ("param", "master")  # those are filled at once
                self._slots[name] = offload_store.slot(self.start, self.stop, spec.dtype, offload, sparse)

    def slot(self, name: str) -> Slot:
        """Allocated on first use, so that a model's own copy can go piece by piece as this one fills."""
        if name not in self._slots:
            dtype, sharded = self.specs[name]
            start, stop = (self.start, self.stop) if sharded else (0, self.bucket.numel)
            self._slots[name] = Slot(start, stop, dtype)
        return self._slots[name]

    def offload(self, name: str, offload_store: OffloadStore, offload: Offload) -> None:
        """Move a slot off the device until `reload`. Gradients are dropped, as each update overwrites them."""
        if name not in self._slots or name in self.offloaded or self.storage.offload(name):
            return
        if name == "grad":
            del self._slots[name]
            self._grads, self._targets = None, {}
        else:
            old = self._slots[name]
            self._move(name, offload_store.slot(old.start, old.stop, old.dtype, offload))
            self.offloaded.add(name)

    def reload(self, name: str) -> None:
        old = self._slots[name]
        self._move(name, Slot(old.start, old.stop, old.dtype))
        self.offloaded.remove(name)

    def _move(self, name: str, new: Slot) -> None:
        for start in range(new.start, new.stop, TILE):
            new.write(start, self._slots[name].read(start, min(start + TILE, new.stop)))
        self._slots[name] = new

    @property
    def exact(self) -> str:
        """The slot that holds the weights at their full precision."""
        return "master" if "master" in self.specs else "param"

    def owned(self) -> Iterator[tuple[Member, int, int]]:
        return self.bucket.within(self.start, self.stop)

    def view(self, slot: str, name: str) -> Tensor:
        """A weight's part of a slot that is not sharded."""
        member = self.members[name]
        return self.slot(slot).read(member.offset, member.end).reshape(member.shape)

    def fill(self, slot: str, name: str, values: Tensor) -> None:
        """Keep this rank's range of a weight's values."""
        member, target = self.members[name], self.slot(slot)
        start, stop = max(member.offset, target.start), min(member.end, target.stop)
        if start < stop:
            target.write(start, tensors.window(values.reshape([-1]), start - member.offset, stop - member.offset))

    def fetcher(self) -> Callable[[], Tensor]:
        """A function that gives a buffer for the whole bucket's weights, with this rank's shard in its place.

        Any thread may call it. This one allocates, since it will free, and allocators keep accounts by thread.
        """
        slot = self.slot("param")
        if self.storage.degree(self.bucket) == 1 and not self.storage.offload_params:
            return lambda: slot.read(self.start, self.stop)
        whole = tensors.empty([self.bucket.numel], self.bucket.dtype)

        def fetch() -> Tensor:
            slot.read_into(self.start, tensors.window(whole, self.start, self.stop))
            return whole

        return fetch

    def gather(self, whole: Tensor, group: Group) -> Tensor:
        """Fill in the other ranks' shards."""
        group.all_gather(whole, tensors.window(whole, self.start, self.stop), f"the gather of {self.bucket}")
        return whole

    def begin_update(self) -> None:
        self.wait()  # an interrupted update may have left a reduction in flight
        self._written.clear()
        self._shard_written = False

    def target(self, name: str) -> tuple[Tensor, bool]:
        """Where a weight's gradient goes, and whether it is the first: that one overwrites, the others add."""
        if name not in self._targets:
            member = self.members[name]
            self._targets[name] = tensors.window(self._whole_grads(), member.offset, member.end).reshape(member.shape)
        is_first = name not in self._written
        self._written.add(name)
        return self._targets[name], is_first

    def sum_of(self, name: str) -> Tensor:
        """As `target`, but zero at first. One launch clears the whole bucket, unless something is there already."""
        if not self._written:
            self._whole_grads().zero_()
            self._written.update(self.members)
        target, is_first = self.target(name)
        return target.zero_() if is_first else target

    def _whole_grads(self) -> Tensor:
        if self._grads is None and not self.storage.shard_grads:
            self._grads = self.slot("grad").read(0, self.bucket.numel)
        elif self._grads is None and modes.device() != "cpu":  # every member has padding
            self._grads = tensors.full([self.bucket.numel], 0, self.specs["grad"].dtype)
        elif self._grads is None:
            self._grads = tensors.empty([self.bucket.numel], self.specs["grad"].dtype)
            ends = [0, *(member.end for member in self.bucket.members)]
            for start, stop in zip(ends, [*(member.offset for member in self.bucket.members), self.bucket.numel]):
                if start < stop:
                    tensors.window(self._grads, start, stop).zero_()
        return self._grads

    def take_grads(self) -> Tensor:
        """The whole gradient buffer, with zeros for weights that got none. With sharded gradients it is given up."""
        for name in self.members.keys() - self._written:
            self.target(name)[0].zero_()
        grads = self._whole_grads()
        if self.storage.shard_grads:
            self._grads, self._targets = None, {}
            self._written.clear()
        return grads

    def reduce_scatter(self, grads: Tensor, group: Group) -> None:
        shard = group.reduce_scatter(grads, f"the reduce-scatter of {self.bucket}")
        if self.storage.shard_grads:
            slot = self.slot("grad")
            if self._shard_written:
                tensors.add_into(shard, slot.read(self.start, self.stop))
            slot.write(self.start, shard)
            self._shard_written = True

    def all_reduce(self, group: Group) -> None:
        self.complete()
        slot = self.slot("grad")
        grads = slot.read(self.start, self.stop)
        group.all_reduce(grads, f"the all-reduce of {self.bucket}")
        slot.write(self.start, grads)

    def complete(self) -> None:
        """Make this rank's range of the gradients valid, also where backward gave none."""
        if not self.storage.shard_grads:
            self.take_grads()
        elif not self._shard_written:
            self.slot("grad").write(self.start, tensors.full([self.stop - self.start], 0, self.specs["grad"].dtype))
            self._shard_written = True

    def wait(self) -> None:
        if self.reducing is not None:
            reducing, self.reducing = self.reducing, None
            reducing.result()
