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


def _measure(moment: Any, op: Op) -> None:
    moment.update.measure(op.attrs["_kernels"])


def _trust(moment: Any, op: Op) -> None:
    moment.update.lamb_trust(op.attrs["_kernels"])


def _update(moment: Any, op: Op) -> None:
    moment.update.apply(moment.held(op), op.attrs["_kernels"])


def _share_weights(moment: Any, op: Op) -> None:
    held = moment.held(op)
    if not moment.update.skipped:
        slot, what = held.slot("param"), f"the gather of {held.bucket}"
        moment.axes.group("shard").all_gather(slot.read(0, slot.stop), slot.read(held.start, held.stop), what)


def _average_buffers(moment: Any, op: Op) -> None:
    """Each rank's batch-norm statistics count by its samples. float64 leaves equal values as they are."""
    at, state = moment.axes.at, moment.state
    buffers = [state.value(name) for name in op.attrs["buffers"]]
    shares = [moment.rank_share * (at.mp == 0 and at.pp == writer) for writer in op.attrs["_writers"]]
    parts = [tensors.to_numpy(buffer).ravel() * np.float64(share) for buffer, share in zip(buffers, shares)]
    flat = tensors.from_numpy(np.concatenate(parts))
    moment.axes.group("world").all_reduce(flat, "the average of the buffers")
    for buffer, mean in zip(buffers, np.split(tensors.to_numpy(flat), np.cumsum([part.size for part in parts]))):
        exact = is_float(tensors.dtype_name(buffer.dtype))
        tensors.assign(buffer, tensors.from_numpy(mean if exact else mean.round()))


HOOKS = Primitive("gradient_hooks", lambda moment, op: moment.update.run_hooks(op.attrs["weight"]), effect=True)
ROWS = Primitive("all_gather_rows", lambda moment, op: moment.update.sparse.gather(op.attrs["tables"]), effect=True)
NORMS = Primitive("gradient_norms", _measure, effect=True, reads=("grad",))
TRUST = Primitive("lamb_trust", _trust, effect=True, reads=SLOT_KINDS, writes=("moment",))
UPDATE = Primitive("update", _update, effect=True, reads=SLOT_KINDS, writes=("param", "master", "moment"))
OPAQUE = Primitive("optimizer_step", lambda moment, op: moment.update.apply_opaque(), effect=True)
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
    placement = graph.placement
    buckets = [bucket for bucket in graph.buckets if bucket.trainable]
    rules = [optimizer.rules[member.name] for bucket in buckets for member in bucket.members]
    clips = dict.fromkeys(f"{rule.clip.kind} {rule.clip.limit:g}" for rule in rules if rule.clip)
    for name in (member.name for bucket in buckets for member in bucket.members):
        if name in optimizer.weights and optimizer.weights[name].has_gradient_hooks():
            rewriter.emit(HOOKS, weight=name)
    if tables := sorted({op.attrs["table"] for op in graph.ops if op.kind == "record_rows"}):
        rewriter.emit(ROWS, tables=tables)
    rewriter.emit(NORMS, clip=list(clips), unscale=placement.scaling is not None, _kernels=kernels)
    if optimizer.is_opaque:
        _check_whole(graph, optimizer)
        rewriter.emit(OPAQUE, optimizer=optimizer.name)
        return
    if rules[0].kind == "lamb":
        rewriter.emit(TRUST, _kernels=kernels)
    for bucket in buckets:
        rewriter.emit(UPDATE, bucket=bucket, optimizer=rules[0].kind, _kernels=kernels)
    for bucket in buckets if placement.shard_degree > 1 and not placement.shard_params else ():
        rewriter.emit(SHARE, bucket=bucket, axis="shard")


def _check_whole(graph: Graph, optimizer: Optimizer) -> None:
    trained = [variable.value for variable in graph.variables.values() if variable.trainable]
    narrowed = any(
        variable.trainable and variable.value.dtype != optimizer.weights[name].dtype
        for name, variable in graph.variables.items()
    )
    for field, applies in (
        ("sharding.enable", graph.placement.shard_state),
        ("mesh.mp", any(value.split for value in trained)),
        ("amp.level", narrowed and not graph.placement.masters),
    ):
        if applies:
            raise StrategyError(
                f"{field}: this {optimizer.name} can update only whole float32 weights; drop the setting, or use "
                "SGD, Momentum, Adam, AdamW or Lamb (not a subclass) with Paddle's own regularisers"
            )
