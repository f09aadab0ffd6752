"""One table of what is known about Paddle's ops: how their dimensions relate, and their traits."""

from autostrategy.graph.ops.factors import Dim, Factor, FactorKind, operands, ports
from autostrategy.graph.ops.table import TABLE, Row, factors_of, has, kinds_with, row_of
from autostrategy.graph.ops.traits import Trait

__all__ = [
    "TABLE",
    "Dim",
    "Factor",
    "FactorKind",
    "Row",
    "Trait",
    "factors_of",
    "has",
    "kinds_with",
    "operands",
    "ports",
    "row_of",
]
