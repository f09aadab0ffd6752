"""The ops between a whole sequence and the cp ranks' parts of it.

Positions are dealt in turn, as cards are, so that under a causal mask every rank has the same work. So are heads. An
op's `dim` counts positions, and its `heads` heads. As with the batch, each rank computes only a term of the gradient of
a whole value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Graph, Op, Primitive, Value
from autostrategy.graph.mesh import Mesh


class Places(NamedTuple):
    """Of `total` positions that were dealt, a tensor has `length` from `start` on.

    A rank's other slots are padding. It holds copies of real positions, so it stays finite, and its gradient is zero.
    """

    length: int
    total: int
    start: int = 0


def _primitive(kind: str, run: Intrinsic, transpose: Callable[[], Primitive], trips: float = 0) -> Primitive:
    def vjp(rewriter: Any, op: Op, grads: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
        attrs = {key: each for key, each in op.attrs.items() if key != "again"} | {"_is_gradient": True}
        attrs |= {"to": "heads" if attrs["to"] == "positions" else "positions"} if "to" in attrs else {}
        return [rewriter.emit(transpose(), grads, [grads[0].like(shape=op.args[0].shape)], **attrs).result]

    def sent(op: Op, graph: Graph, mesh: Mesh) -> float:
        return trips * max(op.args[0].nbytes, op.result.nbytes) * (mesh.cp - 1) / mesh.cp

    return Primitive(
        kind, run, vjp, sent=sent if trips else None, thread="activations", pairwise=run is Intrinsic.REDEAL
    )


DEAL: Primitive = _primitive("own_part", Intrinsic.DEAL, lambda: UNDEAL)
UNDEAL: Primitive = _primitive("spread_part", Intrinsic.UNDEAL, lambda: DEAL)
JOIN: Primitive = _primitive("all_gather_parts", Intrinsic.JOIN, lambda: SUM_AND_DEAL, trips=1)
SUM_AND_DEAL: Primitive = _primitive("reduce_scatter_parts", Intrinsic.SUM_AND_DEAL, lambda: JOIN, trips=1)
# From some positions of all heads `to` all positions of some heads, or back.
REDEAL: Primitive = _primitive("all_to_all_parts", Intrinsic.REDEAL, lambda: REDEAL, trips=1)
ZERO_PADDING: Primitive = _primitive("zero_padding", Intrinsic.ZERO_PADDING, lambda: ZERO_PADDING)
SUM_PARTS: Primitive = _primitive("all_reduce_parts", Intrinsic.ALL_REDUCE, lambda: SUM_PARTS, trips=2)
