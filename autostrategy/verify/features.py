"""A strategy as a list of features that can be switched off."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from autostrategy.compiler.pass_manager import Pass
from autostrategy.graph.name_patterns import within
from autostrategy.strategy import Strategy
from autostrategy.strategy.tree import nested

NUMERICS = ("amp", "qat", "compression_training")  # they change the result by design

# Each feature with its fields. One that needs another comes before it.
_FEATURES = {
    "fused_passes": ("fused_passes",),
    "fused_linear_promotion": ("fused_linear_promotion",),
    "dp_optimization": ("dp_optimization",),
    "mp_optimization": ("mp_optimization",),
    "sp_optimization": ("sp_optimization",),
    "offload": ("offload",),
    "activation_checkpointing": ("activation_checkpointing",),
    "recompute": ("recompute",),
    "sharding": ("sharding",),
    "gradient_merge": ("gradient_merge",),
    "gradient_scale": ("gradient_scale",),
    "pipeline": ("pipeline", "mesh.pp", "mesh.dp"),
    "mesh.ep": ("mesh.ep",),
    "mesh.cp": ("mesh.cp", "mesh.dp"),
    "mesh.sp": ("mesh.sp",),
    "mesh.mp": ("mesh.mp", "mesh.dp"),
}
_NAMED = "fused_passes.fused_passes_list"


@dataclass(frozen=True)
class Setup:
    strategy: Strategy
    passes: tuple[Pass, ...] = ()
    alone: bool = False  # each rank trains by itself, as one device

    def without(self, *sections: str) -> "Setup":
        fields = self.strategy.changed()
        kept = {field: value for field, value in fields.items() if not within(field, sections)}
        return self if kept == fields else replace(self, strategy=Strategy(nested(kept)))

    @property
    def numerics(self) -> list[str]:
        on = [f for f, value in self.strategy.changed().items() if value and f.endswith((".enable", ".enabled"))]
        return [section for section in NUMERICS if any(within(field, (section,)) for field in on)]

    def started(self) -> "Setup":
        """With every compression technique acting from the first update."""
        fields = {f: v for f, v in self.strategy.changed().items() if not f.endswith(".schedule_offset_end")}
        offsets = {
            field.replace(".enabled", ".schedule_offset"): 0
            for field in fields
            if field.endswith(".shared_parameters.enabled")
        }
        return replace(self, strategy=Strategy(nested(fields | offsets))) if offsets else self

    def on_one_device(self, summed_parts: int) -> "Setup":
        """Only the features that change the result by design."""
        fields = {f: value for f, value in self.strategy.changed().items() if within(f, (*NUMERICS, "seed"))}
        if summed_parts > 1:
            fields["gradient_merge"] = {"enable": True, "k_steps": summed_parts, "avg": False}
        return Setup(Strategy(nested(fields)), alone=True)

    def stripped(self, world_size: int) -> Iterator[tuple[str, "Setup"]]:
        """Each feature in turn, with what is left once it and those before it are off."""
        left = self
        for item in self.passes:
            left = replace(left, passes=left.passes[1:])
            yield f"the pass {item.name or type(item).__name__}", left
        for index, name in enumerate(self.strategy.passes, 1):
            rest = {"passes": self.strategy.passes[index:]}
            left = replace(left, strategy=Strategy(nested(left.strategy.changed() | rest)))
            yield f"the pass {name}", left
        fused = self.strategy.fused_passes
        names = list(fused.fused_passes_list) if fused.enable else []
        while names:
            name = names.pop(0)
            # An empty list would mean every fusion.
            fewer = replace(left, strategy=Strategy(nested(left.strategy.changed() | {_NAMED: list(names)})))
            left = fewer if names else left.without("fused_passes")
            yield f"the pass {name}", left
        for feature, sections in _FEATURES.items():
            if any(within(field, sections) and field != "mesh.dp" for field in left.strategy.changed()):
                left = left.without(*sections)
                yield feature, left
        if world_size > 1:
            yield "data parallelism", replace(left.without("mesh"), alone=True)
