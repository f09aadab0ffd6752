"""The search's result in words: the winner as a commented file, and why each of the others lost."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from autostrategy.planner.candidates import Candidate
from autostrategy.planner.search import Search
from autostrategy.planner.space import VOCABULARY
from autostrategy.strategy import Strategy
from autostrategy.strategy.parsing import dump
from autostrategy.strategy.tree import nested
from autostrategy.utils.sizes import show_bytes, show_seconds
from autostrategy.utils.terminal import printable

_ROWS = 10
_PARTS = {"compute": "compute", "communication": "traffic", "optimizer": "optimizer", "idle": "pipeline bubble"}


def describe(candidate: Candidate) -> str:
    strategy, mesh = candidate.strategy, candidate.mesh
    sharding, pipeline, offload = strategy.sharding, strategy.pipeline, strategy.offload
    parts = [
        " ".join(f"{axis}={size}" for axis in ("dp", "mp", "pp", "cp", "ep") if (size := mesh[axis]) > 1) or "1 rank"
    ]
    parts += ["sp"] * mesh.sp + ["split vocabulary"] * any(field in candidate.chosen for field in VOCABULARY)
    if sharding.enable:
        parts.append(f"stage {sharding.stage}" + f" over {sharding.degree}" * (sharding.degree < mesh[mesh.copies]))
    if mesh.pp > 1:
        parts.append(pipeline.schedule_mode + f" x{pipeline.vpp_degree}" * (pipeline.vpp_degree > 1))
    parts.append(f"{candidate.micro_batches} x {candidate.micro_batch_size} samples")
    if strategy.recompute.enable:
        exempt = len(strategy.recompute.no_recompute_segments)
        parts.append("recompute" + f" but {exempt}" * bool(exempt))
    parts += [f"{n} in {device}" for n in ("optimizer", "param") if (device := getattr(offload, n).device) != "none"]
    return ", ".join(parts) + ("" if candidate.chosen else " (as written)")


def _why(candidate: Candidate, best: Candidate, search: Search) -> str:
    if candidate is best:
        return "chosen"
    if not search.fits(candidate):
        over = candidate.figures.peak_bytes - search.limit
        return f"{show_bytes(over)} over the limit" if over > 0 else "too near the limit, or too much for its host"
    more = {name: getattr(candidate.times, part) - getattr(best.times, part) for part, name in _PARTS.items()}
    cause = max(more, key=more.__getitem__)
    slower = candidate.seconds / best.seconds - 1
    return "no faster" if slower < 0.0005 else f"{slower:.1%} slower: {show_seconds(more[cause])} more {cause}"


def columns(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def table(search: Search, candidates: Sequence[Candidate]) -> str:
    """The best few, and then the best of each other mesh, which say more than near copies of the winner."""
    shown = dict.fromkeys(range(min(len(candidates), _ROWS // 2)))
    meshes = {candidates[index].mesh for index in shown}
    for index, candidate in enumerate(candidates):
        is_missed = not search.fits(candidate) and candidate.seconds < candidates[0].seconds
        if (len(shown) < _ROWS and (candidate.mesh not in meshes or is_missed)) or not candidate.chosen:
            shown[index] = None
            meshes.add(candidate.mesh)
    rows = [
        (
            describe(each),
            show_seconds(each.seconds),
            show_bytes(each.figures.peak_bytes),
            _why(each, candidates[0], search),
        )
        for each in (candidates[index] for index in shown)
    ]
    summary = f"{search.considered:,} strategies estimated and {len(candidates)} compiled; times are "
    return (
        summary + f"{search.problem.cost_model.label}\n" + columns([("strategy", "update", "peak", "verdict"), *rows])
    )


def _reasons(best: Candidate) -> dict[str, str]:
    micro_batches = f"each rank takes {best.micro_batches} x {best.micro_batch_size} samples"
    recompute = "to fit the memory limit" if best.strategy.recompute.enable else "the activations fit as they are"
    return {
        "mesh.dp": "ranks that share the batch",
        "mesh.mp": "ranks that share each matrix",
        "mesh.pp": "pipeline stages",
        "mesh.cp": "ranks that share each sequence",
        "mesh.ep": "dp ranks that share the experts",
        "mesh.sp": "whether the mp ranks share the sequence too",
        "sharding.enable": "" if best.strategy.sharding.enable else "sharding would gain nothing here",
        "sharding.stage": ("shards the optimizer's state", "shards gradients too", "shards the weights too")[
            best.strategy.sharding.stage - 1
        ],
        "pipeline.accumulate_steps": micro_batches,
        "gradient_merge.k_steps": micro_batches,
        "pipeline.schedule_mode": f"the busiest stage idles for {best.times.idle / best.seconds:.1%} of an update",
        "recompute.enable": recompute,
        "recompute.no_recompute_segments": "there is room for these blocks' activations",
        "offload.optimizer.device": "to fit the memory limit",
        "offload.param.device": "to fit the memory limit",
        "offload.optimizer.nvme_path": "put this on a fast local disk",
        "offload.param.nvme_path": "put this on a fast local disk",
        "fused_passes.enable": "the same result, faster",
    }


def _lines(tree: dict[str, Any], comments: dict[str, str], prefix: str = "") -> Iterator[tuple[str, str]]:
    indent = "  " * prefix.count(".")
    for name, value in tree.items():
        field = prefix + name
        if isinstance(value, dict) and field not in comments:
            yield f"{indent}{name}:", ""
            yield from _lines(value, comments, f"{field}.")
        elif isinstance(value, list) and all(type(item) is int for item in value):
            yield f"{indent}{name}: {json.dumps(value)}", comments[field]
        else:
            first, *others = dump({name: value}).removesuffix("\n").split("\n")
            # A comment after the first line of a text that is folded would become part of it.
            yield indent + first, "" if others else comments[field]
            yield from ((indent + line, "") for line in others)


def commented(search: Search, best: Candidate, strategy: Strategy) -> str:
    """`strategy` is that of `best`, as it should be written."""
    reasons, fields = _reasons(best), strategy.assigned()
    comments = {field: reasons.get(field, "") if field in best.chosen else "as given" for field in fields}
    parts = ", ".join(f"{name} {show_seconds(getattr(best.times, part))}" for part, name in _PARTS.items())
    header = [
        f"For {search.world_size} rank{'s' * (search.world_size > 1)}, each within {show_bytes(search.limit)}.",
        f"An update takes {show_seconds(best.seconds)} ({parts}),",
        f"and the peak is {show_bytes(best.figures.peak_bytes)}: {' '.join(search.problem.cost_model.label.split())}.",
    ]
    body = [f"{text:<30}  # {comment}" if comment else text for text, comment in _lines(nested(fields), comments)]
    return "\n".join([*(f"# {line}" for line in header), *body])
