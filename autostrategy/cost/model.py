"""The seconds that one op takes."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, log2
from typing import NamedTuple

from autostrategy.cost.cluster import Cluster, Link
from autostrategy.graph import Bucket, Graph, Mesh, Op, Value
from autostrategy.graph.analysis import flops
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.ir import Medium
from autostrategy.graph.ops import TABLE, Trait, has
from autostrategy.graph.ops.flops import attention
from autostrategy.graph.primitives.buckets import offloaded_slots, shard_bytes
from autostrategy.utils.terminal import show_name

_FLOPS_PER_BYTE = 10  # stands in for a memory bandwidth that was not given
_ANY_PRODUCT, _ANY_OTHER = "any product", "any other"


class OpCost(NamedTuple):
    """What an op does. As a rate, the seconds for one of each."""

    calls: float
    flops: float
    touched: float  # bytes of the device's memory
    sent: float

    def at(self, rate: Sequence[float]) -> float:
        return self.calls * rate[0] + self.flops * rate[1] + self.touched * rate[2] + self.sent * rate[3]


def names(op: Op, amounts: OpCost) -> tuple[str, ...]:
    """What an op's rate is filed under, from the most exact to the most general."""
    kind = f"{op.kind} {op.primitive.variant}".rstrip() if op.primitive else op.kind
    sizes = {value.numel for value in (*op.inputs, *op.results) if value.numel > 1}
    variant = " weight" * (op.role == "weight") + " broadcast" * (len(sizes) > 1 and not amounts.flops)
    general = () if amounts.sent else (_ANY_PRODUCT if amounts.flops else _ANY_OTHER,)
    return tuple(dict.fromkeys((kind + variant, kind, kind.removesuffix("_add"), *general)))


def _is_attention(op: Op) -> bool:
    row = TABLE.get(op.kind.removesuffix("_grad"))
    return row is not None and row.flops is attention


def sent_by(op: Op, graph: Graph, mesh: Mesh) -> float:
    return op.primitive.sent(op, graph, graph.storage.axes_in(mesh)) if op.primitive and op.primitive.sent else 0.0


def op_cost(op: Op, graph: Graph, mesh: Mesh, held: Sequence[Bucket] = (), without: Container[Value] = ()) -> OpCost:
    """`held` are the rank's buckets, over which some of an update's ops pass. Values `without` count as empty."""
    primitive, operands = op.primitive, [value for value in op.inputs if value not in without]
    is_scaled = len(operands) < len(op.inputs)
    sent = 0 if is_scaled else sent_by(op, graph, mesh)
    if primitive and (primitive.view or primitive.medium):
        return OpCost(1, 0, 0, sent)
    if has(op, Trait.READS_ROWS):
        operands = operands[:1]  # the table is only dipped into
    touched = float(sum(value.nbytes for value in (*operands, *op.results) if value not in without))
    if op.into:
        touched += graph.variables[op.into].value.nbytes
    elif primitive and primitive.touched:
        touched = primitive.touched(op, graph, graph.storage.axes_in(mesh), held)
    return OpCost(1, 0 if is_scaled else flops(op), touched, sent)


@dataclass(frozen=True)
class CostModel:
    """`rates` are measured ones by `names`. Ops without one go by the cluster's figures."""

    cluster: Cluster
    rates: Mapping[str, Sequence[float]] = field(default_factory=dict)
    fused_rates: Mapping[str, Sequence[float]] = field(default_factory=dict)
    slack: float = 1.0  # what whole updates take beyond their ops' usual times, as ranks wait for the slowest
    is_local: bool = False
    is_estimate: bool = True  # nothing was measured on this hardware

    @property
    def label(self) -> str:
        name = show_name(self.cluster.name)
        return f"an estimate for {name}, not measured" if self.is_estimate else f"predicted for {name}"

    @property
    def overlaps(self) -> bool:
        """Whether data moves while the device computes. On a CPU, the same cores do both."""
        return self.cluster.device != "cpu"

    def under(self, graph: Graph) -> "CostModel":
        """Fusion keeps freed memory, which makes all ops faster."""
        is_tuned = any(op.primitive and op.primitive.keeps_memory for op in graph.ops)
        first, second = (self.fused_rates, self.rates) if is_tuned else (self.rates, self.fused_rates)
        return replace(self, rates={**second, **first})

    def link(self, ranks: Sequence[int]) -> Link:
        """Here and below, `ranks` are evenly spaced, so that no price takes longer to work out for more of them."""
        cluster = self.cluster
        is_local = ranks[0] // cluster.devices == ranks[-1] // cluster.devices
        return cluster.within_host if is_local or not cluster.between_hosts.bandwidth else cluster.between_hosts

    def sending(self, nbytes: float, ranks: Sequence[int], pairwise: bool = False) -> float:
        """For one of `ranks` to send its part of a collective or a transfer."""
        cluster, link = self.cluster, self.link(ranks)
        if len(ranks) == 1:
            return 0.0
        bandwidth = (link.bandwidth or cluster.host_bandwidth) * (link.efficiency or cluster.efficiency)
        if link is cluster.between_hosts and cluster.within_host.bandwidth:
            # The members on one host leave it through all of their adapters at once.
            hosts = min(abs(ranks[-1] // cluster.devices - ranks[0] // cluster.devices) + 1, len(ranks))
            within = cluster.within_host.bandwidth * (cluster.within_host.efficiency or cluster.efficiency)
            # In an all-to-all each has only its own, for all but the parts of its host's other members.
            gain = (len(ranks) - 1) / (len(ranks) - len(ranks) / hosts) if pairwise else len(ranks) / hosts
            bandwidth = min(bandwidth * gain, max(within, bandwidth))
        return link.latency * ceil(log2(len(ranks))) + nbytes / bandwidth

    def seconds(self, op: Op, done: OpCost, ranks: Sequence[int] = (0,)) -> float:
        """`ranks` are those with which it communicates."""
        rate = next((self.rates[name] for name in names(op, done) if name in self.rates), None)
        if rate is not None and self.link(ranks) is self.cluster.within_host:
            return self.slack * done.at(rate)
        if op.primitive and op.primitive.view and not done.sent:
            return 0.0
        is_narrow = any(value.dtype in LOW_PRECISION for value in op.inputs)
        moving = self.sending(done.sent, ranks, bool(op.primitive and op.primitive.pairwise)) if done.sent else 0.0
        return self.cluster.op_latency + self.computing(done.flops, done.touched, is_narrow, _is_attention(op)) + moving

    def computing(self, products: float, touched: float, is_narrow: bool = False, is_attention: bool = False) -> float:
        cluster = self.cluster
        peak = (is_narrow and cluster.flops_16bit) or cluster.flops
        bandwidth = cluster.memory_bandwidth or cluster.flops / _FLOPS_PER_BYTE
        multiplying = products / peak / ((is_attention and cluster.attention_efficiency) or cluster.efficiency)
        reading = touched / bandwidth / (cluster.memory_efficiency or cluster.efficiency)
        return multiplying + reading

    def offloading(self, nbytes: float, to_file: bool) -> float:
        cluster = self.cluster
        return nbytes / ((cluster.disk_bandwidth if to_file else cluster.host_bandwidth) * cluster.efficiency)

    def transfers(self, op: Op, graph: Graph, held: Sequence[Bucket]) -> float:
        """The seconds in which an op moves offloaded tensors."""
        if op.primitive and op.primitive.medium:
            moved = shard_bytes(op.bucket, graph, ["param"]) if op.bucket else op.result.nbytes
            return self.offloading(moved, op.primitive.medium is Medium.FILE)
        seconds = 0.0
        for slot, medium, _ in offloaded_slots(op, graph, held):
            offload = graph.storage.offload(slot)
            moved = sum(shard_bytes(bucket, graph, [slot]) for bucket in ([op.bucket] if op.bucket else held))
            seconds += self.offloading(moved * (offload.share if offload else 1), medium is Medium.FILE)
        return seconds


# For choices that must come out alike on every host and in every dry run, such as a pipeline's cuts.
_NOMINAL = CostModel(Cluster(flops=8, memory_bandwidth=1, efficiency=1))


def work(products: float, touched: float) -> float:
    """The time that this takes on a nominal device, in units of one multiply or add."""
    return _NOMINAL.computing(products, touched) * _NOMINAL.cluster.flops


def work_of(op: Op, graph: Graph, mesh: Mesh) -> float:
    done = op_cost(op, graph, mesh)
    return work(done.flops, done.touched)
