"""Which ops run in low precision, and which in float32."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from autostrategy.backend.lower.op_names import current_name, old_names, op_names
from autostrategy.compiler.pass_manager import Context
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.graph.ops import Trait, kinds_with
from autostrategy.strategy.execution import AmpConfig


class Lists(NamedTuple):
    white: frozenset[str]
    black: frozenset[str]


def lists_for(config: AmpConfig, graph: Graph, context: Context) -> Lists:
    kinds = {current_name(op.kind) for op in graph.ops}
    white, black = (
        _checked(getattr(config, field), kinds, context.where(f"amp.{field}"))
        for field in ("custom_white_list", "custom_black_list")
    )
    if both := sorted(white & black):
        raise StrategyError(
            f"{context.where('amp.custom_black_list')}: {both[0]} is in custom_white_list too, under another of its "
            "names; keep it in one list"
        )
    full = kinds_with(Trait.FULL_PRECISION).union(kinds_with(Trait.FULL_IN_O1) if config.level == "o1" else ())
    return Lists((kinds_with(Trait.LOW_PRECISION) | white) - black, (full | black) - white)


def _checked(names: Iterable[str], kinds: set[str], place: str) -> frozenset[str]:
    for name in names:
        if current_name(name) not in kinds | op_names() and name not in old_names():
            near = difflib.get_close_matches(name, kinds, 1) or difflib.get_close_matches(name, op_names(), 3)
            advice = f"did you mean {' or '.join(near)}?" if near else "dry-run prints the names of the model's ops"
            raise StrategyError(f"{place}: Paddle has no op named {name!r}; {advice}")
    return frozenset(map(current_name, names))
