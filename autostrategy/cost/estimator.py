"""What a plan will cost each rank in memory, traffic and idle time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain
from operator import add, sub
from typing import NamedTuple

from autostrategy.compiler.plan import Plan, Routine
from autostrategy.cost.model import sent_by, work_of
from autostrategy.graph import Bucket, Mesh, Op, Value
from autostrategy.graph.dtypes import ITEMSIZE
from autostrategy.graph.mesh import PIPELINE, WORLD
from autostrategy.graph.storage import Offload
from autostrategy.schedule import Action, Timeline, simulate


@dataclass(frozen=True)
class RankEstimate:
    """For one update on one rank."""

    peak_bytes: int
    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # the most that is kept at once for backward
    sent_bytes: int
    bubble: float  # see Timeline.bubble


class Transient(NamedTuple):
    """The bytes that a rank holds at one moment beyond its parameters, gradients and optimizer state."""

    activation: int = 0  # the batch, and what forward makes or backward recomputes
    unsharded: int = 0  # the whole weights and gradients of buckets that are otherwise sharded or offloaded
    temporary: int = 0  # the rest of what backward makes, and the optimizer's buffers

    def plus(self, other: "Transient") -> "Transient":
        return Transient(*map(add, self, other))

    def minus(self, other: "Transient") -> "Transient":
        return Transient(*map(sub, self, other))


_ACTIVATION, _UNSHARDED, _TEMPORARY = range(len(Transient._fields))


class Usage(NamedTuple):
    """The bytes of one micro-batch in one chunk: during each op of a routine, at most, and after it."""

    during: tuple[Transient, ...]
    peak: Transient
    after: Transient


class _Memory:
    """Counts live tensors, with a view and what it looks at as one."""

    def __init__(self) -> None:
        self._bytes = list(Transient())
        self._storage: dict[Value, Value] = {}
        self._parts: dict[Value, int] = {}
        self._viewers: Counter[Value] = Counter()

    def add(self, value: Value, part: int, viewing: Value | None = None) -> None:
        storage = value if viewing is None else self._storage.get(viewing)
        if storage is not None and value not in self._storage:
            self._storage[value] = storage
            self._viewers[storage] += 1
            if self._viewers[storage] == 1:
                self._parts[storage] = part
                self._bytes[part] += storage.nbytes

    def free(self, value: Value) -> None:
        if (storage := self._storage.pop(value, None)) is not None:
            self._viewers[storage] -= 1
            if self._viewers[storage] == 0:
                self._bytes[self._parts.pop(storage)] -= storage.nbytes

    def held(self, whole_gradients: int = 0) -> Transient:
        activation, unsharded, temporary = self._bytes
        return Transient(activation, unsharded + whole_gradients, temporary)


def _part_made_by(op: Op) -> int:
    if op.bucket:
        return _UNSHARDED
    return _ACTIVATION if op.role == "forward" or op.site is not None else _TEMPORARY


def _roles(training: bool) -> tuple[str, ...]:
    return ("forward", "backward", "weight") if training else ("forward",)


class Estimator:
    def __init__(self, plans: Sequence[Plan], mesh: Mesh) -> None:
        """`plans` has the plan of each micro-batch of one dp rank."""
        self.plans = plans = [plan.priced for plan in plans]
        self.mesh = mesh
        self._graph = graph = plans[0].graph
        self._bucket_of = graph.bucket_of
        self.actions = graph.schedule.actions(len(plans), graph.training)
        self._works = cache(lambda routine: [work_of(op, graph, mesh) for op in routine.ops])
        self._course = lru_cache(maxsize=1)(lambda stage: list(self._course_once(stage)))
        self._usage: dict[Routine, Usage] = {}
        for plan in dict.fromkeys(plans):
            for chunk in range(graph.schedule.chunks):
                memory = _Memory()
                for role in _roles(graph.training):
                    routine = plan.routine(role, chunk)
                    self._usage[routine] = self._walk(plan, routine, role, memory)

    @cached_property
    def timeline(self) -> Timeline:
        """In units of `work`, with transfers that take no time."""
        cost = cache(lambda routine: sum(self._works(routine)))
        blocking = not self._graph.schedule.overlap
        return simulate(self.actions, lambda a: cost(self.routine(a)) if a.peer is None else 0.0, blocking)

    def routine(self, action: Action) -> Routine:
        return self.plans[action.micro].routine(action.kind.rpartition("_")[2], action.chunk)

    def _walk(self, plan: Plan, routine: Routine, role: str, memory: _Memory) -> Usage:
        for value in routine.takes:
            memory.add(value, _ACTIVATION if role == "forward" else _TEMPORARY)
        before, during, whole_grads = memory.held(), [], _WholeGradients(self._bucket_of, plan)
        for step in routine.steps:
            kept = set(step.outputs)
            last = {value: op for op in step.ops for value in (*op.inputs, *op.results)}
            made = {value for op in step.ops for value in op.results}
            for op in step.ops:
                for value in op.inputs:
                    if value in plan.graph.feeds:
                        memory.add(value, _ACTIVATION)
                for index, value in enumerate(op.results):
                    is_view = op.primitive and op.primitive.view and index == 0
                    if not value.on_host and (not is_view or op.args):  # a view without an operand looks at the state
                        memory.add(value, _part_made_by(op), op.args[0] if is_view else None)
                during.append(memory.held(whole_grads.during(op)))
                for value in (*op.inputs, *op.results):
                    if value in made and value not in kept and last[value] is op:
                        memory.free(value)
            for value in step.frees:
                memory.free(value)
        for value in routine.frees:
            memory.free(value)
        return Usage(tuple(during), max([*during, before], key=sum), memory.held())

    def _buckets(self, stage: int) -> list[Bucket]:
        return [bucket for bucket in self._graph.buckets if stage in self._graph.owners(bucket)]

    def figures(self, stage: int, timeline: Timeline | None = None) -> RankEstimate:
        """Those of the ranks at this place in the pipeline. A `timeline` in seconds gives a better bubble."""
        graph, buckets = self._graph, self._buckets(stage)
        params, grads, optimizer = self.state_bytes(buckets)
        params += sum(v.value.nbytes for name, v in graph.variables.items() if name not in self._bucket_of)
        return RankEstimate(
            peak_bytes=params + grads + optimizer + sum(self.at_peak(stage)),
            param_bytes=params,
            grad_bytes=grads,
            optimizer_bytes=optimizer,
            activation_bytes=max(sum(after) for *_, after in self._course(stage)),
            sent_bytes=round(sum(self.traffic(stage).values())),
            bubble=(timeline or self.timeline).bubble(stage),
        )

    def at_peak(self, stage: int) -> Transient:
        """What the peak holds beyond the state, at the first moment when it is reached."""
        peaks = (others.plus(usage.peak) for _, others, usage, _ in self._course(stage))
        return max(*peaks, self.in_update(stage), key=sum)

    def in_update(self, stage: int) -> Transient:
        """What the optimizer needs once the schedule has ended."""
        updated = [bucket for bucket in self._buckets(stage) if bucket.trainable and self._graph.training]
        return Transient(temporary=max(map(self._scratch, updated), default=0))

    def state_bytes(self, buckets: Iterable[Bucket]) -> tuple[int, int, int]:
        """What a rank holds of their weights, their gradients and their optimizer state."""
        kept: Counter[str] = Counter()
        for bucket in buckets:
            kept.update(self._slot_bytes(bucket))
        return kept["param"], kept["grad"], kept.total() - kept["param"] - kept["grad"]

    def offloaded_bytes(self, stage: int) -> int:
        """The state that waits in files or in host memory, which `figures` leaves out."""
        return sum(
            sum(self._slot_bytes(bucket, resident=False).values()) - sum(self._slot_bytes(bucket).values())
            for bucket in self._buckets(stage)
        )

    def _slot_bytes(self, bucket: Bucket, resident: bool = True) -> dict[str, int]:
        storage, sizes = self._graph.storage, {}
        for name, (dtype, sharded) in bucket.slots(storage).items():
            numel = bucket.numel // (storage.degree(bucket) if sharded else 1)
            if resident and (offload := storage.offload(name)):
                numel = 0 if offload.rest_on_host else offload.kept(numel)
            sizes[name] = numel * ITEMSIZE[dtype]
        return sizes

    def _scratch(self, bucket: Bucket) -> int:
        """An update holds a scaled copy of a tile of gradients, and the buffers through which slots are staged."""
        storage = self._graph.storage
        shard, staging = bucket.numel // storage.degree(bucket), storage.staging or Offload()
        away = [spec.dtype for name, spec in bucket.slots(storage).items() if storage.offload(name)]
        staged = min(staging.buffers * staging.tile, shard) * sum(ITEMSIZE[dtype] for dtype in away)
        return staged + 4 * min(staging.tile, shard, max(member.end - member.offset for member in bucket.members))

    def _course_once(self, stage: int) -> Iterator[tuple[Action, Transient, Usage, Transient]]:
        """Each computing action, the bytes that other micro-batches hold meanwhile, its own, and all that stay."""
        frames: dict[tuple[int, int], Transient] = {}
        live = nothing = Transient()
        closing = "forward" if not self._graph.training else "weight" if self._graph.schedule.splits else "backward"
        for action in self.actions[stage]:
            if action.peer is None:
                usage, key = self._usage[self.routine(action)], (action.chunk, action.micro)
                others = live.minus(frames.pop(key, nothing))
                frames[key] = nothing if action.kind == closing else usage.after
                live = others.plus(frames[key])
                yield action, others, usage, live

    def memory_over_time(self, stage: int, timeline: Timeline) -> Iterator[tuple[float, Transient]]:
        """Each time at which the bytes beyond the persistent state change, and what they become.

        Within an action, ops take time in proportion to their `work`.
        """
        spans = {span.action: span for span in timeline.spans[stage]}
        for action, others, usage, after in self._course(stage):
            (_, now, end), each = spans[action], self._works(self.routine(action))
            rate = (end - now) / (sum(each) or 1)
            for own, amount in zip(usage.during, each):
                yield now, others.plus(own)
                now = min(now + amount * rate, end)
            yield end, after

    def traffic(self, stage: int) -> dict[str, float]:
        """The bytes that a rank sends in one update, by the axis along which they go."""
        runs: Counter[tuple[Routine, bool]] = Counter()
        sent: dict[str, float] = defaultdict(float)
        for action in self.actions[stage]:
            if action.peer is None:
                runs[self.routine(action), action.micro == len(self.plans) - 1] += 1
            elif action.kind.startswith("send"):
                sent[PIPELINE] += sum(value.nbytes for value in self.routine(action).gives)
        ops = ((op, n) for (r, is_last), n in runs.items() for op in r.ops if is_last or not op.once)
        for op, count in chain(ops, ((op, 1) for op in self.plans[0].update(stage))):
            if nbytes := sent_by(op, self._graph, self.mesh):
                sent[op.mesh_axis or WORLD] += count * nbytes
        return dict(sent)


class _WholeGradients:
    """Where gradients are sharded, a bucket's whole buffer lives from its first gradient to its reduction."""

    def __init__(self, bucket_of: dict[str, Bucket], plan: Plan) -> None:
        self._bucket_of, self._storage = bucket_of, plan.graph.storage
        self._filling: dict[int, int] = {}
        self._in_flight = 0

    def during(self, op: Op) -> int:
        if not self._storage.shard_grads:
            return 0
        if op.into:
            bucket = self._bucket_of[op.into]
            self._filling[bucket.number] = bucket.numel * ITEMSIZE[bucket.slots(self._storage)["grad"].dtype]
        nbytes = sum(self._filling.values()) + self._in_flight
        if op.primitive and op.primitive.releases_grads and op.bucket:
            handed_over = self._filling.pop(op.bucket.number, 0)
            self._in_flight = handed_over if op.primitive.background else 0
        return nbytes
