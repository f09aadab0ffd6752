"""The ops that take an update from reduced gradients to new weights."""

from collections.abc import Sequence

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Graph, Op, Primitive
from autostrategy.graph.mesh import Mesh
from autostrategy.graph.primitives.buckets import shard_bytes
from autostrategy.graph.storage import EMA, SLOT_KINDS, Bucket


def _measured(op: Op, graph: Graph, mesh: Mesh, held: Sequence[Bucket]) -> float:
    return sum(shard_bytes(bucket, graph, ["grad"]) / mesh[bucket.replica_axis] for bucket in held if bucket.trainable)


def _averaged(op: Op, graph: Graph, mesh: Mesh, held: Sequence[Bucket]) -> float:
    return 3 * sum(shard_bytes(bucket, graph, [EMA]) for bucket in held if EMA in bucket.moments)


def _updated(op: Op, graph: Graph, mesh: Mesh, held: Sequence[Bucket]) -> float:
    return 2 * sum(shard_bytes(bucket, graph) for bucket in ([op.bucket] if op.bucket else held) if bucket.trainable)


RECORD_ROWS = Primitive("record_rows", Intrinsic.RECORD_ROWS, effect=True)
GATHER_ROWS = Primitive("all_gather_rows", Intrinsic.GATHER_ROWS, effect=True)
GRADIENT_HOOKS = Primitive("gradient_hooks", Intrinsic.GRADIENT_HOOKS, effect=True)
GRADIENT_NORMS = Primitive(
    "gradient_norms", Intrinsic.GRADIENT_NORMS, effect=True, reads=("grad",), barrier=True, touched=_measured
)
LAMB_TRUST = Primitive(
    "lamb_trust", Intrinsic.LAMB_TRUST, effect=True, reads=SLOT_KINDS, writes=("moment",), touched=_updated
)
UPDATE = Primitive(
    "update", Intrinsic.UPDATE, effect=True, reads=SLOT_KINDS, writes=("param", "master", "moment"), touched=_updated
)
OPTIMIZER_STEP = Primitive("optimizer_step", Intrinsic.OPTIMIZER_STEP, effect=True, touched=_updated)
AVERAGE_WEIGHTS = Primitive("update_ema", Intrinsic.AVERAGE_WEIGHTS, effect=True, touched=_averaged)
