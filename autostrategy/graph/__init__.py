"""The small immutable graph that passes rewrite. Nothing here imports Paddle."""

from autostrategy.graph.ir import Arg, Const, Feed, Graph, Meta, Op, Output, Primitive, Value, Variable
from autostrategy.graph.mesh import Mesh, Shard
from autostrategy.graph.storage import Bucket, LossScaling, Member, StorageConfig

__all__ = [
    "Arg",
    "Bucket",
    "Const",
    "Feed",
    "Graph",
    "LossScaling",
    "Member",
    "Mesh",
    "Meta",
    "Op",
    "Output",
    "Primitive",
    "Shard",
    "StorageConfig",
    "Value",
    "Variable",
]
