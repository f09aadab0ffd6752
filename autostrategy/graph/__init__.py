"""The small immutable graph that passes rewrite. Nothing here imports Paddle."""

from autostrategy.graph.ir import Arg, Const, Feed, Graph, Meta, Op, Output, Primitive, Value, Variable
from autostrategy.graph.mesh import Mesh
from autostrategy.graph.sharding import Shard, Sharding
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
    "Sharding",
    "StorageConfig",
    "Value",
    "Variable",
]
