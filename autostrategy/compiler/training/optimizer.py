"""The ops that run once per update: hooks, the gradient norm, the optimizer, and keeping replicas equal."""

from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Mesh
from autostrategy.graph.ir import STORE
from autostrategy.graph.primitives.buckets import AVERAGE_BUFFERS, SHARE_WEIGHTS
from autostrategy.graph.primitives.optimizer import (
    AVERAGE_WEIGHTS,
    GATHER_ROWS,
    GRADIENT_HOOKS,
    GRADIENT_NORMS,
    LAMB_TRUST,
    OPTIMIZER_STEP,
    RECORD_ROWS,
    UPDATE,
)


@register_pass("optimizer")
class ApplyOptimizer(Pass):
    phase = "update"
    requires = ("reduced_gradients",)
    provides = ("update",)

    def enabled(self, mesh: Mesh) -> bool:
        return True

    def apply(self, graph: Graph, context: Context) -> Graph:
        rewriter = context.rewriter(graph)
        rewriter.ops += graph.ops
        rewriter.at(role="update")
        if graph.training and context.optimizer:
            _optimize(rewriter, context.optimizer)
            is_divided = graph.storage.shard_degree * context.mesh.pp * context.mesh.ep > 1
            for member in (each for each in context.optimizer.members if is_divided and each.has_own_step):
                context.note(
                    f"this {member.name} has a step() of its own, which on each rank gets only some of the weights; "
                    "if it relates different weights, as by a norm over all of them, use plain data parallelism"
                )
        writers = {graph.names[op.args[0]]: graph.schedule.owner(op.stage) for op in graph.ops if op.impl is STORE}
        if writers and context.mesh.size > 1:
            rewriter.emit(AVERAGE_BUFFERS, buffers=list(writers), _writers=list(writers.values()))
        if graph.training and (averaging := graph.storage.averaging):
            rewriter.emit(AVERAGE_WEIGHTS, decay=averaging.decay, decay_type=averaging.decay_type)
        return rewriter.finish()


def _optimize(rewriter: Rewriter, optimizer: Optimizer) -> None:
    graph, storage = rewriter.graph, rewriter.graph.storage
    buckets = [bucket for bucket in graph.buckets if bucket.trainable]
    names = [name for bucket in buckets for member in bucket.members for name in graph.peers(member.name)]
    hyperparams = [optimizer.hyperparams[name] for name in names]
    clips = dict.fromkeys(f"{hyper.clip.kind} {hyper.clip.limit:g}" for hyper in hyperparams if hyper.clip)
    for name in names:
        if name in optimizer.weights and optimizer.weights[name].has_gradient_hooks():
            rewriter.emit(GRADIENT_HOOKS, weight=name)
    if tables := sorted({op.attrs["table"] for op in graph.ops if op.impl is RECORD_ROWS}):
        rewriter.emit(GATHER_ROWS, tables=tables)
    rewriter.emit(GRADIENT_NORMS, clip=list(clips), unscale=storage.scaling is not None)
    if opaque := [member for member in optimizer.members if member.is_opaque]:
        for member in opaque:
            _check_whole(graph, member)
        rewriter.emit(OPTIMIZER_STEP, optimizer=" + ".join(member.name for member in opaque))
    if any(bucket.optimizer == "lamb" for bucket in buckets):
        rewriter.emit(LAMB_TRUST)
    for bucket in buckets:
        if bucket.optimizer != "other":
            rewriter.emit(UPDATE, bucket=bucket, optimizer=bucket.optimizer)
    for bucket in buckets:
        if storage.degree(bucket) > 1 and not storage.shard_params:
            rewriter.emit(SHARE_WEIGHTS, bucket=bucket, axis=bucket.shard_axis)


def _check_whole(graph: Graph, optimizer: Optimizer) -> None:
    trained = {name: v.value for name, v in graph.variables.items() if v.trainable and name in optimizer.hyperparams}
    narrowed = any(value.dtype != optimizer.weights[name].dtype for name, value in trained.items())
    for field, applies in (
        *((f"mesh.{axis}", True) for value in trained.values() for axis in value.sharding.shard_axes),
        ("amp.level", narrowed and not graph.storage.masters),
    ):
        if applies:
            raise StrategyError(
                f"{field}: this {optimizer.name} can update only whole float32 weights; drop the setting, or use "
                "SGD, Momentum, Adam, AdamW or Lamb (not a subclass) with Paddle's own regularizers"
            )
