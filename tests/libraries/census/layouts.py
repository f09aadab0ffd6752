"""The layouts that a model is checked in."""

from dataclasses import dataclass, field

EAGER = "eager"  # no engine: checks that the model is well enough conditioned for the comparison
FLOPS = "flops"  # no training: reports the share of the FLOPs that is compiled
BLOCKS = "blocks"  # no training: checks what `mp: 2` makes of a dense language model's blocks
REFERENCE = "reference"  # not a layout: saves what the layouts of several ranks are compared with


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    settings: dict = field(default_factory=dict)

    def strategy(self, model):
        if self.settings.get("mesh", {}).get("pp"):
            return self.settings | {"pipeline": {"enable": True, "accumulate_steps": 1 if model.mixes_samples else 2}}
        return self.settings

    def shares(self, model):
        """Into how many parts the reference divides a batch."""
        return self.settings.get("mesh", {}).get("dp", 1) if model.mixes_samples else 1


LAYOUTS = {
    EAGER: Layout(),
    FLOPS: Layout(),
    BLOCKS: Layout(1, {"mesh": {"mp": 2}}),
    "fused": Layout(1, {"fused_passes": {"enable": True}}),
    "unfused": Layout(1, {"fused_passes": {"enable": False}}),
    "stage3": Layout(2, {"mesh": {"dp": 2}, "sharding": {"enable": True, "stage": 3}, "recompute": {"enable": True}}),
    "mp2": Layout(2, {"mesh": {"mp": 2}}),
    "pp2": Layout(2, {"mesh": {"pp": 2}}),
}
