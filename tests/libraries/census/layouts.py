"""The layouts that a model is checked in."""

from dataclasses import dataclass, field

EAGER = "eager"  # no engine: checks that the model is well enough conditioned for the comparison
FLOPS = "flops"  # no training: reports the share of the FLOPs that is compiled
BLOCKS = "blocks"  # no training: checks what `mp: 2` makes of a dense language model's blocks
FLASH = "flash"  # no training: checks that a plan for a GPU fuses each attention, or says why not
REFERENCE = "reference"  # not a layout: saves what the layouts of several ranks are compared with
LANGUAGE = "dense language", "mixture"
UNTRAINED = EAGER, FLOPS, BLOCKS, FLASH


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    settings: dict = field(default_factory=dict)
    frozen: bool = False  # batch norm keeps its statistics, as it must in micro-batches
    kinds: tuple = ()  # of the models to which it applies, if not to all


LAYOUTS = {
    EAGER: Layout(),
    FLOPS: Layout(),
    BLOCKS: Layout(1, {"mesh": {"mp": 2}}),
    FLASH: Layout(1, {"fused_passes": {"enable": True}, "amp": {"enable": True, "dtype": "bfloat16", "level": "o2"}}),
    "fused": Layout(1, {"fused_passes": {"enable": True}}),
    "unfused": Layout(1, {"fused_passes": {"enable": False}}),
    "dp": Layout(2, {"sync_batch_norm": True}),
    "stage3": Layout(
        2, {"sync_batch_norm": True, "sharding": {"enable": True, "stage": 3}, "recompute": {"enable": True}}
    ),
    "mp2": Layout(2, {"mesh": {"mp": 2}}),
    "pp2": Layout(2, {"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 2}}, frozen=True),
    "ep2": Layout(2, {"mesh": {"ep": 2}}, kinds=("mixture",)),
    "ep4": Layout(4, {"mesh": {"ep": 4}}, kinds=("mixture",)),
    "cp2": Layout(2, {"mesh": {"cp": 2}}, kinds=LANGUAGE),
    "cp2mp2": Layout(4, {"mesh": {"cp": 2, "mp": 2}}, kinds=LANGUAGE),
}
