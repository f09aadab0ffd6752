"""How `auto.experts` reaches the pass that spreads experts."""

from autostrategy.graph.ir import Primitive

# The keys of the marks on all ops of one call, and on those that take the first expert's weights from their stacks.
ROUTED, FIRST_EXPERT = "routed", "first_expert"


def _unresolved(*_: object) -> None:
    raise RuntimeError("the pass expert_parallel must replace this op")


# chosen(rows, indices): the marked ops have computed `rows` as the first expert would, and stand for those that
# `indices` name. So the graph does not grow with the number of experts.
CHOSEN = Primitive("chosen", _unresolved)
