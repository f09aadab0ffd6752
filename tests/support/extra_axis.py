"""An axis that the library does not know, made of a field and a pass alone.

Its pass keeps the first layer's matrix in row shards, and lets each rank compute only a term of the loss.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from autostrategy import auto
from autostrategy.compiler import pass_manager
from autostrategy.graph import Shard
from autostrategy.graph.ir import map_args
from autostrategy.graph.primitives import collectives
from autostrategy.strategy.parallelism import MeshConfig
from autostrategy.strategy.values import setting

AXIS = "xp"


class WiderMesh(MeshConfig):
    xp: int = setting(1, "Ranks that each compute a term of the loss.", ge=1)


class Terms(auto.Pass):
    name, phase, sections = "terms", "select", (f"mesh.{AXIS}",)

    def enabled(self, mesh):
        return mesh[AXIS] > 1

    def apply(self, graph, context):
        rewriter, ranks, variables = context.rewriter(graph), context.mesh[AXIS], {}
        for name, variable in graph.variables.items():
            whole = variable.value
            shared = whole.like(sharding=replace(whole.sharding, partial_grad=(AXIS,)))
            held = shared
            if name.endswith("0.weight"):
                shape = (-(-whole.shape[0] // ranks), *whole.shape[1:])
                held = whole.like(shape=shape, sharding=whole.sharding.with_shard(Shard(0, (), AXIS)))
                collectives.reshard(rewriter, collectives.GATHER_TO_SHARE, held, shared, AXIS)
            variables[name] = replace(variable, value=held)
            rewriter.replace(whole, shared)
        for op in rewriter:
            rewriter.keep(op)
        loss = graph.outputs["loss"].value
        term = loss.like(sharding=replace(loss.sharding, partial=(AXIS,)))
        rewriter.call(_divided, loss, ranks)
        last = rewriter.ops.pop()
        rewriter.keep(last.replace(outs=map_args(last.outs, lambda _: term)))
        rewriter.replace(loss, term)
        return rewriter.finish(variables=variables)


def _divided(loss, ranks):
    return loss / ranks


@contextmanager
def installed():
    """As if `WiderMesh` were the schema's mesh, and `Terms` a built-in pass."""
    field, passes = auto.Strategy.model_fields["mesh"], {**pass_manager.known_passes(), Terms.name: Terms}
    try:
        with mock.patch.multiple(field, annotation=WiderMesh, default_factory=WiderMesh):
            auto.Strategy.model_rebuild(force=True)
            with mock.patch.object(pass_manager, "_registered", passes):
                yield
    finally:
        auto.Strategy.model_rebuild(force=True)
