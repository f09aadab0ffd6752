"""Values, ops and graphs.

A graph is a list of ops in the order in which they run, over one micro-batch, for every pipeline stage at
once. Each value is defined once and never changed. An op is either one of Paddle's, which stays opaque and
is lowered by cloning, or a `Primitive` of ours, which the runtime calls.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from autostrategy.graph.dtypes import ITEMSIZE, is_float
from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.mesh import EXPERT, Mesh
from autostrategy.graph.sharding import REPLICATED, Sharding
from autostrategy.graph.storage import Bucket, StorageConfig
from autostrategy.schedule import Schedule

ROLES = ("forward", "backward", "weight", "update")  # backward: input gradients; weight: weight gradients
REPLAYED = "replayed"  # marks a forward op that backward runs again, with the index of its segment


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor as one rank holds it. A dimension that depends on the data is -1."""

    shape: tuple[int, ...]
    dtype: str
    sharding: Sharding = REPLICATED
    pending: bool = False  # work on it has only been started, so only an op that `awaits` may read it
    on_host: bool = False  # whatever the device

    @property
    def numel(self) -> int:
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.numel * ITEMSIZE[self.dtype]

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_static(self) -> bool:
        return -1 not in self.shape

    def like(self, **changes: Any) -> "Value":
        """A new value of the same type, but for `changes`."""
        return replace(self, **changes)


@dataclass(frozen=True, slots=True)
class Const:
    """A number, or a list of integers such as a reshape's target, written in place of an operand."""

    value: float | tuple[int, ...]
    dtype: str = "int64"
    shape: tuple[int, ...] = (1,)  # of a number: (), (1,), ...
    on_host: bool = True


@dataclass(frozen=True, slots=True)
class Meta:
    """An operand that is read only for its shape, and so keeps no tensor alive."""

    shape: tuple[int, ...]
    dtype: str


Arg: TypeAlias = "Value | Const | Meta | tuple[Arg, ...] | None"


def flatten(args: Iterable[Any]) -> Iterator[Any]:
    for arg in args:
        if type(arg) is tuple:
            yield from arg
        else:
            yield arg


def map_args(args: Iterable[Any], change: Callable[[Value], Any]) -> tuple[Any, ...]:
    """`args` with `change` applied to every Value, in lists too."""
    return tuple(
        change(arg) if type(arg) is Value else map_args(arg, change) if type(arg) is tuple else arg for arg in args
    )


class Medium(Enum):
    """Where an offloaded tensor waits."""

    HOST = auto()
    FILE = auto()


@dataclass(frozen=True, eq=False)
class Primitive:
    """An op of our own. Its traits are all that other passes and the cost model know of it.

    run(ctx, op, *args) gets the runtime's ExecutionContext and eager tensors, must not change the tensors, and returns
        a contiguous one for each result. A primitive that is declared below the runtime names an `Intrinsic` instead.
    vjp(rewriter, op, grads, wanted) emits the gradient. `grads` follows `op.results` and holds None where
        there is none; `wanted` and the returned list follow `op.inputs`.
    """

    kind: str
    run: Callable[..., Any] | Intrinsic
    vjp: Callable[..., list[Any]] | None = None

    effect: bool = False  # reads or writes state: never dropped, never run twice
    view: bool = False  # the first result shares the memory of the first operand
    splits: bool = False  # input and weight gradients cost no more apart than together
    reserves: bool = False  # its result is empty memory, which later ops fill

    reads: tuple[str, ...] = ()  # the kinds of slots that it passes over, in its bucket or else in all
    writes: tuple[str, ...] = ()
    fetches: bool = False  # makes its bucket's weights whole, in the buffer of an operand if it is given one
    releases_grads: bool = False  # where gradients are sharded, it gives up its bucket's whole buffer

    background: bool = False  # it only starts the work
    awaits: bool = False  # it takes pending operands, and waits for them
    thread: str = ""  # on which it runs when it is started in the background
    starts: "Primitive | None" = None  # the primitive of which it is the start
    pairwise: bool = False  # a rank sends each of the others a part of its own, and nothing goes round a ring
    barrier: bool = False  # every rank of the job waits in it for the others

    flops: Callable[["Op"], float] | None = None  # a product's multiplies and adds
    sent: Callable[["Op", "Graph", Mesh], float] | None = None  # the bytes that a rank sends along the op's axis
    # The bytes of memory that it passes over, given the rank's buckets. By default, those of its operands and results.
    touched: Callable[["Op", "Graph", Mesh, Sequence[Bucket]], float] | None = None
    medium: Medium | None = None  # it only moves its result, or its bucket's weights, to or from there
    variant: str = ""  # sets it apart from others of its kind when they are timed
    keeps_memory: bool = False  # from it on, freed memory is used again, which makes all ops faster


class Call(NamedTuple):
    """One call of a layer."""

    path: str  # as in named_sublayers()
    cls: str
    serial: int


@dataclass(frozen=True, eq=False)
class Op:
    kind: str
    args: tuple[Any, ...]  # of Arg
    outs: tuple[Any, ...]  # of Value, None or a tuple of Values
    attrs: Mapping[str, Any]
    impl: Any  # a Primitive, or the backend's template of a Paddle op
    scope: tuple[Call, ...] = ()  # the layers being called, outermost first
    source: str = ""  # the user's file and line
    marks: Mapping[str, str] = field(default_factory=dict)  # annotations, such as auto.recompute's
    origin: str = ""  # the pass that made it
    role: str = "forward"
    stage: int = 0  # the pipeline chunk
    seed: Value | None = None  # makes a random op repeatable
    site: Value | None = None  # on a replayed op, and on ops put at it or at its original: the original's result

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(arg for arg in flatten((*self.args, self.seed)) if type(arg) is Value)

    @cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(out for out in flatten(self.outs) if out is not None)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def primitive(self) -> Primitive | None:
        return self.impl if isinstance(self.impl, Primitive) else None

    @property
    def effect(self) -> bool:
        return isinstance(self.impl, Primitive) and self.impl.effect

    @property
    def bucket(self) -> Bucket | None:
        """The one on which a primitive works."""
        return self.attrs.get("bucket") if self.primitive else None

    @property
    def mesh_axis(self) -> str | None:
        """Along which a primitive communicates."""
        return self.attrs.get("axis") if self.primitive and self.primitive.sent else None

    @property
    def into(self) -> str | None:
        """The weight to whose gradient a primitive adds."""
        return self.attrs.get("into")

    @property
    def once(self) -> bool:
        """Whether it runs only with an update's last micro-batch."""
        return bool(self.attrs.get("once"))

    @property
    def layer(self) -> str:
        return self.scope[-1].path if self.scope else ""

    def replace(self, **changes: Any) -> "Op":
        return replace(self, **changes)

    def reading(self, change: Callable[[Value], Any]) -> "Op":
        """This op with `change` applied to its inputs."""
        seed = self.seed and change(self.seed)
        return replace(self, args=map_args(self.args, change), seed=seed)


@dataclass(frozen=True)
class Variable:
    """A tensor that outlives an update, under its key in `state_dict()`."""

    value: Value
    is_weight: bool = False  # a float parameter that forward never writes: it may be bucketed and sharded
    trainable: bool = False  # the optimizer has it, and the loss gives it a gradient
    marks: Mapping[str, str] = field(default_factory=dict)  # annotations, such as auto.shard_tensor's
    peers: tuple[str, ...] = ()  # for one expert's weight, the name of that in its place on each ep rank

    @property
    def is_of_experts(self) -> bool:
        """Whether ep ranks hold different values in its place."""
        return bool(self.peers or self.value.sharding.over(EXPERT))


class Feed(NamedTuple):
    """A value that the runtime supplies to each micro-batch, on every stage.

    batch: array `number` of the batch. share: this micro-batch's share of the samples. seed: an int32 for random op
    `number`, which differs along `axes` too. loss_scale: where backward starts. update: the count of updates so far.
    rank: this rank's index along its axis.
    """

    kind: str
    number: int = 0
    axes: tuple[str, ...] = ()
    whole: bool = False  # an array or a seed of the whole batch, which all micro-batches share


class Output(NamedTuple):
    """A result, and how the micro-batches' results make the whole batch's.

    rows: joined along `axis`, or stacked if that is -1. sum: added. mean: added too, as each is weighted by
    its share already. first: the same in every micro-batch.
    """

    value: Value
    combine: str = "first"
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    ops: tuple[Op, ...]
    variables: Mapping[str, Variable]
    feeds: Mapping[Value, Feed]
    outputs: Mapping[str, Output]  # "loss", "output0", ..., and "fetch:NAME"
    training: bool = False
    storage: StorageConfig = field(default_factory=StorageConfig)
    buckets: tuple[Bucket, ...] = ()
    schedule: Schedule = field(default_factory=Schedule)
    device: str = "cpu"  # or "gpu", for any accelerator
    assumes: Any = None  # the backend's record of what tracing took for granted

    @cached_property
    def names(self) -> dict[Value, str]:
        """The name of each variable's value."""
        return {variable.value: name for name, variable in self.variables.items()}

    @cached_property
    def bucket_of(self) -> dict[str, Bucket]:
        """The bucket of each weight that is in one."""
        return {member.name: bucket for bucket in self.buckets for member in bucket.members}

    def peers(self, name: str) -> tuple[str, ...]:
        """The weights for which one stands, on all ranks."""
        return (name in self.variables and self.variables[name].peers) or (name,)

    def owners(self, bucket: Bucket) -> list[int]:
        """The pipeline ranks that hold a bucket."""
        return sorted({self.schedule.owner(chunk) for chunk in bucket.stages})

    @cached_property
    def producers(self) -> dict[Value, Op]:
        return {result: op for op in self.ops for result in op.results}

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        users: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                users.setdefault(value, []).append(op)
        return users

    @cached_property
    def sites(self) -> frozenset[Value]:
        """The results of the forward ops that backward runs again."""
        return frozenset(op.site for op in self.ops if op.site is not None)

    def replace(self, **changes: Any) -> "Graph":
        return replace(self, **changes)

    def with_storage(self, **changes: Any) -> "Graph":
        """This graph with other fields in its storage."""
        return replace(self, storage=replace(self.storage, **changes))


DETACH = Primitive("detach", lambda ctx, op, x: x, vjp=lambda *_: [None], view=True)
# Forward reads a buffer that it also writes through a copy, so that recomputing it sees the same value.
LOAD = Primitive("load", lambda ctx, op, buffer: buffer.clone(), effect=True)
STORE = Primitive("store", Intrinsic.STORE, effect=True)
