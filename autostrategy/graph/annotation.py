"""How the annotations in a model reach the passes."""

import json
from typing import NamedTuple

from autostrategy.graph.ir import Primitive

# The keys of the marks on the ops that were built within one of `auto`'s regions.
RECOMPUTE, EXCLUDED, GUARDED = "recompute", "exclude_ops_in_recompute", "amp_guard"
SHARD = "shard"  # the key of the mark, on a variable or on an ANNOTATION op
MESH = "mesh"  # the key of the mark that lists the ranks of an op or a variable, as in "2,3"
EXPERT_OP = "expert"  # the key of the mark on the ops of a rank's experts, whose rows depend on the data

# Bears the mark for its operand. It counts as an effect so that it lasts until tensor parallelism reads it.
ANNOTATION = Primitive("annotation", lambda ctx, op, x: (), effect=True)


class ShardSpec(NamedTuple):
    """The sizes of a process mesh's dimensions by name, its ranks, and a name or None for each tensor axis."""

    sizes: dict[str, int]
    ranks: list[int]
    names: list[str | None]

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "ShardSpec":
        return cls(*json.loads(text))
