"""The ops that run once per update: hooks, the gradient norm, the optimizer, and keeping replicas equal."""

from typing import Any

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Mesh, Op, Primitive
from autostrategy.graph.analysis import gather_traffic
from autostrategy.graph.dtypes import is_float
from autostrategy.graph.ir import STORE
from autostrategy.graph.storage import SLOT_KINDS
from autostrategy.runtime.optim.arithmetic import Arithmetic


def _measure(ctx: Any, op: Op) -> None:
    ctx.update.measure(op.attrs["_kernels"])


def _trust(ctx: Any, op: Op) -> None:
    ctx.update.lamb_trust(op.attrs["_kernels"])


def _update(ctx: Any, op: Op) -> None:
    ctx.update.apply(ctx.bucket_state(op), op.attrs["_kernels"])


def _share_weights(ctx: Any, op: Op) -> None:
    bucket_state = ctx.bucket_state(op)
    if not ctx.update.skipped:
        slot, what = bucket_state.slot("param"), f"the gather of {bucket_state.bucket}"
        ctx.axes.group("shard").all_gather(
            slot.read(0, slot.stop), slot.read(bucket_state.start, bucket_state.stop), what
        )


def _average_buffers(ctx: Any, op: Op) -> None:
    """Each rank's batch-norm statistics count by its samples. float64 leaves equal values as they are."""
    axes, state = ctx.axes, ctx.state
    buffers = [state.value(name) for name in op.attrs["buffers"]]
    shares = [ctx.rank_share * (axes.has_first_copy() and axes.stage == writer) for writer in op.attrs["_writers"]]
    parts = [tensors.to_numpy(buffer).ravel() * np.float64(share) for buffer, share in zip(buffers, shares)]
    flat = tensors.from_numpy(np.concatenate(parts))
    ctx.axes.group("world").all_reduce(flat, "the average of the buffers")
    for buffer, mean in zip(buffers, np.split(tensors.to_numpy(flat), np.cumsum([part.size for part in parts]))):
        exact = is_float(tensors.dtype_name(buffer.dtype))
        tensors.assign(buffer, tensors.from_numpy(mean if exact else mean.round()))


HOOKS = Primitive("gradient_hooks", lambda ctx, op: ctx.update.run_hooks(op.attrs["weight"]), effect=True)
ROWS = Primitive("all_gather_rows", lambda ctx, op: ctx.update.sparse.gather(op.attrs["tables"]), effect=True)
NORMS = Primitive("gradient_norms", _measure, effect=True, reads=("grad",))
TRUST = Primitive("lamb_trust", _trust, effect=True, reads=SLOT_KINDS, writes=("moment",))
UPDATE = Primitive("update", _update, effect=True, reads=SLOT_KINDS, writes=("param", "master", "moment"))
OPAQUE = Primitive("optimizer_step", lambda ctx, op: ctx.update.apply_opaque(), effect=True)
SHARE = Primitive("all_gather_weights", _share_weights, effect=True, sent=gather_traffic)
AVERAGE = Primitive("average_buffers", _average_buffers, effect=True)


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
        writers = {graph.names[op.args[0]]: graph.schedule.owner(op.stage) for op in graph.ops if op.impl is STORE}
        if writers and context.mesh.size > 1:
            rewriter.emit(AVERAGE, buffers=list(writers), _writers=list(writers.values()))
        return rewriter.finish()


def _optimize(rewriter: Rewriter, optimizer: Optimizer) -> None:
    graph, kernels = rewriter.graph, Arithmetic()
    storage = graph.storage
    buckets = [bucket for bucket in graph.buckets if bucket.trainable]
    hyperparams = [optimizer.hyperparams[member.name] for bucket in buckets for member in bucket.members]
    clips = dict.fromkeys(f"{hyper.clip.kind} {hyper.clip.limit:g}" for hyper in hyperparams if hyper.clip)
    for name in (member.name for bucket in buckets for member in bucket.members):
        if name in optimizer.weights and optimizer.weights[name].has_gradient_hooks():
            rewriter.emit(HOOKS, weight=name)
    if tables := sorted({op.attrs["table"] for op in graph.ops if op.kind == "record_rows"}):
        rewriter.emit(ROWS, tables=tables)
    rewriter.emit(NORMS, clip=list(clips), unscale=storage.scaling is not None, _kernels=kernels)
    if optimizer.is_opaque:
        _check_whole(graph, optimizer)
        rewriter.emit(OPAQUE, optimizer=optimizer.name)
        return
    if hyperparams[0].kind == "lamb":
        rewriter.emit(TRUST, _kernels=kernels)
    for bucket in buckets:
        rewriter.emit(UPDATE, bucket=bucket, optimizer=hyperparams[0].kind, _kernels=kernels)
    for bucket in buckets if storage.shard_degree > 1 and not storage.shard_params else ():
        rewriter.emit(SHARE, bucket=bucket, axis="shard")


def _check_whole(graph: Graph, optimizer: Optimizer) -> None:
    trained = [variable.value for variable in graph.variables.values() if variable.trainable]
    narrowed = any(
        variable.trainable and variable.value.dtype != optimizer.weights[name].dtype
        for name, variable in graph.variables.items()
    )
    for field, applies in (
        ("sharding.enable", graph.storage.shard_state),
        *((f"mesh.{axis}", True) for value in trained for axis in value.sharding.shard_axes),
        ("amp.level", narrowed and not graph.storage.masters),
    ):
        if applies:
            raise StrategyError(
                f"{field}: this {optimizer.name} can update only whole float32 weights; drop the setting, or use "
                "SGD, Momentum, Adam, AdamW or Lamb (not a subclass) with Paddle's own regularizers"
            )
