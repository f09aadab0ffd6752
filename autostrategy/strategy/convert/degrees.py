"""Context and expert parallelism, whose ranks other tools count in other ways than the mesh does."""

import math

from autostrategy.strategy.convert import common
from autostrategy.strategy.convert.conversion import Conversion, Degree

ROUTING = "routing is the model's; mesh.ep sets no capacity and drops no token"
EXPERT_TP = "experts have no tensor-parallel degree of their own"
EXPERTS_ON_MP = "here experts are spread over dp ranks, not mp ranks; set mesh.ep for that"


def size(config: Conversion, key: str) -> int:
    return max(config.read(key, Degree, 1), 1)


def one_of(config: Conversion, key: str, other: str) -> str:
    """The key in use, of two ways to split the sequence that exclude each other."""
    is_set, is_other_set = size(config, key) > 1, size(config, other) > 1
    if is_set and is_other_set:
        config.refuse(other, f"{key} splits the sequence too; set only one of them")
    return other if is_other_set else key


def context(config: Conversion, key: str) -> None:
    earlier = config.got("mesh.cp")
    ranks = common.degree(config, key, "mesh.cp")
    if ranks > 1 and earlier not in (None, ranks):
        config.refuse(key, f"is {ranks}, but another key splits the sequence over {earlier} ranks; set only one")


def context_within_sharding(config: Conversion, key: str, sharding: int) -> int:
    """Map mesh.cp where its ranks are among the `sharding` ranks. Returns how many of those have their own samples."""
    context(config, key)
    ranks = size(config, key)
    if ranks == 1 or sharding == 1:
        return sharding
    if sharding % ranks:
        config.refuse(key, f"{ranks} does not divide the {sharding} sharding ranks, among which it lies; correct one")
        return sharding
    config.say(key, f"these ranks are among the {sharding} sharding ranks, which leaves {sharding // ranks} to dp")
    return sharding // ranks


def experts(config: Conversion, key: str, dp: int | None) -> None:
    """Map mesh.ep, after mp and cp, whose ranks the other tools may count in it. `dp` is None if it is not known."""
    ranks, others = size(config, key), config.got("mesh.mp", 1) * config.got("mesh.cp", 1)
    if dp and dp * others % ranks:
        config.refuse(key, f"{ranks} does not divide the {dp * others} ranks of a pipeline stage; choose a divisor")
        return
    spread = math.gcd(ranks, dp or ranks)
    if spread > 1:
        config.put("mesh.ep", spread, key)
    if spread < ranks:
        config.say(key, f"mesh.ep is {spread}, as it must divide dp ({dp}); mp and cp ranks do not count in it")
    elif ranks > 1 and others > 1 and not dp:
        config.say(key, "mesh.ep must divide dp, as mp and cp ranks do not count in it; lower it if dp is smaller")


def experts_over(config: Conversion, key: str, ranks: int | None, group: str) -> None:
    """Map mesh.ep where `key` names the `group` of dp ranks that hold the experts, and not their number."""
    if ranks is None:
        config.say(key, f"not converted: the file does not say how many {group} ranks there are; set mesh.ep to that")
    elif ranks == 1:
        config.say(key, f"not converted: there is one {group} rank")
    else:
        config.put("mesh.ep", ranks, key)
        config.say(key, f"mesh.ep is {ranks}, the number of {group} ranks")
