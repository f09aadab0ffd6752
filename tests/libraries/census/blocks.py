"""What tensor parallelism makes of a dense language model's blocks: their collectives, and the matrices left whole."""

import re
from collections import Counter

from autostrategy.graph.analysis import from_batch

EXEMPT = {"reformer"}  # its blocks run in an eager region
STREAMS = {"xlnet": 2}  # its content and its queries each pass through a block
_BLOCK = re.compile(r".*?\b(layers?|block|h)\.\d+")
# An adapter's rank stays whole, which leaves nothing to split in a column's A and in a row's B.
_OTHER_HALF = {"lora_A": "lora_B", "lora_B": "lora_A"}


def applies_to(model):
    return model.kind == "dense language" and model.name not in EXEMPT


def block_of(path):
    return (found := _BLOCK.match(path)) and found.group()


def collectives(graph):
    """Counts by block, kind and direction. Those on weights have the direction `weight`."""
    activations, counts = from_batch(graph), Counter()
    for op in graph.ops:
        if op.mesh_axis == "mp" and op.kind in ("all_reduce", "all_gather", "reduce_scatter"):
            role = op.role if op.args[0] in activations or op.role != "forward" else "weight"
            counts[block_of(op.layer), op.kind, role] += 1
    return counts


def whole_matrices(graph):
    def is_split(name):
        return bool(graph.variables[name].value.sharding.shards)

    def is_excused(name):
        layer, _, own = name.rpartition(".")
        return own in _OTHER_HALF and is_split(f"{layer}.weight") and is_split(f"{layer}.{_OTHER_HALF[own]}")

    matrices = (name for name, each in graph.variables.items() if each.is_weight and len(each.value.shape) > 1)
    read = (name for name in matrices if block_of(name) and graph.variables[name].value in graph.users)
    return [name for name in read if not is_split(name) and not is_excused(name)]


def check(model, graph):
    """Whether the blocks of one rank's training graph are split as they should be, and a line that says how."""
    counts, whole = collectives(graph), whole_matrices(graph)
    blocks = list(dict.fromkeys(filter(None, (block_of(op.layer) for op in graph.ops))))
    crossing = [block for block in blocks if "decoder_input_ids" in model.batches()[0] and "decoder" in block]
    passed, sums = bool(blocks) and not whole, []
    for block in blocks:
        pairs = 3 if block in crossing else 2
        forward, backward = (counts[block, "all_reduce", role] for role in ("forward", "backward"))
        most = pairs * STREAMS.get(model.name, 1)
        # The gradient of the encoder's output is summed once for the whole decoder, in its first block.
        # There may be fewer backward, where nothing is trained before a block.
        passed &= pairs <= forward <= most and backward <= most + (block in crossing[:1])
        sums.append(f"{forward}+{backward}")
    gathers = Counter()
    for (block, kind, role), count in counts.items():
        gathers[role == "weight"] += count if block and kind == "all_gather" else 0
    summary = f"all-reduces {' '.join(sums)}; {gathers[False]} all-gathers; {len(whole)} whole matrices"
    summary += f", such as {whole[0]}" if whole else ""
    summary += f"; {gathers[True]} all-gathers of weights" if gathers[True] else ""
    return passed and not gathers[False], summary
