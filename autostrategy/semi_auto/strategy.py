"""`dist.Strategy`: our Strategy, with the names that only Paddle's `dist.Strategy` has."""

from typing import Any

from autostrategy import strategy
from autostrategy.strategy.paddle_object import FUSION_SWITCHES, NEEDS_FULL_GRAPH
from autostrategy.strategy.section import subsection
from autostrategy.strategy.tree import Node, Problems

# Paddle keeps these sections under these names alone, so scripts use them.
_HIDDEN = ("_recompute", "_mp_optimization", "_dp_optimization", "_sp_optimization")


def _without(node: Node, keys: Any) -> tuple[Node, dict[str, Node]]:
    if not isinstance(node.value, dict):
        return node, {}
    taken = {key: child for key, child in node.value.items() if key in keys}
    return Node({key: child for key, child in node.value.items() if key not in taken}, node.place), taken


class FusedPasses(strategy.FusedPassesConfig):
    """`gemm_epilogue` and `dropout_add` each stand for a name in `fused_passes_list`."""

    def __getattr__(self, name: str) -> Any:
        if name in FUSION_SWITCHES:
            return FUSION_SWITCHES[name] in self.fused_passes_list
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FUSION_SWITCHES:
            self.from_dict({name: value})
        else:
            super().__setattr__(name, value)

    def _apply(self, node: Node, problems: Problems) -> None:
        rest, switches = _without(node, FUSION_SWITCHES)
        super()._apply(rest, problems)
        for name, child in switches.items():
            if not isinstance(child.value, bool):
                problems.add(child.place, self._dotted(name), "expected true or false")
                continue
            others = [each for each in self.fused_passes_list if each != FUSION_SWITCHES[name]]
            self.fused_passes_list = others + [FUSION_SWITCHES[name]] * child.value


class Strategy(strategy.Strategy):
    """Takes all that `auto.Strategy` takes: a dict, a file or the name of a preset."""

    fused_passes: FusedPasses = subsection(FusedPasses, "Op fusion.")

    @property
    def full_graph(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self, name[1:]) if name in _HIDDEN else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "full_graph":
            self.from_dict({name: value})
        else:
            super().__setattr__(name[1:] if name in _HIDDEN else name, value)

    def _apply(self, node: Node, problems: Problems) -> None:
        rest, taken = _without(node, ["full_graph"])
        if taken and taken["full_graph"].value is not True:
            problems.add(taken["full_graph"].place, "full_graph", NEEDS_FULL_GRAPH)
        super()._apply(rest, problems)
