"""Where weights, gradients and optimizer state are kept. Passes declare it; the runtime allocates it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from autostrategy.graph.dtypes import LOW_PRECISION, widened
from autostrategy.graph.mesh import DATA, EXPERT_DATA, EXPERT_REPLICA, EXPERT_SHARD, REPLICA, SHARD, Mesh

TILE = 1 << 20  # the most elements that the optimizer works on at once
SLOT_KINDS = ("param", "grad", "master", "moment")
EMA = "ema"  # the slot of a weight's moving average, which lies among its moments


def slot_kind(slot: str) -> str:
    return slot if slot in SLOT_KINDS else "moment"


@dataclass(frozen=True)
class LossScaling:
    """What a non-finite gradient does to the loss scale. The update that has one is skipped."""

    initial: float = 1.0
    dynamic: bool = False
    grow_after: int = 1000
    shrink_after: int = 2
    growth: float = 2.0
    shrink: float = 0.8


@dataclass(frozen=True)
class Averaging:
    """The moving average of the weights."""

    decay: float
    decay_type: str
    excluded: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Offload:
    """Where slots wait between uses: in a file in `folder`, or without one in host memory."""

    folder: str | None = None
    setting: str = "nvme_path"  # what to name when the folder fails
    share: float = 1.0  # of each slot
    rest_on_host: bool = False  # and not on the device
    pinned: bool = False
    sparse: bool = False  # zeros take no room on the disk until they are written
    tile: int = TILE
    read_ahead: bool = False
    write_behind: bool = False

    @property
    def buffers(self) -> int:
        """The tiles that are in memory at once during an update."""
        return 1 + self.read_ahead + self.write_behind

    def kept(self, numel: int) -> int:
        """How many of a slot's elements stay behind."""
        return numel - math.ceil(numel * self.share)

    def __str__(self) -> str:
        return f"{self.share:.0%} in {self.folder or 'host memory'}"


@dataclass(frozen=True)
class StorageConfig:
    shard_degree: int = 1
    expert_shard_degree: int = 1  # of the ranks that have the same experts
    shard_state: bool = False
    shard_grads: bool = False
    shard_params: bool = False
    bucket_numel: int = 0  # 0 gives each weight a bucket of its own on a CPU
    keep_members_whole: bool = False  # no weight straddles two ranks' shards
    overlap: bool = False  # gradients are reduced while backward goes on
    masters: bool = False  # low-precision weights have a float32 copy that the optimizer updates
    master_grads: bool = False  # and their gradients accumulate in float32
    scaling: LossScaling | None = None  # without it a non-finite gradient is an error
    averaging: Averaging | None = None
    offload_params: Offload | None = None
    offload_state: Offload | None = None  # sharded gradients go with it, as only the optimizer reads them

    def axes_in(self, mesh: Mesh) -> Mesh:
        """`mesh` with the axes along which the state is sharded and replicated."""
        return with_shards(mesh, self.shard_degree)

    def degree(self, bucket: "Bucket") -> int:
        """The ranks that share one copy of a bucket's state."""
        return self.expert_shard_degree if bucket.has_experts else self.shard_degree

    def offload(self, slot: str) -> Offload | None:
        if slot == "param":
            return self.offload_params
        return self.offload_state if slot != "grad" or self.shard_grads else None

    @property
    def staging(self) -> Offload | None:
        """How an update passes over offloaded slots, if there are any."""
        return self.offload_state or self.offload_params


@lru_cache(maxsize=64)
def with_shards(mesh: Mesh, degree: int) -> Mesh:
    """With the axes of groups of `degree` ranks that share one copy of the state. Experts' groups count ep in."""
    mesh = mesh.factored(mesh.copies, REPLICA, SHARD, degree)
    return mesh.factored(EXPERT_DATA, EXPERT_REPLICA, EXPERT_SHARD, degree // math.gcd(degree, mesh.ep))


class Member(NamedTuple):
    """One weight's place in a bucket. The shape is that of this rank's part."""

    name: str
    offset: int
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class SlotSpec(NamedTuple):
    dtype: str
    sharded: bool


@dataclass(frozen=True)
class Bucket:
    """Weights that lie in one flat buffer, and are reduced, gathered and updated together."""

    number: int
    members: tuple[Member, ...]
    numel: int  # padded to a multiple of the shard degree
    dtype: str
    stages: tuple[int, ...]  # the chunks that read it; several for a tied weight
    trainable: bool
    moments: tuple[str, ...] = ()
    reduced_over: tuple[str, ...] = (DATA,)  # the axes along which ranks hold terms of its gradients
    optimizer: str = ""  # the kind that updates it. One of kind "other" gets each weight whole, on one rank.

    @property
    def has_experts(self) -> bool:
        return EXPERT_DATA in self.reduced_over

    @property
    def shard_axis(self) -> str:
        """A factor of the first axis that it is reduced over. `replica_axis` is the other."""
        return EXPERT_SHARD if self.has_experts else SHARD

    @property
    def replica_axis(self) -> str:
        return EXPERT_REPLICA if self.has_experts else REPLICA

    def slots(self, storage: StorageConfig) -> dict[str, SlotSpec]:
        """The flat buffers that last from one update to the next."""
        slots = {"param": SlotSpec(self.dtype, storage.shard_params)}
        if self.trainable:
            wide = widened(self.dtype)
            slots["grad"] = SlotSpec(wide if storage.master_grads else self.dtype, storage.shard_grads)
            masters = ("master",) if storage.masters and self.dtype in LOW_PRECISION else ()
            slots.update(dict.fromkeys(masters + self.moments, SlotSpec(wide, storage.shard_state)))
        return slots

    def within(self, start: int, stop: int) -> Iterator[tuple[Member, int, int]]:
        """The members that meet a range of the bucket, each with the range that they share."""
        first = bisect_right(self.members, start, key=lambda member: member.end)
        for member in self.members[first : bisect_left(self.members, stop, key=lambda member: member.offset)]:
            low, high = max(start, member.offset), min(stop, member.end)
            if low < high:
                yield member, low, high

    def runs(self, start: int, stop: int, kind: Callable[[str], Any] | None) -> Iterator[tuple[Member, int, int]]:
        """As `within`, but neighbours of one `kind` are joined, with the padding between them, under the first."""
        for _, parts in groupby(self.within(start, stop), lambda part: (kind or str)(part[0].name)):
            (member, low, high), *others = parts
            yield member, low, others[-1][2] if others else high

    def __hash__(self) -> int:
        return hash((self.number, self.numel))  # hashing the members would cost each lookup the bucket's size

    def __str__(self) -> str:
        return f"bucket{self.number}"
